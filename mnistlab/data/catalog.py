"""The built-in datasets, and the hashes that say what each one is."""

from dataclasses import dataclass

DIGITS = tuple("0123456789")
GARMENTS = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


@dataclass(frozen=True)
class Builtin:
    summary: str
    formats: tuple[str, ...] = ()  # that a mirror may serve it in; none if it ships with mnistlab
    classes: tuple[str, ...] = ()  # where the files do not name them
    digest: str | None = None  # of the decoded dataset, whatever file it came in
    archives: tuple[str, ...] = ()  # SHA-256 of the official archives, where no digest is pinned
    download_mib: int = 64  # no file of it is larger, so a longer response is cut off


BUILTINS = {
    "mnist": Builtin(
        "70,000 handwritten digits, 28x28 grey",
        formats=("npz", "idx"),
        classes=DIGITS,
        digest="6ea7122855394fc05b55ca5762c9affa03fe3d1808eb73b0c96816915e582259",
    ),
    "mnist-mini": Builtin(
        "6,000 of MNIST's digits, shipped with mnistlab",
        classes=DIGITS,
        digest="ea417968bbc9b8a3b1ec77a427cc298b233dec8d0ad40ecbd71803af391e4dba",
    ),
    "fashion-mnist": Builtin(
        "70,000 garments in 10 classes, 28x28 grey",
        formats=("npz", "idx"),
        classes=GARMENTS,
        digest="ec5d5463462611247645e07cd8b6298b1e2de327b3c30b8f4cb9470e8d328b47",
    ),
    "cifar10": Builtin(
        "60,000 photographs in 10 classes, 32x32 RGB",
        formats=("binary", "python"),
        archives=(
            "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
            "6d958be074577803d12ecdefd02955f39262c83c16fe9348329d7fe0b5c001ce",
        ),
        download_mib=256,
    ),
    "cifar100": Builtin(
        "60,000 photographs in 100 classes, 32x32 RGB",
        formats=("binary", "python"),
        archives=(
            "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
            "85cd44d02ba6437773c5bbd22e183051d648de2e7d6b014e1ef29b855ba677a7",
        ),
        download_mib=256,
    ),
}

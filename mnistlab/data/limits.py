"""The largest inputs that mnistlab reads. docs/own-data.md lists them."""

from pathlib import Path

from mnistlab.errors import InputError

MIB = 1 << 20

IMAGES = 20_000_000
CLASSES = 100_000
FILE_PIXELS = 80_000_000  # of one image file
TRAINING_PIXELS = 1024 * 1024  # of one image, after resizing
EXPANSION = 200  # how far compressed data may grow...
EXPANSION_FREE_BYTES = 256 * MIB  # ...once it is larger than this
GZIP_LAYERS = 3
CIFAR_BYTES = 512 * MIB
TABLE_BYTES = 1024 * MIB
TABLE_CELLS = 200_000_000  # of JSON, where each key makes a column
YAML_BYTES = 128 * MIB
YAML_DEPTH = 50
YAML_ALIASED_NODES = 1_000_000
YAML_IMPORTS = 100


def largest_expansion(path: Path) -> int:
    return max(EXPANSION_FREE_BYTES, EXPANSION * path.stat().st_size)


def check_expansion(path: Path, declared_bytes: int) -> None:
    """Refuse a false header or a decompression bomb before any of it is unpacked."""
    if declared_bytes > largest_expansion(path):
        raise InputError(
            f"{path} has {path.stat().st_size:,} bytes but claims to hold {declared_bytes:,}, "
            f"past the limit of {EXPANSION} times its size\n"
            "If the file is sound, save it without compression."
        )


def check_counts(source: object, images: int, classes: int = 0) -> None:
    if images > IMAGES:
        raise InputError(f"{source} has {images:,} images, past the limit of {IMAGES:,}\nUse a part of them.")
    if classes > CLASSES:
        raise InputError(
            f"{source} has {classes:,} classes, past the limit of {CLASSES:,}\n"
            "Check that the labels are classes, not ids."
        )


def check_training_size(height: int, width: int) -> None:
    if height * width > TRAINING_PIXELS:
        raise InputError(
            f"images of {height}x{width} are past the limit of {TRAINING_PIXELS:,} pixels for training\n"
            "Choose a smaller size, such as dataset.size=64."
        )

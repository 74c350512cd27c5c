"""Files for the benchmarks to work on, made from MNIST."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet
from PIL import Image, ImageOps

from mnistlab.data.load import load_dataset

INKS = ("white", "gold", "cyan")
DIFFERENT = 20_000  # pictures; a larger folder repeats them


def write_npz(path: str) -> None:
    data = load_dataset("mnist")
    train, test = data.train, data.test
    np.savez(path, x_train=train.images, y_train=train.labels, x_test=test.images, y_test=test.labels)


def _coloured_digits(count: int, side: int, suffix: str) -> Iterator[tuple[str, int, bytes]]:
    """Each one's split, label and file. A sixth are for testing."""
    digits, files = load_dataset("mnist").train, []
    for number, pixels in enumerate(digits.images[: min(count, DIFFERENT)]):
        grey = Image.fromarray(pixels[..., 0]).resize((side, side))
        ImageOps.colorize(grey, "navy", INKS[number % len(INKS)]).save(file := io.BytesIO(), suffix)
        files.append((int(digits.labels[number]), file.getvalue()))
    for number in range(count):
        yield "test" if number % 6 == 5 else "train", *files[number % len(files)]


def write_folder(root: Path, count: int, side: int, suffix: str = "jpeg") -> None:
    """Coloured digits in train/DIGIT and test/DIGIT."""
    for number, (split, label, content) in enumerate(_coloured_digits(count, side, suffix)):
        (folder := root / split / str(label)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.{suffix}").write_bytes(content)


def write_listed(root: Path, count: int, side: int, suffix: str = "jpeg") -> None:
    """The same digits in one folder, with a table of their ids, labels and splits."""
    (root / "images").mkdir(parents=True, exist_ok=True)
    with (root / "labels.csv").open("w") as table:
        table.write("id,label,split\n")
        for number, (split, label, content) in enumerate(_coloured_digits(count, side, suffix)):
            (root / "images" / f"{number}.{suffix}").write_bytes(content)
            table.write(f"{number},{label},{split}\n")


def write_parquet(root: Path, count: int, side: int, suffix: str = "jpeg") -> None:
    """The same digits as the Hugging Face Hub would store them."""
    root.mkdir(exist_ok=True)
    splits: dict[str, list[dict]] = {"train": [], "test": []}
    for split, label, content in _coloured_digits(count, side, suffix):
        splits[split].append({"image": {"bytes": content, "path": None}, "label": label})
    for split, rows in splits.items():
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, root / f"{split}-0.parquet", row_group_size=100)

"""A dataset inside a bundle: its decoded pixels, without the names and metadata of the original files."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mnistlab.data import entry
from mnistlab.data.dataset import Dataset, PixelRange
from mnistlab.data.formats import npz
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError
from mnistlab.records.receipt import Record


def packed_path(folder: Path, digest: str) -> Path:
    return folder / "data" / f"{digest[:16]}.npz"


def pack(dataset: Dataset, folder: Path) -> None:
    (path := packed_path(folder, dataset.digest)).parent.mkdir(exist_ok=True)
    arrays: dict[str, Any] = {f"x_{name}": split.images for name, split in dataset.splits.items()}
    arrays |= {f"y_{name}": split.labels for name, split in dataset.splits.items()}
    np.savez(path, **arrays)


class PackedDataset(Record):
    path: Path
    classes: list[str]
    pixel_range: PixelRange | None = None  # the pixels are scaled already

    def load(self, scratch: Path) -> Dataset:
        """Like any other data it is hashed as it is read. It does not enter the cache."""
        read = npz.read(self.path, Reading())
        known = {str(index): index for index in range(len(self.classes))}
        if not known.keys() >= set(read.classes):
            raise InputError(f"the bundle's {self.path.name} has labels that are not among its classes")
        # The reader numbers large labels anew, without gaps, and names each by the number that it had.
        original = np.array([known[name] for name in read.classes])
        contents = replace(read, labels=original[read.labels], classes=tuple(self.classes))
        # The first rules refuse least, and the run may have been made by them.
        as_it_is = Reading(rules=1, test=None if "test" in read.splits else 0)
        data = entry.write(scratch / self.path.stem, "bundled data", contents, as_it_is, {}).dataset
        return replace(data, pixel_range=self.pixel_range)

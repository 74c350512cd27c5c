"""What `mnistlab data` tells about a dataset and about the cache."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from mnistlab.data import cache, entry
from mnistlab.data.catalog import BUILTINS
from mnistlab.data.dataset import Dataset, image_keys
from mnistlab.data.load import load_entry
from mnistlab.data.names import storable
from mnistlab.data.reading import Reading

EXAMPLES = 10


def describe(dataset: Dataset) -> dict[str, Any]:
    _, height, width, channels = dataset.train.images.shape
    return {
        "name": dataset.name,
        "dataset_digest": dataset.digest,
        "size": [height, width],
        "channels": channels,
        "classes": list(dataset.classes),
        "splits": {name: len(split) for name, split in dataset.splits.items()},
        "class_counts": {
            name: np.bincount(split.labels, minlength=len(dataset.classes)).tolist()
            for name, split in dataset.splits.items()
        },
        "mean": list(dataset.mean),
        "std": list(dataset.std),
        "codecs": dataset.codecs,
        "pixel_range": dataset.pixel_range,
        "notes": [note._asdict() for note in dataset.notes],
    }


def check(source: str, reading: Reading, sheet: Path | None = None) -> dict[str, Any]:
    """Read `source` afresh, describe it, look for images that leak from train, and save a contact sheet."""
    from mnistlab.data.images.contact_sheet import save_contact_sheet
    from mnistlab.data.images.walk import CONTACT_SHEET

    found = load_entry(source, reading, reread=True)
    sheet = sheet or Path(re.sub(r"[\x00-\x1f\\]", "_", found.dataset.name) + CONTACT_SHEET)
    save_contact_sheet(found.dataset, sheet)
    leaks = _also_in_train(found.dataset, found.image_files)
    return describe(found.dataset) | {"also_in_train": leaks, "contact_sheet": sheet.absolute()}


def _also_in_train(dataset: Dataset, files: list[str]) -> dict[str, Any]:
    """For each other split, the images whose very pixels are in the training split too."""
    trained = {key: row for row, key in reversed(list(enumerate(image_keys(dataset.train.images).tolist())))}
    found, first = {}, len(dataset.train)  # where the split starts in `files`
    for name, split in list(dataset.splits.items())[1:]:
        pairs = [
            (row, trained[key]) for row, key in enumerate(image_keys(split.images).tolist()) if key in trained
        ]
        examples = [
            {"row": row, "train_row": train_row, "class": dataset.classes[split.labels[row]]}
            | ({"file": files[first + row], "train_file": files[train_row]} if files else {})
            for row, train_row in pairs[:EXAMPLES]
        ]
        found[name] = {"count": len(pairs), "examples": examples}
        first += len(split)
    return found


def inventory() -> list[dict[str, Any]]:
    """The built-in datasets, then every other sound entry in the cache."""
    rows: dict[Path, dict[str, Any]] = {
        cache.entry_path(name): {"name": name, "cached": False, "summary": builtin.summary}
        for name, builtin in BUILTINS.items()
    }
    for path in cache.entries():
        if found := entry.read(path):
            dataset = found.dataset
            summary = f"{found.origin['source']} at {'x'.join(map(str, dataset.train.images.shape[1:]))}"
            row = rows.setdefault(path, {"name": dataset.name, "summary": storable(summary)})
            row.update(cached=True, bytes=path.stat().st_size, dataset_digest=dataset.digest)
    return list(rows.values())

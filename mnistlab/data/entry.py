"""One cached dataset in one file, which is replaced whole and mapped into memory.

body      the pixels and labels, whose SHA-256 is the dataset's digest
notes     JSON: everything else
trailer   the body's length, then an XXH3 checksum of all that comes before it; 8 bytes each
"""

import filecmp
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from mnistlab.data.body import Body, splits_in
from mnistlab.data.cache import scratch_folder
from mnistlab.data.contents import Contents
from mnistlab.data.dataset import Dataset, Note, Split, channel_statistics, count_also_in
from mnistlab.data.names import storable
from mnistlab.data.reading import Reading

USUAL_CLASS = 4  # images; beside classes this large, a class of one stands out


@dataclass(frozen=True)
class Cached:
    dataset: Dataset
    origin: dict[str, Any]  # where it came from, as its writer described that
    body: memoryview

    @property
    def image_files(self) -> list[str]:
        """The file of each image, one split after another. Empty if the images came as arrays."""
        return self.origin.get("images", [])

    def matches_digest(self) -> bool:
        return hashlib.sha256(self.body).hexdigest() == self.dataset.digest


def read(path: Path) -> Cached | None:
    """The entry, or None if it is missing or damaged."""
    try:
        data = memoryview(np.memmap(path, np.uint8, mode="r"))
    except OSError, ValueError:
        return None
    if xxhash.xxh3_64_digest(data[:-8]) != data[-8:]:
        return None
    body_length = int.from_bytes(data[-16:-8], "little")
    notes = json.loads(bytes(data[body_length:-16]))
    splits = splits_in(data, notes["shapes"])
    dataset = Dataset(
        name=storable(notes["name"]),
        train=splits["train"],
        test=splits.get("test"),
        validation=splits.get("validation"),
        classes=tuple(map(storable, notes["classes"])),
        digest=notes["digest"],
        mean=tuple(notes["mean"]),
        std=tuple(notes["std"]),
        codecs=notes["codecs"],
        # A built-in that 0.2 fetched lacks these three, and must not need the network again.
        pixel_range=tuple(notes.get("pixel_range") or ()) or None,
        also_in_train=notes["also_in_train"] if "also_in_train" in notes else _also_in_train(splits),
        notes=tuple(Note(storable(text), items) for text, items in notes.get("notes", ())),
    )
    return Cached(dataset, notes["origin"], data[:body_length])


def write(path: Path, name: str, contents: Contents, reading: Reading, origin: Mapping[str, Any]) -> Cached:
    """Split and transform `contents`, which are arrays, and store the result."""
    return store(path, name, contents, Body.of(name, contents, reading), origin)


def store(path: Path, name: str, contents: Contents, body: Body, origin: Mapping[str, Any]) -> Cached:
    # Nothing waits for the disk: the checksum finds an entry that a power cut has damaged.
    with scratch_folder(path) as folder:
        _fill(draft := Path(folder, path.name), name, contents, body, origin)
        # Reading a source again mostly gives the same file, and Windows cannot replace one that a run maps.
        if not (path.exists() and filecmp.cmp(draft, path, shallow=False)):
            draft.replace(path)
    if not (entry := read(path)):
        raise OSError(f"{path.name} was damaged or removed as it was written")
    return entry


def _also_in_train(splits: dict[str, Split]) -> dict[str, int]:
    return count_also_in(splits["train"].images, {name: s for name, s in splits.items() if name != "train"})


def _observations(classes: tuple[str, ...], body: Body) -> Iterator[Note]:
    if body.pixel_range not in (None, (0, 255)):
        yield Note("pixels from {:g} to {:g} are scaled to 0 to 255".format(*body.pixel_range or ()))
    if any(body.redrawn):
        yield Note(
            f"redrew {sum(body.redrawn):,} of {len(body.redrawn):,} images to look like the training images "
            "(--redraw never takes them as they are)"
        )
    counts = np.bincount(body.labels["train"], minlength=len(classes))
    if untrained := [classes[label] for label in np.flatnonzero(counts == 0)]:
        yield Note("classes with no training image", untrained)
    if np.median(counts) >= USUAL_CLASS and (
        lone := [classes[label] for label in np.flatnonzero(counts == 1)]
    ):
        yield Note("classes with one training image, which may be mistyped", lone)


def _fill(draft: Path, name: str, contents: Contents, body: Body, origin: Mapping[str, Any]) -> None:
    digest, checksum = hashlib.sha256(), xxhash.xxh3_64()
    draft.touch(0o600)
    with draft.open("wb") as file:
        for piece in body:
            digest.update(piece)
            checksum.update(piece)
            file.write(piece)
        file.flush()
        splits = splits_in(np.memmap(draft, mode="r"), body.shapes)
        mean, std = channel_statistics(splits["train"].images)
        notes = {
            "name": name,
            "shapes": body.shapes,
            "classes": contents.classes,
            "digest": digest.hexdigest(),
            "mean": mean,
            "std": std,
            "codecs": body.codecs,
            "pixel_range": body.pixel_range,
            "also_in_train": _also_in_train(splits),
            "notes": [*contents.notes, *_observations(contents.classes, body)],
            "origin": origin,
        }
        ending = json.dumps(notes).encode() + file.tell().to_bytes(8, "little")
        checksum.update(ending)
        file.write(ending + checksum.digest())

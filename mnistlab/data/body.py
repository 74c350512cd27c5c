"""A dataset as one stream of bytes. Its digest is their SHA-256, so this is a stored format.

For each split: the line `NAME N H W C`, the pixels, and the labels as little-endian int64.
"""

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mnistlab.data import depth, limits
from mnistlab.data.contents import Contents
from mnistlab.data.dataset import Images, ImageShape, Integers, PixelRange, Split, chunks
from mnistlab.data.pixels import conform
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

LABEL = np.dtype("<i8")


@dataclass(frozen=True)
class Body:
    """It can be read once. Its pixels are made as it is read, so no set has to fit in memory."""

    labels: dict[str, Integers]
    image_shape: ImageShape
    images: Iterator[Images]  # of one split after another, a few of one split at a time
    pixel_range: PixelRange | None
    redrawn: list[bool]  # it grows as the images are made
    codecs: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, name: str, contents: Contents, reading: Reading) -> Self:
        """`contents`, which are arrays, split and transformed."""
        chosen = contents.final_splits(name, reading)
        arrays = [np.asarray(part.images) for part in contents.parts]
        shape = _common_shape(name, contents, reading)
        measured = _training_range(arrays, chosen["train"], reading)
        ranges = [
            depth.array_range(p.source, a, measured) for p, a in zip(contents.parts, arrays, strict=True)
        ]

        redrawn: list[bool] = []

        def images() -> Iterator[Images]:
            done, total = 0, sum(map(len, chosen.values()))
            for rows in chosen.values():
                for place, chunk in _chunks(arrays, rows):
                    done += len(chunk)
                    reading.progress("caching images", done, total)
                    yield from _conformed(depth.as_bytes(chunk, ranges[place]), shape, reading, redrawn)

        return cls(
            {split: contents.labels[rows] for split, rows in chosen.items()},
            shape,
            images(),
            measured,
            redrawn,
        )

    @property
    def shapes(self) -> dict[str, list[int]]:
        return {split: [len(labels), *self.image_shape] for split, labels in self.labels.items()}

    def __iter__(self) -> Iterator[bytes]:
        for split, labels in self.labels.items():
            yield _heading(split, self.shapes[split])
            done = 0
            while done < len(labels):
                done += len(images := next(self.images))
                yield images.tobytes()
            yield labels.astype(LABEL).tobytes()

    def digest(self) -> str:
        digest = hashlib.sha256()
        for piece in self:
            digest.update(piece)
        return digest.hexdigest()


def splits_in(data: Any, shapes: Mapping[str, list[int]]) -> dict[str, Split]:
    """The splits of a buffer that starts with a body. Their images are not copied."""
    splits, offset = {}, 0
    for name, shape in shapes.items():
        offset += len(_heading(name, shape))
        images = np.frombuffer(data, np.uint8, math.prod(shape), offset).reshape(shape)
        labels = np.frombuffer(data, LABEL, shape[0], offset + images.nbytes)
        offset += images.nbytes + labels.nbytes
        splits[name] = Split(images, labels.astype(np.int64))
    return splits


def _heading(split: str, shape: list[int]) -> bytes:
    return f"{split} {' '.join(map(str, shape))}\n".encode()


def _common_shape(name: str, contents: Contents, reading: Reading) -> ImageShape:
    shapes, size = {}, reading.size_for([np.shape(part.images)[1:] for part in contents.parts])  # type: ignore[arg-type]
    for part in contents.parts:
        _, height, width, channels = np.shape(part.images)  # type: ignore[arg-type]
        height, width = size or (height, width)
        limits.check_training_size(height, width)
        shapes[height, width, reading.channels or channels] = part.source
    if len(shapes) > 1:
        found = ", ".join(f"{'x'.join(map(str, shape))} in {source}" for shape, source in shapes.items())
        raise InputError(
            f"the splits of {name} hold images of different shapes: {found}\n"
            "Set dataset.size and dataset.channels to bring them to one."
        )
    return next(iter(shapes))


def _chunks(arrays: Sequence[NDArray], rows: Integers) -> Iterator[tuple[int, NDArray]]:
    """The images in `rows`, which count through all the arrays, and the array that each chunk is from."""
    starts = np.cumsum([0, *map(len, arrays)])
    places = np.searchsorted(starts, rows, "right") - 1
    for first, end in pairwise([0, *np.flatnonzero(np.diff(places)) + 1, len(rows)]):
        place = int(places[first])
        for chunk in chunks(arrays[place], rows[first:end] - starts[place]):
            yield place, chunk


def _training_range(arrays: Sequence[NDArray], rows: Integers, reading: Reading) -> PixelRange | None:
    if reading.first_rules or all(array.dtype == np.uint8 for array in arrays):
        return None
    return reading.pixel_range or depth.measured_range(
        depth.Extent.of(chunk) for _, chunk in _chunks(arrays, rows)
    )


def _conformed(images: Images, shape: ImageShape, reading: Reading, redrawn: list[bool]) -> Iterator[Images]:
    enlargement = math.prod(shape) // images[0].size
    for some in np.array_split(images, min(len(images), max(1, enlargement))):
        fitted = conform(some, shape[:2], shape[2], reading.crops)
        if reading.redrawing:
            fitted, which = reading.redrawing.apply(some, fitted)
            redrawn += which
        yield fitted

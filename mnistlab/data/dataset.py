"""A dataset in memory, its statistics and the rule that splits it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from mnistlab.data.names import some_of

Images = NDArray[np.uint8]  # [N, H, W, C]
Integers = NDArray[np.int64]
Size = tuple[int, int]  # height, width
ImageShape = tuple[int, int, int]  # height, width, channels
PixelRange = tuple[float, float]  # the values that become black and white

SPLITS = ("train", "validation", "test")
CHUNK_VALUES = 1 << 20


class Note(NamedTuple):
    """Something that reading left out or decided, and the files or rows that it concerns."""

    text: str
    items: Sequence[str] = ()

    @classmethod
    def left_out(cls, count: int, thing: str, lack: str, items: Sequence[str]) -> Self:
        return cls(f"left out {count:,} {thing}{'s' * (count != 1)} with {lack}", items)

    def shown(self, most: int = 5) -> str:
        return f"{self.text}: {some_of(self.items, most)}" if self.items else self.text


@dataclass(frozen=True, eq=False)
class Split:
    images: Images  # C-contiguous, and often mapped read-only from the cache
    labels: Integers

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    train: Split
    test: Split | None  # None if every image is trained on
    validation: Split | None
    classes: tuple[str, ...]
    digest: str  # SHA-256 of the shapes, pixels, labels, order and split
    mean: tuple[float, ...]  # per channel, of the training pixels / 255
    std: tuple[float, ...]
    codecs: dict[str, str]  # versions of the image codecs that decoded it
    pixel_range: PixelRange | None = None  # if the source's pixels are deeper than bytes
    also_in_train: dict[str, int] = field(default_factory=dict)  # how many images of each other split
    notes: tuple[Note, ...] = ()

    @property
    def splits(self) -> dict[str, Split]:
        return {name: split for name in SPLITS if (split := getattr(self, name)) is not None}

    def summary(self, sizes: dict[str, int]) -> str:
        """`sizes` are the splits', of which a run may hold out one more."""
        _, height, width, channels = self.train.images.shape
        counts = ", ".join(f"{size:,} {name}" for name, size in sizes.items())
        return (
            f"{self.name}: {counts}; {height}x{width} {'grey' if channels == 1 else 'RGB'}; "
            f"{len(self.classes):,} classes: {some_of(self.classes, 12)}"
        )


def image_keys(images: Images) -> NDArray[np.uint64]:
    """A hash of each image's pixels."""
    return np.fromiter(map(xxhash.xxh3_64_intdigest, images), np.uint64, len(images))


def overlap_text(also_in_train: dict[str, int], sizes: dict[str, int]) -> str | None:
    """To stand beside a score."""
    parts = [
        f"{n:,} of {sizes[split]:,} {split} images"
        for split, n in also_in_train.items()
        if n and split in sizes
    ]
    return (
        f"{' and '.join(parts)} are also in the training split, which flatters the score" if parts else None
    )


def count_also_in(trained: Images, splits: dict[str, Split]) -> dict[str, int]:
    """For each split, how many of its images have the very pixels of one in `trained`."""
    keys = set(image_keys(trained).tolist())
    return {name: sum(map(keys.__contains__, image_keys(s.images).tolist())) for name, s in splits.items()}


def chunks(images: NDArray, rows: Integers | None = None) -> Iterator[NDArray]:
    """All the images, or those in `rows`, a few at a time, so that no set has to fit in memory."""
    step = max(1, CHUNK_VALUES // math.prod(images.shape[1:]))
    for start in range(0, len(images if rows is None else rows), step):
        yield images[start : start + step] if rows is None else images[rows[start : start + step]]


def channel_statistics(
    images: Images, rows: Integers | None = None
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and standard deviation of pixels / 255. A constant channel has deviation 1."""
    channels = images.shape[3]
    count = 0
    sums, squares = np.zeros((2, *images.shape[1:]), np.uint64)
    for chunk in chunks(images, rows):
        count += chunk.size // channels
        narrow = np.uint32 if len(chunk) <= 1 << 16 else np.uint64  # faster, where it cannot overflow
        sums += chunk.sum(axis=0, dtype=narrow)
        squares += np.square(chunk, dtype=np.uint16).sum(axis=0, dtype=narrow)

    # Python's integers are exact, and its division and square root are correctly rounded.
    moments = [(int(sums[..., c].sum()), int(squares[..., c].sum())) for c in range(channels)]
    mean = tuple(total / (255 * count) for total, _ in moments)
    std = tuple(
        math.sqrt((count * square - total**2) / (255 * count) ** 2) or 1.0 for total, square in moments
    )
    return mean, std


def _by_class_then_lot(labels: Integers, seed: int) -> Integers:
    return np.lexsort((np.random.Philox(key=seed % 2**128).random_raw(len(labels)), labels))


def stratified_fold(labels: Integers, folds: int, fold: int, seed: int) -> tuple[Integers, Integers]:
    """The rows to keep and those of one fold. Rows are dealt out in turn, class by class: a stored format."""
    held = np.zeros(len(labels), bool)
    held[_by_class_then_lot(labels, seed)[fold::folds]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def stratified_split(labels: Integers, fraction: float, seed: int) -> tuple[Integers, Integers]:
    """The rows to keep and the rows to hold out, each ascending, with `fraction` of each class held out.

    Every class keeps a row, and gives one if it has two. This rule is a stored format.
    """
    by_class_then_lot = _by_class_then_lot(labels, seed)
    counts = np.unique(labels, return_counts=True)[1]
    ends = np.cumsum(counts)
    # Rounding the running total, not each class, keeps the whole share at `fraction`.
    shares = np.diff(np.floor(ends * fraction + 0.5).astype(np.int64), prepend=0)
    shares = np.clip(shares, int(fraction > 0), counts - 1)

    held = np.empty(len(labels), bool)
    held[by_class_then_lot] = np.arange(len(labels)) < np.repeat(ends - counts + shares, counts)
    return np.flatnonzero(~held), np.flatnonzero(held)

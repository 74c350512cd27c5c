"""Many image files to pixels of one shape. They are decoded in their final order, and not kept."""

from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from mnistlab.data import depth, limits
from mnistlab.data.dataset import Images, ImageShape, PixelRange, Size
from mnistlab.data.images.decode import ImageFile, UnreadableImage, decode_values, decoded_shape, narrowed
from mnistlab.data.images.drawings import Redrawing
from mnistlab.data.images.workers import on_every_core
from mnistlab.data.names import natural_order
from mnistlab.data.pixels import conform
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

SAMPLE_FILES = 64
MIXED_SIZE = (64, 64)
BATCH_FILES = 500
BATCH_BYTES = 16 * limits.MIB
# Worker processes take a moment to start, which pays off from about this many pixels...
PARALLEL_PIXELS = 40_000_000
FILE_COST_PIXELS = 10_000  # ...counting this many for opening each file

Files = Mapping[str, Sequence[ImageFile]]  # by split


class Decoded(NamedTuple):
    images: Images
    has_colour: bool
    has_depth: bool
    redrawn: list[bool]
    failures: list[str]


class Surprise(Exception):
    """A file has colour or depth that was not planned for, so decoding starts again."""

    def __init__(self, decoding: Decoding) -> None:
        self.decoding = decoding


@dataclass(frozen=True)
class Decoding:
    shape: ImageShape
    file_cost: int
    pixel_range: PixelRange | None
    range_is_settled: bool
    redrawing: Redrawing | None
    crops: bool

    @classmethod
    def plan(cls, files: Files, reading: Reading) -> Self:
        sample = _sample_shapes([file for some in files.values() for file in some])
        size = reading.size_for(sample) or _usual_size(sample)
        limits.check_training_size(*size)
        return cls(
            shape=(*size, reading.channels or max((channels for _, _, channels in sample), default=1)),
            file_cost=FILE_COST_PIXELS + max((height * width for height, width, _ in sample), default=0),
            pixel_range=None,
            range_is_settled=reading.first_rules,
            redrawing=reading.redrawing,
            crops=reading.crops,
        )

    def images(self, files: Files, reading: Reading, redrawn: list[bool]) -> Generator[Images]:
        """After a file that cannot be read, the rest are decoded only so that one message lists all such."""
        done, total = 0, sum(map(len, files.values()))
        failures: list[str] = []
        with closing(self._in_batches(self._decode, files)) as batches:
            for batch in batches:
                if batch.has_colour and self.shape[2] == 1 and reading.channels is None:
                    raise Surprise(replace(self, shape=(*self.shape[:2], 3)))
                if batch.has_depth and not self.range_is_settled:
                    batches.close()
                    raise Surprise(self._with_training_range(files, reading))
                done += len(batch.images)
                reading.progress("decoding images", done, total)
                redrawn += batch.redrawn
                failures += batch.failures
                if not failures:
                    yield batch.images
        if failures:
            lines = [
                f"{len(failures):,} of {total:,} images cannot be read",
                *sorted(failures, key=natural_order),
            ]
            raise InputError("\n  ".join(lines) + "\nRemove them, or save them again as PNG or JPEG.")

    def _with_training_range(self, files: Files, reading: Reading) -> Self:
        if reading.pixel_range:
            return replace(self, pixel_range=reading.pixel_range, range_is_settled=True)
        extents: list[depth.Extent | None] = []
        for some in self._in_batches(_extents, {"train": files["train"]}):
            extents += some
            reading.progress("measuring the pixels' range", len(extents), len(files["train"]))
        return replace(self, pixel_range=depth.measured_range(filter(None, extents)), range_is_settled=True)

    def _in_batches[Outcome](
        self, work: Callable[[Sequence[ImageFile]], Outcome], files: Files
    ) -> Generator[Outcome]:
        """A batch's files are all of one split."""
        pixels = max(self.file_cost, self.shape[0] * self.shape[1])
        step = max(1, min(BATCH_FILES, BATCH_BYTES // (3 * pixels)))
        jobs = [some[first : first + step] for some in files.values() for first in range(0, len(some), step)]
        parallel = sum(map(len, jobs)) * self.file_cost > PARALLEL_PIXELS
        return on_every_core(work, jobs) if parallel else (work(job) for job in jobs)

    def _decode(self, files: Sequence[ImageFile]) -> Decoded:
        images, redrawn, failures = np.zeros((len(files), *self.shape), np.uint8), [], []
        has_colour = has_depth = False
        for row, file in enumerate(files):
            try:
                values = decode_values(file)
                has_colour |= values.shape[2] == 3
                has_depth |= values.dtype != np.uint8
                image = narrowed(file, values, self.pixel_range)
            except UnreadableImage as error:
                failures.append(f"{file}: {error.cause}")
            else:
                fitted = conform(image[None], self.shape[:2], self.shape[2], self.crops)
                if self.redrawing:
                    fitted, which = self.redrawing.apply([image], fitted)
                    redrawn += which
                images[row] = fitted[0]
        return Decoded(images, has_colour, has_depth, redrawn, failures)


def _extents(files: Sequence[ImageFile]) -> list[depth.Extent | None]:
    """Of each file that is deeper than bytes."""
    extents: list[depth.Extent | None] = [None] * len(files)
    for row, file in enumerate(files):
        with suppress(UnreadableImage):  # reported later, with all the others
            if (values := decode_values(file)).dtype != np.uint8:
                extent = depth.Extent.of(values)
                extents[row] = extent._replace(wide=values.dtype.kind != "f" or extent.high > 1)
    return extents


def _sample_shapes(files: Sequence[ImageFile]) -> list[ImageShape]:
    count = min(SAMPLE_FILES, len(files))
    shapes = []
    for place in range(count):
        with suppress(UnreadableImage):  # reported later, with all the others
            shapes.append(decoded_shape(files[place * len(files) // count]))
    return shapes


def _usual_size(sample: list[ImageShape]) -> Size:
    sizes = Counter((height, width) for height, width, _ in sample)
    return next((size for size, count in sizes.items() if 2 * count > len(sample)), MIXED_SIZE)

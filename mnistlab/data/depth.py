"""From pixels of any numeric type to bytes. The arithmetic is a stored format."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mnistlab.data.dataset import Images, PixelRange
from mnistlab.errors import InputError

DEEPEST = 65535
ADVICE = "Save the pixels as numbers from 0 to 255, or as floats from 0 to 1, without standardising them."


class Extent(NamedTuple):
    low: float
    high: float
    wide: bool  # of a type whose usual range is not 0 to 255

    @classmethod
    def of(cls, values: NDArray) -> Self:
        return cls(float(values.min()), float(values.max()), values.dtype.str[1:] == "u2")


def measured_range(training: Iterable[Extent]) -> PixelRange | None:
    """What becomes black and white, given the training images. None if they have a usual range."""
    extents = list(training)
    low, high = min((e.low for e in extents), default=0), max((e.high for e in extents), default=0)
    if 255 < high <= DEEPEST and -DEEPEST <= low < high:
        return low, high
    return (0, 255) if any(e.wide for e in extents) else None  # bytes that were saved in a wider type


def array_range(source: str, values: NDArray, measured: PixelRange | None) -> PixelRange:
    """The range to scale a whole array by: the training set's, or else the usual one for such values."""
    if values.dtype == np.uint8:
        return 0, 255
    low, high, wide = Extent.of(values)
    if values.dtype.kind in "bf" and 0 <= low <= high <= 1:
        return 0, 1
    if measured and np.isfinite([low, high]).all():
        return measured
    white = DEEPEST if wide and high > 255 else 255
    if not 0 <= low <= high <= white:
        raise InputError(f"{source} holds pixels from {low:g} to {high:g}\n{ADVICE}")
    return 0, white


def as_bytes(values: NDArray, pixel_range: PixelRange) -> Images:
    if values.dtype == np.uint8:
        return values
    black, white = pixel_range
    scaled = (values.astype(np.float64) - black) * 255 / (white - black)
    return np.rint(scaled).clip(0, 255).astype(np.uint8)

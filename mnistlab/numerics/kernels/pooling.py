"""Max and average pooling over channels-last images. Cells are visited in raster order."""

import math
from functools import lru_cache

import numpy as np

from mnistlab.numerics.runtime.buffers import NOTHING, Array, Shape, allocate, shaped
from mnistlab.numerics.runtime.jit import Floats, Table
from mnistlab.numerics.runtime.lanes import LANES, beats, load, splat, store, where
from mnistlab.numerics.runtime.threads import Kernel, require

# For each output: the inputs that it covers, and its share of the divisor.
Axis = tuple[tuple[range, int], ...]

# A window is a record (first, end, divisor). First and end index `cells`, whose records are an offset into
# one image and the label by which a maximum names the cell.


@Kernel
def _pool(
    image: int,
    windows: Table,
    cells: Table,
    channels: int,
    size: int,
    x: Floats,
    out: Floats,
    winners: Floats,
) -> None:
    """The maximum if there is room for `winners`, else the average."""
    for w in range(len(windows)):
        first, end = np.uint64(windows[w, 0]), np.uint64(windows[w, 1])
        for c in range(0, channels, LANES):
            at = (image * len(windows) + w) * channels + c
            if len(winners):
                best, winner = splat(-math.inf), splat(cells[first, 1])
                for cell in range(first, end):
                    value = load(x, image * size + cells[cell, 0] + c)
                    wins = beats(value, best)
                    best, winner = where(wins, value, best), where(wins, splat(cells[cell, 1]), winner)
                store(out, at, best, channels - c)
                store(winners, at, winner, channels - c)
            else:
                total = splat(0)
                for cell in range(first, end):
                    total = total + load(x, image * size + cells[cell, 0] + c)
                store(out, at, total / splat(windows[w, 2]), channels - c)


@Kernel
def _unpool(
    image: int,
    windows: Table,
    cells: Table,
    channels: int,
    size: int,
    g: Floats,
    out: Floats,
    winners: Floats,
) -> None:
    cleared = 0  # as late as can be, so that it is still in cache
    for w in range(len(windows)):
        first, end = np.uint64(windows[w, 0]), np.uint64(windows[w, 1])
        needed = size if w == len(windows) - 1 else cells[windows[w, 1] - 1, 0] + channels
        while cleared < needed:
            store(out, image * size + cleared, splat(0), size - cleared)
            cleared += LANES
        for c in range(0, channels, LANES):
            at = (image * len(windows) + w) * channels + c
            gradient = load(g, at) if len(winners) else load(g, at) / splat(windows[w, 2])
            for cell in range(first, end):
                share = gradient
                if len(winners):
                    share = where(load(winners, at) == splat(cells[cell, 1]), gradient, splat(0))
                place = image * size + cells[cell, 0] + c
                store(out, place, load(out, place) + share, channels - c)


class Windows:
    """A winner is counted within its window, or with `by_pixel` within its image, as torch does."""

    def __init__(self, shape: Shape, down: Axis, across: Axis, divisor: int | None, by_pixel: bool) -> None:
        self.input_shape, self.shape = shape, (*shape[:2], len(down), len(across))
        cells: list[tuple[int, int]] = []
        windows = []
        for ys, height in down:
            for xs, width in across:
                pixels = [y * shape[3] + x for y in ys for x in xs]
                windows.append((len(cells), len(cells) + len(pixels), divisor or height * width))
                cells += [(pixel * shape[1], pixel if by_pixel else i) for i, pixel in enumerate(pixels)]
        tables = np.array(windows), np.array([*cells, (0, 0)], np.int64)  # a window may lie wholly in padding
        self._layout = (shape[0], *tables, shape[1], math.prod(shape[1:]))

    def pool(self, x: Array, maximum: bool) -> tuple[Array, Array]:
        require(len(x) == math.prod(self.input_shape), "pooling")
        out = allocate(math.prod(self.shape))
        _pool(*self._layout, x, out, winners := allocate(len(out)) if maximum else NOTHING)
        return out, winners

    def unpool(self, gradient: Array, winners: Array) -> Array:
        require(len(gradient) == math.prod(self.shape) and len(winners) in (0, len(gradient)), "pooling")
        _unpool(*self._layout, gradient, out := allocate(math.prod(self.input_shape)), winners)
        return shaped(out, self.input_shape)


@lru_cache(maxsize=128)
def sliding(
    size: int, kernel: int, stride: int, pad: int, dilation: int, ceil: bool, count_pad: bool
) -> Axis:
    span = dilation * (kernel - 1) + 1
    count = (size + 2 * pad - span + (stride - 1) * ceil) // stride + 1
    count -= (count - 1) * stride >= size + pad  # as in torch, no window starts in the far padding
    if count < 1 or 2 * pad > span:
        raise ValueError(f"a pooling window of {kernel} with padding {pad} does not fit a side of {size}")
    axis = []
    for start in range(-pad, count * stride - pad, stride):
        covered = range(start if start >= 0 else start % dilation, min(start + span, size), dilation)
        axis.append((covered, min(start + span, size + pad) - start if count_pad else len(covered)))
    return tuple(axis)


def adaptive(size: int, count: int | None) -> Axis:
    count = count or size
    spans = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
    return tuple((span, len(span)) for span in spans)


@lru_cache(maxsize=128)
def sliding_windows(
    shape: Shape,
    sizes: tuple[Shape, ...],
    flags: tuple[bool, bool],
    divisor: int | None,
    by_pixel: bool = False,
) -> Windows:
    """`sizes` and `flags` are the further arguments of `sliding`, the former as pairs."""
    down, across = (sliding(*axis, *flags) for axis in zip(shape[2:], *sizes, strict=True))
    return Windows(shape, down, across, divisor, by_pixel)


@lru_cache(maxsize=128)
def adaptive_windows(shape: Shape, size: tuple[int, int]) -> Windows:
    down, across = map(adaptive, shape[2:], size, strict=True)
    return Windows(shape, down, across, None, False)

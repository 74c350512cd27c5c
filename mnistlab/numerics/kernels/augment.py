"""Shifting, mirroring and masking whole batches of byte images."""

from typing import Annotated

import numba
import numpy as np
from numpy.typing import NDArray

from mnistlab.numerics.runtime.jit import Bytes, Ints, Table
from mnistlab.numerics.runtime.threads import Kernel, require

EACH = 16  # images in a task


@Kernel
def _augment(
    task: int,
    pixels: Bytes,
    rows: Ints,
    draws: Table,
    width: int,
    channels: int,
    hole: int,
    out: Annotated[NDArray[np.uint8], numba.uint8[:, ::1]],
) -> None:
    line = width * channels
    height = pixels.shape[1] // line
    for i in range(task * EACH, min((task + 1) * EACH, len(rows))):
        source, target = pixels[rows[i]], out[i]
        down, right, mirrored, top, left = draws[i, 0], draws[i, 1], draws[i, 2], draws[i, 3], draws[i, 4]
        first, end = max(0, right), min(width, width + right)
        for y in range(max(0, down), min(height, height + down)):
            to, start = y * line + first * channels, (y - down) * line + (first - right) * channels
            if not mirrored:
                for k in range((end - first) * channels):
                    target[np.uint64(to + k)] = source[np.uint64(start + k)]
                continue
            start = (y - down) * line + (width - 1 - first + right) * channels
            for c in range(channels):
                for x in range(end - first):
                    target[np.uint64(to + x * channels + c)] = source[np.uint64(start - x * channels + c)]
        for y in range(max(0, top), min(height, top + hole)):
            for k in range(max(0, left) * channels, min(width, left + hole) * channels):
                target[np.uint64(y * line + k)] = 0


def augment(images: NDArray[np.uint8], rows: Ints, draws: Table, hole: int) -> NDArray[np.uint8]:
    """`draws` has, for each row: shifts down and right, whether to mirror first, the hole's top and left."""
    require(draws.shape == (len(rows), 5) and bool(0 <= rows.min() <= rows.max() < len(images)), "a batch")
    out = np.zeros((len(rows), *images.shape[1:]), np.uint8)
    pixels, target = images.reshape(len(images), -1), out.reshape(len(rows), -1)
    _augment(-(-len(rows) // EACH), pixels, rows, draws, *images.shape[2:], hole, target)
    return out

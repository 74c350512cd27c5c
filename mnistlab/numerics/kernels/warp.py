"""Affine warps of whole batches of byte images, bilinear and in fixed point. Outside an image it is black."""

from typing import Annotated

import numba
import numpy as np
from numpy.typing import NDArray

from mnistlab.numerics.runtime.jit import Bytes, Table
from mnistlab.numerics.runtime.threads import Kernel, require

BITS = 16  # after the point
ONE = 1 << BITS


@Kernel
def _warp(
    i: int,
    pixels: Bytes,
    maps: Table,
    width: int,
    channels: int,
    out: Annotated[NDArray[np.uint8], numba.uint8[:, ::1]],
) -> None:
    height, source, target = pixels.shape[1] // (width * channels), pixels[i], out[i]
    for y in range(height):
        for x in range(width):
            down = maps[i, 0] * y + maps[i, 1] * x + maps[i, 2]
            across = maps[i, 3] * y + maps[i, 4] * x + maps[i, 5]
            if not (
                -ONE // 2 <= down < height * ONE - ONE // 2 and -ONE // 2 <= across < width * ONE - ONE // 2
            ):
                continue
            top, left, low, far = down >> BITS, across >> BITS, down & (ONE - 1), across & (ONE - 1)
            upper, lower = max(top, 0) * width, min(top + 1, height - 1) * width
            first, second = max(left, 0), min(left + 1, width - 1)
            for c in range(channels):
                above = (
                    source[(upper + first) * channels + c] * (ONE - far)
                    + source[(upper + second) * channels + c] * far
                )
                below = (
                    source[(lower + first) * channels + c] * (ONE - far)
                    + source[(lower + second) * channels + c] * far
                )
                target[(y * width + x) * channels + c] = (
                    above * (ONE - low) + below * low + ONE * ONE // 2
                ) >> 2 * BITS


def warp(images: NDArray[np.uint8], maps: NDArray[np.float64]) -> NDArray[np.uint8]:
    """Each image's 2x3 map takes a new pixel's (y, x, 1) to the place that it shows."""
    require(maps.shape == (len(images), 2, 3), "a warp")
    out, fixed = np.zeros(images.shape, np.uint8), np.rint(maps * ONE).astype(np.int64).reshape(-1, 6)
    _warp(
        len(images), images.reshape(len(images), -1), fixed, *images.shape[2:], out.reshape(len(images), -1)
    )
    return out

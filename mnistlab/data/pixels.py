"""Resizing and grey conversion in integer arithmetic, so that every machine gets the same pixels.

The arithmetic is a stored format: dataset digests depend on it.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from mnistlab.data.dataset import Images, Integers, Size

BITS = 16  # weights are fixed-point numbers that add up to 1 << BITS
HALF = 1 << (BITS - 1)
LUMA = np.array([19595, 38470, 7471], np.uint32)  # ITU-R BT.601
CACHED_VALUES = 1 << 16  # working on this many at a time keeps the sums in the CPU's cache


def to_channels(images: Images, channels: int) -> Images:
    """Grey to RGB by repetition, or RGB to grey by luma."""
    if images.shape[-1] == channels:
        return images
    if channels == 3:
        return np.repeat(images, 3, axis=-1)
    colours = images.reshape(-1, 3)
    grey = np.empty(len(colours), np.uint8)
    for start in range(0, len(grey), CACHED_VALUES):
        red, green, blue = colours[start : start + CACHED_VALUES].T
        grey[start : start + CACHED_VALUES] = (
            LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue + HALF
        ) >> BITS
    return grey.reshape(*images.shape[:-1], 1)


def resize(images: Images, size: Size) -> Images:
    """Stretch to (height, width) with a triangle filter: bilinear, and antialiased when shrinking."""
    height, width = size
    if images.shape[1:3] == (height, width):
        return images
    resized = np.empty((len(images), height, width, images.shape[3]), np.uint8)
    # A pass over whole rows is the fast one, so it gets the larger image.
    axes = (2, 1) if height > images.shape[1] else (1, 2)
    step = max(1, CACHED_VALUES // (height * width * images.shape[3]))
    for start in range(0, len(images), step):
        some = images[start : start + step]
        for axis in axes:
            some = _resample(some, axis, resized.shape[axis])
        resized[start : start + step] = some
    return resized


def _resample(images: Images, axis: int, length: int) -> Images:
    if images.shape[axis] == length:
        return images
    total = np.full((*images.shape[:axis], length, *images.shape[axis + 1 :]), HALF, np.uint32)
    for sources, weights in zip(*_taps(images.shape[axis], length), strict=True):
        total += images.take(sources, axis) * weights.reshape(-1, *[1] * (3 - axis))
    total >>= BITS
    return total.astype(np.uint8)


@lru_cache(maxsize=256)
def _taps(old: int, new: int) -> tuple[Integers, NDArray[np.uint32]]:
    """Which old pixels make each new one, and their weights: both [taps, new]."""
    # On an axis 2 * old * new long, every pixel's centre is a whole number.
    centres = (2 * np.arange(new) + 1) * old
    radius = 2 * max(old, new)
    first = (centres - radius - new) // (2 * new) + 1
    sources = first + np.arange(-(-radius // new))[:, None]
    triangle = np.maximum(radius - np.abs((2 * sources + 1) * new - centres), 0)
    running = np.cumsum(triangle * ((sources >= 0) & (sources < old)), axis=0)
    # Rounding the running total makes the weights add up exactly, so a flat image stays flat.
    rounded = ((running << BITS) + running[-1] // 2) // running[-1]
    return sources.clip(0, old - 1), np.diff(rounded, axis=0, prepend=0).astype(np.uint32)


def middle(images: Images, size: Size) -> Images:
    """The largest part in the middle that has the proportions of `size`."""
    height, width = images.shape[1:3]
    high = max(1, min(height, (2 * width * size[0] + size[1]) // (2 * size[1])))
    wide = max(1, min(width, (2 * height * size[1] + size[0]) // (2 * size[0])))
    top, left = (height - high) // 2, (width - wide) // 2
    return images[:, top : top + high, left : left + wide]


def conform(images: Images, size: Size | None, channels: int | None, crop: bool = False) -> Images:
    """The fixed transforms, in their fixed order. None leaves that property alone."""
    if size and crop:
        images = middle(images, size)
    if channels == 1:
        images = to_channels(images, 1)
    if size:
        images = resize(images, size)
    return to_channels(images, 3) if channels == 3 else images

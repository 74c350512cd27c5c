"""The random changes to training images. All work on bytes, and draw with portable arithmetic."""

import math

import numpy as np
from numpy.typing import NDArray

from mnistlab.config.schema import Augment
from mnistlab.data.dataset import Images, Integers
from mnistlab.numerics.kernels.elementary import exp, log, sin_and_cos
from mnistlab.numerics.streams import Stream


def draw_shifts(augment: Augment, stream: Stream, count: int, size: tuple[int, ...]) -> Integers:
    """One row for each image, as `kernels.augment` takes them."""
    shifts = [stream.integers(count, 2 * augment.crop + 1) - augment.crop for _ in size]
    mirrored = stream.integers(count, 2) * augment.flip
    corner = [stream.integers(count, side) - augment.cutout // 2 for side in size]
    return np.stack([*shifts, mirrored, *corner], axis=1)


def draw_warps(augment: Augment, stream: Stream, count: int, size: tuple[int, ...]) -> NDArray[np.float64]:
    """A window of each image, with a random area, shape, place and angle, as `kernels.warp` takes it."""
    (least, most), maps = augment.area, []
    middle_y, middle_x = ((side - 1) / 2 for side in size)
    for lots in stream.uniform(5 * count).reshape(count, 5).tolist():
        side = math.sqrt(least + (most - least) * lots[0])
        stretch = exp((lots[1] - 0.5) * log(augment.aspect))
        high, wide = (min(each, max(side, 1)) for each in (side / stretch, side * stretch))
        y = middle_y + (lots[2] - 0.5) * (1 - high) * size[0]
        x = middle_x + (lots[3] - 0.5) * (1 - wide) * size[1]
        sine, cosine = sin_and_cos((2 * lots[4] - 1) * augment.rotate * (math.pi / 180))
        rows = ((cosine * high, sine * wide, y), (-sine * high, cosine * wide, x))
        maps.append([(a, b, centre - a * middle_y - b * middle_x) for a, b, centre in rows])
    return np.array(maps)


def draw_beta(alpha: float, stream: Stream) -> float:
    """From the symmetric beta distribution, by Jöhnk's method."""
    while True:
        x, y = (exp(log(1 - lot) / alpha) for lot in stream.uniform(2).tolist())
        if x + y <= 1:
            return x / (x + y)


def mixed(images: Images, augment: Augment, stream: Stream) -> tuple[Images, float]:
    """Each image with the one at its place from the other end, and the share of it that is its own."""
    cuts = bool(augment.cutmix) and (not augment.mixup or bool(stream.chance(1, 0.5)[0]))
    lot = draw_beta(augment.cutmix if cuts else augment.mixup, stream)
    if not cuts:
        own = round(256 * max(lot, 1 - lot))
        blend = images * np.uint16(own) + images[::-1] * np.uint16(256 - own) + np.uint16(128)
        return (blend >> 8).astype(np.uint8), own / 256
    spans = []
    for side in images.shape[1:3]:
        centre, reach = int(stream.integers(1, side)[0]), int(side * math.sqrt(1 - lot) / 2)
        spans.append(slice(max(centre - reach, 0), min(centre + reach, side)))
    cut, (down, across) = images.copy(), spans
    cut[:, down, across] = images[::-1, down, across]
    return cut, 1 - cut[0, down, across].size / cut[0].size

"""Batch and group norm over channels-last images. An empty array stands for one that is absent."""

from typing import NamedTuple

import numpy as np

from mnistlab.numerics.kernels.reduction import (
    OPEN,
    Gate,
    column_squares,
    column_sums,
    summed,
    sums_and_moments,
)
from mnistlab.numerics.kernels.strided import SPAN, in_rows
from mnistlab.numerics.runtime.buffers import Array, allocate
from mnistlab.numerics.runtime.jit import Float, Floats
from mnistlab.numerics.runtime.lanes import (
    LANES,
    LINEAR,
    fma,
    gated,
    load,
    rectify,
    splat,
    square_root,
    store,
)
from mnistlab.numerics.runtime.threads import Kernel, require, settle


class Standardising(NamedTuple):
    """Each has a value for each channel, and in group norm a row of those for each image."""

    centre: Array
    inverse: Array  # of the deviation
    scale: Array  # that times the weight


@Kernel
def _rescale(
    task: int,
    each: int,
    columns: int,
    x: Floats,
    centre: Floats,
    scale: Floats,
    shift: Floats,
    ceiling: Float,
    out: Floats,
) -> None:
    table = len(x) // (len(centre) // columns)
    for row in range(task * each, min((task + 1) * each, len(x)), columns):
        own = row // table * columns if table < len(x) else 0
        for c in range(0, columns, LANES):
            value = fma(load(x, row + c) - load(centre, own + c), load(scale, own + c), load(shift, c))
            store(out, row + c, rectify(value, ceiling), columns - c)


@Kernel
def _input_gradient(
    task: int,
    each: int,
    columns: int,
    x: Floats,
    g: Floats,
    centre: Floats,
    by_deviation: Floats,
    constant: Floats,
    scale: Floats,
    shift: Floats,
    ceiling: Float,
    out: Floats,
) -> None:
    table = len(x) // (len(centre) // columns)
    for row in range(task * each, min((task + 1) * each, len(x)), columns):
        own = row // table * columns if table < len(x) else 0
        for c in range(0, columns, LANES):
            slope, deviation, gain = (
                load(g, row + c),
                load(x, row + c) - load(centre, own + c),
                load(scale, own + c),
            )
            if ceiling != LINEAR:
                slope = gated(slope, fma(deviation, gain, load(shift, c)), splat(0), splat(ceiling))
            pull = fma(deviation, load(by_deviation, own + c), load(constant, own + c))
            store(out, row + c, fma(slope, gain, pull), columns - c)


def _by_rows(kernel: Kernel, columns: int, x: Array, *arguments: object) -> Array:
    each = max(1, SPAN // columns) * columns
    kernel(-(-len(x) // each), each, columns, x, *arguments, out := allocate(len(x)))
    return out


def rescale(x: Array, centre: Array, scale: Array, shift: Array, ceiling: float = LINEAR) -> Array:
    """(x - centre) * scale + shift."""
    fits = len(scale) == len(centre) and len(x) % len(centre) == len(centre) % len(shift) == 0
    require(fits, "a normalisation")
    return _by_rows(_rescale, len(shift), x, centre, scale, shift, ceiling)


# NumPy could do the work of the next four, but would have to wait for the queue. Each takes one task.


@Kernel
def _average(_: int, sums: Floats, count: Float, centre: Floats) -> None:
    for c in range(len(centre)):
        centre[c] = sums[c] / count


@Kernel
def _track(_: int, running: Floats, keep: Float, mix: Float, sums: Floats, count: Float) -> None:
    for c in range(len(running)):
        running[c] = keep * running[c] + mix * (sums[c] / count)


@Kernel
def _calibrate(
    _: int, squares: Floats, count: Float, eps: Float, weight: Floats, inverse: Floats, scale: Floats
) -> None:
    for c in range(len(scale)):
        inverse[c] = np.float32(1) / square_root(squares[c] / count + eps)
        scale[c] = inverse[c] * weight[c] if len(weight) else inverse[c]


@Kernel
def _slopes(
    _: int,
    pull: Float,
    inverse: Floats,
    scale: Floats,
    d_weight: Floats,
    d_bias: Floats,
    by_deviation: Floats,
    constant: Floats,
) -> None:
    """Finish `d_weight`, and give the two terms that the batch's own statistics take off the slope."""
    for c in range(len(scale)):
        d_weight[c] *= inverse[c]
        by_deviation[c] = scale[c] * pull * d_weight[c] * inverse[c]
        constant[c] = scale[c] * pull * d_bias[c]


def by_batch(
    x: Array, channels: int, weight: Array, eps: float, running: tuple[Array, Array], momentum: float
) -> Standardising:
    """By the batch's own mean and variance, which also move the running ones."""
    require({len(weight), *map(len, running)} <= {0, channels}, "batch norm")
    count, found = (
        len(x) // channels,
        Standardising(allocate(channels), allocate(channels), allocate(channels)),
    )
    _average(1, sums := column_sums(x, allocate(channels)), count, found.centre)
    squares = column_squares(x, found.centre, allocate(channels))
    _calibrate(1, squares, count, eps, weight, found.inverse, found.scale)
    _track(1, running[0], 1 - momentum, momentum, sums, count)
    _track(1, running[1], 1 - momentum, momentum, squares, count - 1)
    return found


def by_running(channels: int, weight: Array, eps: float, running: tuple[Array, Array]) -> Standardising:
    require(len(weight) in (0, channels) and len(running[0]) == len(running[1]) == channels, "batch norm")
    found = Standardising(allocate(channels), allocate(channels), allocate(channels))
    _average(1, running[0], 1, found.centre)  # a copy, as the mean may move on
    _calibrate(1, running[1], 1, eps, weight, found.inverse, found.scale)
    return found


def batch_norm_gradients(
    g: Array,
    x: Array,
    used: Standardising,
    training: bool,
    d_weight: Array,
    d_bias: Array,
    wants_input: bool,
    gate: Gate = OPEN,
) -> Array | None:
    """Fills the weight's and the bias's, and returns the input's."""
    centre, inverse, scale = used
    channels, pull = len(centre), -training / (len(x) // len(centre))
    require(len(d_weight) == len(d_bias) == len(inverse) == len(scale) == channels, "batch norm")
    sums_and_moments(g, x, centre, d_bias, d_weight, gate=gate)
    terms = allocate(channels), allocate(channels)
    _slopes(1, pull, inverse, scale, d_weight, d_bias, *terms)
    if wants_input:
        return _by_rows(_input_gradient, channels, x, g, centre, *terms, scale, gate.shift, gate.ceiling)
    return None


def _group_means(sums: Array, images: int, groups: int, floats: int) -> Array:
    """From each image's sums by channel, the mean of each channel's group. NumPy may read it."""
    totals = summed(sums.reshape(images, groups, -1), [2])
    settle()
    return (totals / np.float32(floats // (images * groups))).repeat(len(sums) // totals.size, 2).ravel()


def by_groups(x: Array, images: int, groups: int, weight: Array, eps: float) -> Standardising:
    sums = column_sums(x, allocate(images * len(weight)), images)
    centre = in_rows(_group_means(sums, images, groups, len(x)))
    variance = _group_means(column_squares(x, centre, sums, images), images, groups, len(x))
    inverse: Array = 1 / np.sqrt(variance + np.float32(eps))  # type: ignore[assignment]
    return Standardising(centre, inverse, in_rows(inverse.reshape(images, -1) * weight))


def group_norm_gradients(g: Array, x: Array, used: Standardising, groups: int, weight: Array) -> list[Array]:
    """By the input, the weight and the bias."""
    (centre, inverse, scale), channels = used, len(weight)
    images = len(centre) // channels
    sums_and_moments(g, x, centre, sums := allocate(len(centre)), moments := allocate(len(centre)), images)
    settle()
    moments *= inverse
    gain = np.tile(weight, images)
    level, tilt = (_group_means(each * gain, images, groups, len(x)) for each in (sums, moments))
    terms = in_rows(-tilt * inverse * inverse), in_rows(-level * inverse)
    dx = _by_rows(_input_gradient, channels, x, g, centre, *terms, scale, OPEN.shift, OPEN.ceiling)
    return [dx, *(column_sums(each, allocate(channels)) for each in (moments, sums))]

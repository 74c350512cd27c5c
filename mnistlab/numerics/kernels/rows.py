"""Layer norm and softmax, along rows that lie in a line.

A row's sum is 16 sums, of every 16th value in order, which are then folded in halves.
"""

import math

from numba import types

from mnistlab.numerics.kernels.elementary import log
from mnistlab.numerics.kernels.formulas import decay
from mnistlab.numerics.kernels.reduction import column_sums
from mnistlab.numerics.runtime.buffers import Array, allocate
from mnistlab.numerics.runtime.jit import Float, Floats, Lanes, inlined
from mnistlab.numerics.runtime.lanes import (
    LANES,
    fma,
    leading,
    load,
    prefetch,
    splat,
    square_root,
    stack_memory,
    store,
    where,
)
from mnistlab.numerics.runtime.threads import Kernel, require

PARTS = 16
ROWS = 32  # in a task. Those of a task make one chain in layer norm's weight and bias gradients
AHEAD = 1024  # floats

_parts = stack_memory(types.float32, PARTS)


@inlined
def _reset(parts: Floats) -> None:
    for at in range(0, PARTS, LANES):
        store(parts, at, splat(0), LANES)


@inlined
def _take(parts: Floats, column: int, width: int, value: Lanes) -> None:
    at = column & (PARTS - LANES)
    store(parts, at, load(parts, at) + where(leading(width - column), value, splat(0)), LANES)


@inlined
def _total(parts: Floats) -> float:
    for half in (8, 4, 2, 1):
        for i in range(half):
            parts[i] += parts[i + half]
    total = parts[0]
    _reset(parts)
    return total


@Kernel
def _layer_norm(
    task: int,
    x: Floats,
    weight: Floats,
    bias: Floats,
    eps: Float,
    out: Floats,
    means: Floats,
    inverses: Floats,
) -> None:
    width, parts = len(weight), _parts()
    _reset(parts)
    for row in range(task * ROWS, min((task + 1) * ROWS, len(means))):
        at = row * width
        for c in range(0, width, LANES):
            prefetch(x, at + c + AHEAD)
            _take(parts, c, width, load(x, at + c))
        means[row] = _total(parts) / types.float32(width)
        mean = splat(means[row])
        for c in range(0, width, LANES):
            deviation = load(x, at + c) - mean
            _take(parts, c, width, deviation * deviation)
        inverses[row] = types.float32(1) / square_root(_total(parts) / types.float32(width) + eps)
        inverse = splat(inverses[row])
        for c in range(0, width, LANES):
            standard = (load(x, at + c) - mean) * inverse
            store(out, at + c, fma(standard, load(weight, c), load(bias, c)), width - c)


@Kernel
def _layer_norm_gradients(
    task: int,
    g: Floats,
    x: Floats,
    weight: Floats,
    means: Floats,
    inverses: Floats,
    dx: Floats,
    d_weight: Floats,
    d_bias: Floats,
) -> None:
    width, level, tilt = len(weight), _parts(), _parts()
    _reset(level)
    _reset(tilt)
    for row in range(task * ROWS, min((task + 1) * ROWS, len(means))):
        at, mean, inverse = row * width, splat(means[row]), splat(inverses[row])
        for c in range(0, width, LANES):
            prefetch(x, at + c + AHEAD)
            prefetch(g, at + c + AHEAD)
            slope, standard, mine = load(g, at + c), (load(x, at + c) - mean) * inverse, task * width + c
            _take(level, c, width, slope * load(weight, c))
            _take(tilt, c, width, slope * load(weight, c) * standard)
            before = (load(d_weight, mine), load(d_bias, mine)) if row % ROWS else (splat(0), splat(0))
            store(d_weight, mine, fma(slope, standard, before[0]), width - c)
            store(d_bias, mine, before[1] + slope, width - c)
        offset, pull = (
            splat(_total(level) / types.float32(-width)),
            splat(_total(tilt) / types.float32(-width)),
        )
        for c in range(0, width, LANES):
            standard = (load(x, at + c) - mean) * inverse
            slope = fma(standard, pull, fma(load(g, at + c), load(weight, c), offset))
            store(dx, at + c, slope * inverse, width - c)


def layer_norm(x: Array, weight: Array, bias: Array, eps: float) -> tuple[Array, Array, Array]:
    """The result, and each row's mean and inverse deviation."""
    rows, rest = divmod(len(x), len(weight))
    require(not rest and len(bias) == len(weight), "layer norm")
    results = allocate(len(x)), allocate(rows), allocate(rows)
    _layer_norm(-(-rows // ROWS), x, weight, bias, eps, *results)
    return results


def layer_norm_gradients(g: Array, x: Array, weight: Array, means: Array, inverses: Array) -> list[Array]:
    """By the input, the weight and the bias."""
    require(len(g) == len(x) == len(means) * len(weight) and len(means) == len(inverses), "layer norm")
    tasks = -(-len(means) // ROWS)
    dx, parts = allocate(len(x)), [allocate(tasks * len(weight)) for _ in range(2)]
    _layer_norm_gradients(tasks, g, x, weight, means, inverses, dx, *parts)
    return [dx, *(column_sums(part, allocate(len(weight))) for part in parts)]


@Kernel
def _softmax(task: int, width: int, x: Floats, logarithm: bool, masked_is_zero: bool, out: Floats) -> None:
    parts, tops = _parts(), _parts()
    _reset(parts)
    for at in range(task * ROWS * width, min((task + 1) * ROWS * width, len(x)), width):
        best = splat(-math.inf)
        for c in range(0, width, LANES):
            value = where(leading(width - c), load(x, at + c), best)
            best = where(best < value, value, best)
        store(tops, 0, best, LANES)
        for half in (8, 4, 2, 1):
            for i in range(half if half < LANES else 0):
                tops[i] = tops[i + half] if tops[i + half] > tops[i] else tops[i]
        is_masked = masked_is_zero and tops[0] == -math.inf
        top = splat(0 if is_masked else tops[0])
        for c in range(0, width, LANES):
            weight = decay(load(x, at + c) - top)
            _take(parts, c, width, weight)
            store(out, at + c, weight, width - c)
        total = _total(parts) + types.float32(is_masked)
        share = splat(log(types.float64(total)) if logarithm else types.float32(1) / total)
        for c in range(0, width, LANES):
            value = load(x, at + c) - top - share if logarithm else load(out, at + c) * share
            store(out, at + c, value, width - c)


@Kernel
def _softmax_gradient(task: int, width: int, g: Floats, y: Floats, logarithm: bool, out: Floats) -> None:
    parts = _parts()
    _reset(parts)
    for at in range(task * ROWS * width, min((task + 1) * ROWS * width, len(y)), width):
        for c in range(0, width, LANES):
            _take(parts, c, width, load(g, at + c) if logarithm else load(g, at + c) * load(y, at + c))
        total = splat(_total(parts))
        for c in range(0, width, LANES):
            slope, result = load(g, at + c), load(y, at + c)
            value = slope - decay(result) * total if logarithm else (slope - total) * result
            store(out, at + c, value, width - c)


def softmax(x: Array, width: int, logarithm: bool = False, masked_is_zero: bool = False) -> Array:
    """In attention, a row that is masked throughout gives zeros, and not NaN."""
    require(len(x) % width == 0, "softmax")
    _softmax(-(-len(x) // (ROWS * width)), width, x, logarithm, masked_is_zero, out := allocate(len(x)))
    return out


def softmax_gradient(g: Array, y: Array, width: int, logarithm: bool = False) -> Array:
    require(len(g) == len(y) and len(y) % width == 0, "softmax")
    _softmax_gradient(-(-len(y) // (ROWS * width)), width, g, y, logarithm, out := allocate(len(y)))
    return out

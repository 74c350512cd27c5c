"""The one reduction: rows are added in order within chunks, then the chunks' sums in order."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from mnistlab.numerics.kernels.strided import in_rows, ordered, storage_order
from mnistlab.numerics.runtime.buffers import NOTHING, Array, allocate
from mnistlab.numerics.runtime.jit import Float, Floats, Ints
from mnistlab.numerics.runtime.lanes import LANES, LINEAR, fma, gated, load, prefetch, splat, store
from mnistlab.numerics.runtime.threads import Kernel, require

CHUNK = 256
TASK_SIZE = 65_536  # elements
STRETCH = 8  # rows that a sum takes before it goes back to memory, so that memory is read nearly in order
AHEAD = 1024  # floats
IN_ORDER = np.empty(0, np.int64)


class Gate(NamedTuple):
    """Lets a gradient through where (x - centre) * scale + shift lies between 0 and the ceiling."""

    scale: Array
    shift: Array
    ceiling: float


OPEN = Gate(NOTHING, NOTHING, LINEAR)


@cache
def _kernel(has_sums: bool, has_moments: bool) -> Kernel:
    def reduce(
        task: int,
        each: int,
        span: int,
        groups: int,
        rows: int,
        columns: int,
        chunk: int,
        order: Ints,
        a: Floats,
        b: Floats,
        centre: Floats,
        scale: Floats,
        shift: Floats,
        ceiling: Float,
        sums: Floats,
        moments: Floats,
    ) -> None:
        """A task takes `each` chunks and `span` columns."""
        spans, chunks, ahead = -(-columns // span), -(-rows // chunk), max(AHEAD, STRETCH * columns)
        left = task % spans * span
        right = min(left + span, columns)
        for piece in range(task // spans * each, min((task // spans + 1) * each, groups * chunks)):
            group = piece // chunks
            start = group * rows + piece % chunks * chunk
            end = min(start + chunk, (group + 1) * rows)
            for first in range(start, end, STRETCH):
                for c in range(left, right, LANES):
                    total = moment = mean = gain = offset = splat(0)
                    if first > start:
                        total, moment = load(sums, piece * columns + c), load(moments, piece * columns + c)
                    if has_moments:
                        mean = load(centre, group * columns + c)
                    if has_sums and has_moments and ceiling != LINEAR:
                        gain, offset = load(scale, c), load(shift, c)
                    for r in range(first, min(first + STRETCH, end)):
                        at = (order[np.uint64(r)] if not has_moments and len(order) else r) * columns + c
                        prefetch(a, at + ahead)
                        value = load(a, at)
                        if has_sums and has_moments:
                            prefetch(b, at + ahead)
                            deviation = load(b, at) - mean
                            if ceiling != LINEAR:
                                value = gated(value, fma(deviation, gain, offset), splat(0), splat(ceiling))
                            moment = fma(value, deviation, moment)
                        elif has_moments:
                            moment = fma(value - mean, value - mean, moment)
                        total = total + value
                    if has_sums:
                        store(sums, piece * columns + c, total, right - c)
                    if has_moments:
                        store(moments, piece * columns + c, moment, right - c)

    return Kernel(reduce, "reduce" + "_sums" * has_sums + "_moments" * has_moments)


def _reduce(
    a: Array,
    b: Array,
    centre: Array,
    outs: tuple[Array, ...],
    groups: int,
    order: Ints = IN_ORDER,
    chunk: int = CHUNK,
    gate: Gate = OPEN,
) -> None:
    columns, rows = len(outs[0]) // groups, len(a) // len(outs[0])
    fits = len(a) == groups * rows * columns > 0 and len(order) in (0, groups * rows)
    require(fits and len(b) in (0, len(a)) and len(centre) in (0, len(outs[0])), "a sum")
    chunks, height = -(-rows // chunk), min(rows, chunk)
    parts = outs if chunks == 1 else [allocate(chunks * len(out)) for out in outs]
    each = max(1, TASK_SIZE // (height * columns))
    span = max(256, TASK_SIZE // height // LANES * LANES)
    tasks = -(-groups * chunks // each) * -(-columns // span)
    kernel = _kernel(centre is NOTHING or b is not NOTHING, centre is not NOTHING)
    kernel(tasks, each, span, groups, rows, columns, chunk, order, a, b, centre, *gate, parts[0], parts[-1])
    for part, out in zip(parts, outs, strict=True) if chunks > 1 else ():
        column_sums(part, out, groups, chunk=chunks)


# `a` holds `groups` tables, one after another, and `out` a row for each.


def column_sums(a: Array, out: Array, groups: int = 1, order: Ints = IN_ORDER, chunk: int = CHUNK) -> Array:
    """`order` is a permutation of the rows."""
    _reduce(a, NOTHING, NOTHING, (out,), groups, order, chunk)
    return out


def column_squares(a: Array, centre: Array, out: Array, groups: int = 1) -> Array:
    """Of a - centre."""
    _reduce(a, NOTHING, centre, (out,), groups)
    return out


def sums_and_moments(
    a: Array, b: Array, centre: Array, sums: Array, moments: Array, groups: int = 1, gate: Gate = OPEN
) -> None:
    """Of a, and of a * (b - centre). The gate reads b, and acts on a."""
    _reduce(a, b, centre, (sums, moments), groups, gate=gate)


def summed(array: Array, axes: Sequence[int]) -> Array:
    """Over ascending `axes`, in row-major order, however it is stored. Those axes stay, with length 1."""
    stored = [axis for axis in storage_order(array) if array.shape[axis] > 1]
    outer = list(takewhile(lambda axis: axis not in axes, stored))
    inner = [axis for axis in stored[len(outer) :] if axis not in axes]
    if math.prod(array.shape[axis] for axis in inner) < LANES:  # lanes run along those
        outer, inner = [], outer + inner
    kept = [*outer, *inner, *(axis for axis in range(array.ndim) if axis not in (*stored, *axes))]
    rows = in_rows(array.transpose(*outer, *axes, *kept[len(outer) :]))
    out = ordered(tuple(1 if axis in axes else n for axis, n in enumerate(array.shape)), [*axes, *kept])
    groups = math.prod(array.shape[axis] for axis in outer)
    column_sums(rows, out.transpose(*axes, *kept).ravel(), groups)
    return out

"""Copies and formulas over arrays with any strides, broadcast as NumPy would, on all threads."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mnistlab.numerics.kernels import formulas
from mnistlab.numerics.kernels.transpose import Transposition
from mnistlab.numerics.runtime.blocks import Array, in_block
from mnistlab.numerics.runtime.buffers import Shape, allocate, empty
from mnistlab.numerics.runtime.jit import Float, Floats, Ints, Readable, Table, inlined
from mnistlab.numerics.runtime.lanes import LANES, load_first, load_one, splat, store, store_one
from mnistlab.numerics.runtime.threads import Kernel, require

SPAN = 16_384  # elements in a task
SQUARE = 128  # the side of a task's part of a matrix that it transposes
ZERO = np.zeros((), np.float32)

Formula = Callable[..., Any]
Layout = tuple[Shape, Shape]  # an array's shape and strides


class Axis(NamedTuple):
    length: int
    steps: tuple[int, ...]  # in floats: of the output, and of each operand


class Walk(NamedTuple):
    """A block is a matrix: its start in the output and in each operand, then its rows and its columns."""

    tasks: int
    each: int  # blocks in a task
    blocks: Table
    steps: Ints  # from row to row in each array, then from column to column


def _axes(layouts: Sequence[Layout]) -> list[Axis]:
    """At least two, in the output's order of storage. Neighbours are joined where every array allows it."""
    shape = layouts[0][0]
    require(np.broadcast_shapes(*(sizes for sizes, _ in layouts)) == shape, "an operation on each element")
    steps = [
        [0] * (len(shape) - len(sizes))
        + [step // 4 * (n > 1) for n, step in zip(sizes, strides, strict=True)]
        for sizes, strides in layouts
    ]
    axes: list[Axis] = []
    given = map(Axis, shape, zip(*steps, strict=True), strict=True)
    for axis in sorted(given, key=lambda axis: -abs(axis.steps[0])):
        if axes and axes[-1].steps == tuple(step * axis.length for step in axis.steps):
            axes[-1] = Axis(axes[-1].length * axis.length, axis.steps)
        elif axis.length != 1:
            axes.append(axis)
    return [Axis(1, (1,) * len(layouts))] * (2 - len(axes)) + axes


def _walk(axes: list[Axis], widest: int = SPAN) -> Walk:
    *outer, down, across = axes
    width = max(1, min(across.length, widest))
    height = max(1, min(down.length, SPAN // width))
    spans = [
        *(range(axis.length) for axis in outer),
        range(0, down.length, height),
        range(0, across.length, width),
    ]
    places = np.stack(np.meshgrid(*(np.array(span, np.int64) for span in spans), indexing="ij"), -1).reshape(
        -1, len(axes)
    )
    sizes = np.minimum([height, width], [down.length, across.length] - places[:, -2:])
    blocks = np.hstack([places @ np.array([axis.steps for axis in axes]), sizes]).astype(np.int64)
    each = SPAN // (height * width)
    return Walk(-(-len(blocks) // each), each, blocks, np.array([*down.steps, *across.steps], np.int64))


def start_of(array: Array) -> Array:
    """A flat array that begins at its first element, which is all that a kernel needs."""
    require(array.dtype == np.float32, "a kernel for float32")
    return array if array.strides == (4,) else array[(slice(1),) * array.ndim + (None,)].ravel()


@cache
def _kernel(formula: Formula) -> Kernel:
    compute = inlined(formula)

    def each_element(
        task: int,
        each: int,
        blocks: Table,
        steps: Ints,
        out: Floats,
        a: Readable,
        b: Readable,
        p: Float,
        q: Float,
    ) -> None:
        a_moves, b_moves = steps[4], steps[5]
        for i in range(task * each, min((task + 1) * each, len(blocks))):
            in_out, in_a, in_b, columns = blocks[i, 0], blocks[i, 1], blocks[i, 2], blocks[i, 4]
            for _ in range(blocks[i, 3]):
                first, second = splat(load_one(a, in_a)), splat(load_one(b, in_b))
                for c in range(0, columns, LANES):
                    left = load_first(a, in_a + c, columns - c) if a_moves else first
                    right = load_first(b, in_b + c, columns - c) if b_moves else second
                    store(out, in_out + c, compute(left, right, p, q), columns - c)
                in_out, in_a, in_b = in_out + steps[0], in_a + steps[1], in_b + steps[2]

    return Kernel(each_element, f"each_{formula.__name__}")


@lru_cache(maxsize=4096)
def _by_vectors(*layouts: Layout) -> Walk | None:
    """None unless the output's rows lie in a line, and each operand's do too or hold one value."""
    axes = _axes(layouts)
    return _walk(axes) if axes[-1].steps[0] == 1 and set(axes[-1].steps) <= {0, 1} else None


def apply(
    formula: Formula, a: Array, b: Array = ZERO, out: Array | None = None, p: float = 0, q: float = 0
) -> Array:
    """`out` may be an operand itself, but may not overlap one otherwise."""
    if out is None:
        out = empty(a.shape if b is ZERO or a.shape == b.shape else np.broadcast(a, b).shape)
    layout = (out.shape, out.strides)
    if walk := _by_vectors(layout, (a.shape, a.strides), (b.shape, b.strides)):
        _kernel(formula)(*walk, start_of(out), start_of(a), start_of(b), p, q)
    elif not _by_vectors(layout):
        copy(apply(formula, a, b, like(out), p, q), out)
    else:
        a, b = (x if _by_vectors(layout, (x.shape, x.strides)) else copy(x, like(out)) for x in (a, b))
        apply(formula, a, b, out, p, q)
    return out


@Kernel
def _one_by_one(task: int, each: int, blocks: Table, steps: Ints, out: Floats, a: Readable) -> None:
    out_down, a_down, out_across, a_across = steps[0], steps[1], steps[2], steps[3]
    for i in range(task * each, min((task + 1) * each, len(blocks))):
        for r in range(blocks[i, 2]):
            in_out, in_a = blocks[i, 0] + r * out_down, blocks[i, 1] + r * a_down
            for c in range(blocks[i, 3]):
                store_one(out, in_out + c * out_across, load_one(a, in_a + c * a_across))


@lru_cache(maxsize=1024)
def _across_the_grain(target: Layout, source: Layout) -> Walk | Transposition:
    *others, across = _axes([target, source])
    down = next((axis for axis in others if axis.steps[1] == 1), others[-1])
    others.remove(down)
    if across.steps[0] != 1 or down.steps[1] != 1 or min(down.length, across.length) < 3:
        return _walk([*others, *sorted([down, across])])  # the longer one goes inside
    in_out, in_a, columns, rows = _walk([*others, down, across], SQUARE).blocks.T
    return Transposition(
        np.stack(np.broadcast_arrays(in_a, across.steps[1], in_out, down.steps[0], rows, columns), 1)
    )


def copy(source: Array, target: Array) -> Array:
    layouts = (target.shape, target.strides), (source.shape, source.strides)
    if _by_vectors(*layouts):
        return apply(formulas.same, source, out=target)
    plan = _across_the_grain(*layouts)
    if isinstance(plan, Walk):
        _one_by_one(*plan, start_of(target), start_of(source))
    elif in_block(source):
        plan.unchecked(start_of(source), start_of(target))
    else:
        copy(copy(source, like(source)), target)
    return target


def clear(out: Array) -> Array:
    return copy(ZERO, out)


def ordered(shape: Shape, order: Sequence[int]) -> Array:
    """A new array whose axes are stored in that order, from the slowest."""
    stored = [shape[axis] for axis in order]
    return empty_rows(stored).transpose(sorted(range(len(order)), key=order.__getitem__))


def empty_rows(shape: Sequence[int]) -> Array:
    """A new array in row-major order."""
    return allocate(math.prod(shape)).reshape(shape)


def storage_order(array: NDArray[Any]) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]) or -math.inf)


def like(array: Array) -> Array:
    return ordered(array.shape, storage_order(array))


def in_rows(array: Array) -> Array:
    """Its values in row-major order, in flat memory that kernels may read. That is its own, if it can be."""
    if not in_block(array):
        if array.size <= SPAN:  # no kernel is at work on it, so there is nothing to wait for
            np.copyto(rows := empty_rows(array.shape), array, casting="no")
            return rows.ravel()
    elif array.flags.carray:
        return array.ravel()
    return copy(array, empty_rows(array.shape)).ravel()


def flat(array: Array) -> Array:
    """The inverse of `buffers.shaped`."""
    return in_rows(array.transpose(0, 2, 3, 1) if array.ndim == 4 else array)

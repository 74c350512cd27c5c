"""Transposing blocks of a matrix in registers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import types

from mnistlab.numerics.runtime.buffers import Array
from mnistlab.numerics.runtime.jit import Floats, Readable, Table
from mnistlab.numerics.runtime.lanes import INDICES, LANES, instruction, load, stack_memory, store, vector_at
from mnistlab.numerics.runtime.threads import Kernel, require

TASK_SIZE = 32_768  # elements

_square_memory = stack_memory(types.float32, LANES * LANES)


@instruction(types.void, types.Array, types.intp, types.intp, types.intp, types.Array)
def _turn(builder: Any, source: Any, start: Any, stride: Any, count: Any, square: Any) -> None:
    """Transpose LANES rows into `square`. Past `count`, the first row stands in."""
    index, rows = start.type, []
    for r in range(LANES):
        step = builder.select(
            builder.icmp_signed("<", index(r), count), builder.mul(stride, index(r)), index(0)
        )
        rows.append(builder.load(vector_at(builder, source, builder.add(start, step)), align=4))
    half = LANES // 2
    zips = [INDICES([base + i // 2 + i % 2 * LANES for i in range(LANES)]) for base in (0, half)]
    for _ in range(LANES.bit_length() - 1):
        rows = [builder.shuffle_vector(rows[r], rows[r + half], order) for r in range(half) for order in zips]
    for r, row in enumerate(rows):
        builder.store(row, vector_at(builder, square, index(r * LANES)), align=4)


@Kernel
def _transpose(task: int, each: int, blocks: Table, source: Readable, target: Floats) -> None:
    square = _square_memory()
    for i in range(task * each, min((task + 1) * each, len(blocks))):
        start, stride, target_start, target_stride = blocks[i, 0], blocks[i, 1], blocks[i, 2], blocks[i, 3]
        rows, columns = blocks[i, 4], blocks[i, 5]
        for c in range(0, columns, LANES):
            for r in range(0, rows, LANES):
                _turn(source, start + r * stride + c, stride, rows - r, square)
                for k in range(min(LANES, columns - c)):
                    at = target_start + (c + k) * target_stride + r
                    store(target, at, load(square, k * LANES), rows - r)


class Matrix(NamedTuple):
    start: int
    stride: int
    target_start: int
    target_stride: int
    rows: int
    columns: int


class Transposition:
    def __init__(self, blocks: Sequence[Matrix] | Table) -> None:
        self._blocks = np.array(blocks, np.int64).reshape(-1, 6)
        start, stride, target_start, target_stride, rows, columns = self._blocks.T
        self._reads = int((start + (rows - 1) * stride + columns).max(initial=0))
        self._writes = int((target_start + (columns - 1) * target_stride + rows).max(initial=0))
        self._each = max(1, TASK_SIZE // int((rows * columns).max(initial=1)))
        self._tasks = -(-len(self._blocks) // self._each)

    def __call__(self, source: Array, target: Array) -> None:
        require(len(source) >= self._reads and len(target) >= self._writes, "a transposition")
        self.unchecked(source, target)

    def unchecked(self, source: Array, target: Array) -> None:
        _transpose(self._tasks, self._each, self._blocks, source, target)

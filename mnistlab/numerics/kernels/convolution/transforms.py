"""The matrices of Winograd's F(4x4, 3x3), and applying one to both sides of a square of vectors.

    4x4 outputs = OUTPUT (WEIGHT 3x3 weights * INPUT 6x6 inputs), multiplying cell by cell

Weights and inputs are evaluated as polynomials at five points and infinity, and the products interpolated.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from mnistlab.numerics.runtime.lanes import LANES, VECTOR, fused, instruction, vector_at

# Against the usual 0, 1, -1, 2 and -2, these magnify rounding less. All but WEIGHT stay exact.
POINTS = (0, 0.625, -0.625, 1.5, -1.5)
ALL_CELLS = -1


def _powers(count: int) -> np.ndarray:
    return np.vstack([np.vander(POINTS, count, increasing=True), np.eye(count)[-1]])


def _with_roots(roots: list[float]) -> np.ndarray:
    """A polynomial's six coefficients, lowest first."""
    coefficients = np.eye(6)[0]
    for root in roots:
        coefficients = np.roll(coefficients, 1) - root * coefficients
    return coefficients


_others = [[other for other in POINTS if other != point] for point in POINTS]
_gaps = [np.prod(point - np.array(others)) for point, others in zip(POINTS, _others, strict=True)]
INPUT = np.array([_with_roots(roots) for roots in (*_others, list(POINTS))])
WEIGHT = _powers(3) / np.array([*_gaps, 1])[:, None]
OUTPUT = _powers(4).T


def _combined(builder: Any, factors: np.ndarray, values: list[Any]) -> Any:
    """From the last term that is not zero to the first: one product, then multiply-adds."""
    total = None
    for factor, value in reversed(list(zip(factors, values, strict=True))):
        if factor:
            constant = VECTOR([float(np.float32(factor))] * LANES)
            total = builder.fmul(constant, value) if total is None else fused(builder, constant, value, total)
    return total


def _transform(matrix: np.ndarray) -> Any:
    """Down the columns, then along the rows. A cell is 0 unless its bit in `present` is set."""
    Address, Index, side = types.Array, types.intp, matrix.shape[1]

    @instruction(types.void, Address, Index, Index, Index, Index, Address, Index, Index)
    def transform(builder: Any, *values: Any) -> None:
        source, start, down, across, present, target, target_start, target_step = values
        index, zero = start.type, cgutils.alloca_once_value(builder, VECTOR(None))

        def cell(y: int, x: int) -> Any:
            at = builder.add(start, builder.add(builder.mul(down, index(y)), builder.mul(across, index(x))))
            is_there = builder.trunc(builder.lshr(present, index(y * side + x)), ir.IntType(1))
            return builder.load(builder.select(is_there, vector_at(builder, source, at), zero), align=4)

        columns = []
        for x in range(side):
            column = [cell(y, x) for y in range(side)]
            columns.append([_combined(builder, factors, column) for factors in matrix])
        results = (
            _combined(builder, factors, list(row)) for row in zip(*columns, strict=True) for factors in matrix
        )
        for i, result in enumerate(results):
            at = builder.add(target_start, builder.mul(target_step, index(i)))
            builder.store(result, vector_at(builder, target, at), align=4)

    return transform


spread_input, spread_weight, gather_output = map(_transform, (INPUT, WEIGHT, OUTPUT))
spread_gradient, gather_weight_gradient = map(_transform, (OUTPUT.T, WEIGHT.T))

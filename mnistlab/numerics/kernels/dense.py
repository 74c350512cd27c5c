"""The steps that optimizers are made of, on tensors that lie alike in memory without gaps.

They come thousands of times a second, often on a few values, so they take bare addresses.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from mnistlab.numerics.runtime.jit import Float, inlined
from mnistlab.numerics.runtime.lanes import instruction, square_root
from mnistlab.numerics.runtime.threads import Kernel

SPAN = 16_384  # elements in a task
Formula = Callable[[float, float, float, float], float]


@instruction(types.CPointer(types.float32), types.int64)
def _floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@inlined
def add_scaled(x: float, a: float, b: float, p: float) -> float:
    return x + a * p


@inlined
def add_product(x: float, a: float, b: float, p: float) -> float:
    return x + a * p * b


@inlined
def add_quotient(x: float, a: float, b: float, p: float) -> float:
    return x + a * p / b


@inlined
def from_start(x: float, a: float, b: float, p: float) -> float:
    return x + (a - x) * p


@inlined
def from_end(x: float, a: float, b: float, p: float) -> float:
    return a - (a - x) * p


@inlined
def root(x: float, a: float, b: float, p: float) -> float:
    return square_root(x)


@cache
def _kernel(formula: Formula) -> Kernel:
    def dense(task: int, size: int, at_out: int, at_x: int, at_a: int, at_b: int, p: Float) -> None:
        out, x, a, b = _floats_at(at_out), _floats_at(at_x), _floats_at(at_a), _floats_at(at_b)
        first, end = np.uint64(task * SPAN), np.uint64(min((task + 1) * SPAN, size))
        if at_out == at_x:  # the compiler vectorises this only if it can see that they are one
            for i in range(first, end):
                out[i] = formula(out[i], a[i], b[i], p)
        else:
            for i in range(first, end):
                out[i] = formula(x[i], a[i], b[i], p)

    return Kernel(dense, f"dense_{formula.__name__}")


def apply(formula: Formula, size: int, out: int, x: int, a: int, b: int, p: float) -> None:
    """`out` may be `x`, but may not overlap an operand otherwise."""
    _kernel(formula)(-(-size // SPAN), size, out, x, a, b, p)


@Kernel
def adam(
    task: int,
    size: int,
    at_w: int,
    at_g: int,
    at_mean: int,
    at_squares: int,
    shrink: Float,
    decay: Float,
    mix: Float,
    nearer_end: bool,
    keep: Float,
    mix_squares: Float,
    correction: Float,
    eps: Float,
    rate: Float,
) -> None:
    """The formulas above, in the order in which torch's Adam calls them, in one pass over memory."""
    w, g, means, squares = _floats_at(at_w), _floats_at(at_g), _floats_at(at_mean), _floats_at(at_squares)
    for i in range(np.uint64(task * SPAN), np.uint64(min((task + 1) * SPAN, size))):
        weight = w[i] * shrink
        slope = add_scaled(g[i], weight, weight, decay) if decay else g[i]
        means[i] = mean = (
            from_end(means[i], slope, slope, mix) if nearer_end else from_start(means[i], slope, slope, mix)
        )
        squares[i] = square = add_product(squares[i] * keep, slope, slope, mix_squares)
        w[i] = add_quotient(weight, mean, square_root(square) / correction + eps, rate)

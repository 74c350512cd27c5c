"""Transcendental functions of each element, with their slopes."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from numba.extending import register_jitable

from mnistlab.numerics.kernels.elementary import atan, cos, erf, erfc, erfinv, exp, log, sin_and_cos
from mnistlab.numerics.runtime.buffers import Array, allocate
from mnistlab.numerics.runtime.jit import Doubles, Floats
from mnistlab.numerics.runtime.threads import Kernel

SPAN = 8192  # elements in a task

# A curve gives its value and its slope at x, in float64; both are then rounded to float32.
Curve = Callable[[float], tuple[float, float]]


@cache
def _curve_kernel(curve: Curve, is_double: bool) -> Kernel:
    def evaluate(task: int, x: Floats, values: Floats, slopes: Floats) -> None:
        for i in range(np.uint64(task * SPAN), np.uint64(min((task + 1) * SPAN, len(x)))):
            values[i], slopes[i] = curve(np.float64(x[i]))

    if is_double:
        evaluate.__annotations__ |= dict.fromkeys(("x", "values", "slopes"), Doubles)
    return Kernel(evaluate, curve.__name__ + "_double" * is_double)


def apply_into(curve: Curve, x: np.ndarray, values: np.ndarray, slopes: np.ndarray) -> None:
    """For flat arrays of float32, or of float64."""
    _curve_kernel(curve, x.dtype == np.float64)(-(-len(x) // SPAN), x, values, slopes)


def apply(curve: Curve, x: Array) -> tuple[Array, Array]:
    apply_into(curve, x, values := allocate(len(x)), slopes := allocate(len(x)))
    return values, slopes


@register_jitable
def exponential(x: float) -> tuple[float, float]:
    return exp(x), exp(x)


@register_jitable
def logarithm(x: float) -> tuple[float, float]:
    return log(x), 1 / x


@register_jitable
def cosine(x: float) -> tuple[float, float]:
    """For x between 0 and pi."""
    return cos(x), -cos(x - math.pi / 2)


@register_jitable
def sigmoid(x: float) -> tuple[float, float]:
    y = 1 / (1 + exp(-x))
    return y, y * (1 - y)


@register_jitable
def tanh(x: float) -> tuple[float, float]:
    y = x if abs(x) < 1e-5 else 1 - 2 / (1 + exp(2 * x))  # near 0 the difference cancels
    return y, 1 - y * y


@register_jitable
def silu(x: float) -> tuple[float, float]:
    y, slope = sigmoid(x)
    return x * y, y + x * slope


@register_jitable
def gelu(x: float) -> tuple[float, float]:
    below = 0.5 * erfc(x * -0.7071067811865476)
    return x * below, below + x * exp(-0.5 * x * x) * 0.3989422804014327


@register_jitable
def gelu_tanh(x: float) -> tuple[float, float]:
    y, slope = sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x * y, y + x * slope * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)


@register_jitable
def sine(x: float) -> tuple[float, float]:
    """Its slope is the cosine, for any x."""
    return sin_and_cos(x)


@register_jitable
def arctangent(x: float) -> tuple[float, float]:
    return atan(x), 1 / (1 + x * x)


@register_jitable
def exponential_less_one(x: float) -> tuple[float, float]:
    y = x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4))) if abs(x) < 1e-3 else exp(x) - 1
    return y, y + 1


@register_jitable
def logarithm_of_one_more(x: float) -> tuple[float, float]:
    y = 1 + x  # which rounds, so the quotient makes up for that
    return x if y == 1 or x == math.inf else log(y) * (x / (y - 1)), 1 / y


@register_jitable
def error_function(x: float) -> tuple[float, float]:
    return erf(x), exp(-x * x) * 1.1283791670955126


@register_jitable
def inverse_error_function(x: float) -> tuple[float, float]:
    y = erfinv(x)
    return y, exp(y * y) * 0.886226925452758

"""What `strided.apply` computes for each element, from two operands `a` and `b` and two numbers `p` and `q`.

A gradient takes the upstream one as `a`, and the function's input as `b`.
"""

import math

from mnistlab.numerics.kernels.elementary import ERFC
from mnistlab.numerics.runtime.jit import Lanes, inlined
from mnistlab.numerics.runtime.lanes import fma, gated, magnitude, power_of_two, rectify, splat, where

LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469057e-4  # the first has 9 bits, so multiples are exact
ROUNDER = 1.5 * 2**23 + 127  # adding it leaves a whole number, and float32's bias, in the low bits
EXP = tuple(1 / math.factorial(n) for n in range(7, -1, -1))
GELU_SCALE, GELU_CUBIC = 1.5957691216057308, 0.044715


def same(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return a


def add(a: Lanes, b: Lanes, ceiling: float, q: float) -> Lanes:
    return rectify(a + b, ceiling)


def subtract(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return a - b


def multiply(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return a * b


def divide(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return a / b


def towards(a: Lanes, b: Lanes, share: float, q: float) -> Lanes:
    return fma(b - a, splat(share), a)


def clamp(a: Lanes, b: Lanes, low: float, high: float) -> Lanes:
    """A bound of NaN is none."""
    return _between(a, low, high)


def clamp_gradient(a: Lanes, b: Lanes, low: float, high: float) -> Lanes:
    return gated(a, b, splat(low), splat(high))


def leaky(a: Lanes, b: Lanes, slope: float, q: float) -> Lanes:
    """Leaky ReLU if both operands are its input, and also its gradient."""
    return where(splat(0) < b, a, a * splat(slope))


def hardswish(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return _between(a + splat(3), 0, 6) * a / splat(6)


def hardswish_gradient(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return where(b <= splat(-3), splat(0), where(b < splat(3), a * (b / splat(3) + splat(0.5)), a))


def sigmoid(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return _logistic(a)[0]


def sigmoid_gradient(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return a * _logistic(b)[1]


def silu(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return a * _logistic(a)[0]


def silu_gradient(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    value, slope = _logistic(b)
    return a * fma(b, slope, value)


def gelu(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return a * _normal(a)[0]


def gelu_gradient(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    below, density = _normal(b)
    return a * fma(b, density, below)


def gelu_tanh(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    return a * _logistic(a * fma(a * a, splat(GELU_SCALE * GELU_CUBIC), splat(GELU_SCALE)))[0]


def gelu_tanh_gradient(a: Lanes, b: Lanes, p: float, q: float) -> Lanes:
    value, slope = _logistic(b * fma(b * b, splat(GELU_SCALE * GELU_CUBIC), splat(GELU_SCALE)))
    return a * fma(b * slope, fma(b * b, splat(3 * GELU_SCALE * GELU_CUBIC), splat(GELU_SCALE)), value)


@inlined
def decay(x: Lanes) -> Lanes:
    """exp(x) for x up to 0. It is 0 below -87, where it would be a slow denormal."""
    shifted = fma(x, splat(1 / (LN2_HIGH + LN2_LOW)), splat(ROUNDER))
    whole = shifted - splat(ROUNDER)
    rest = fma(whole, splat(-LN2_LOW), fma(whole, splat(-LN2_HIGH), x))
    return where(x < splat(-87), splat(0), _polynomial(EXP, rest) * power_of_two(shifted))


@inlined
def _between(x: Lanes, low: float, high: float) -> Lanes:
    return where(x <= splat(low), splat(low), where(splat(high) <= x, splat(high), x))


@inlined
def _polynomial(coefficients: tuple[float, ...], x: Lanes) -> Lanes:
    total = splat(coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, splat(coefficient))
    return total


@inlined
def _logistic(x: Lanes) -> tuple[Lanes, Lanes]:
    """The sigmoid, and its slope."""
    odds = decay(splat(0) - magnitude(x))
    larger = splat(1) / (splat(1) + odds)
    smaller = odds * larger
    return where(x < splat(0), smaller, larger), smaller * larger


@inlined
def _normal(x: Lanes) -> tuple[Lanes, Lanes]:
    """The standard normal distribution below x, and its density there."""
    bell = decay(x * x * splat(-0.5))
    nearness = splat(1) / fma(magnitude(x), splat(0.3275911 * 0.7071067811865476), splat(1))
    tail = _polynomial(ERFC, nearness) * bell * splat(0.5)
    return where(x < splat(0), tail, splat(1) - tail), bell * splat(0.3989422804014327)

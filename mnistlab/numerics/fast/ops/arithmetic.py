"""Elementwise arithmetic and sums."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mnistlab.numerics import NotPortable
from mnistlab.numerics.fast.ops.shapes import unpacked
from mnistlab.numerics.fast.tape import Node, Recipe
from mnistlab.numerics.kernels import formulas
from mnistlab.numerics.kernels.reduction import summed
from mnistlab.numerics.kernels.strided import apply, flat
from mnistlab.numerics.runtime.buffers import Array, Shape, empty

Operand = Node | float | np.ndarray
Axes = int | Sequence[int] | None


def constant(value: Operand) -> Node:
    return value if isinstance(value, Node) else Node(np.asarray(value, np.float32))


def unbroadcast(gradient: Array, shape: Shape) -> Array:
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    padded = (1,) * extra + shape
    return summed(gradient, [axis for axis, n in enumerate(padded) if n == 1])[(0,) * extra + (...,)]


def _binary(
    value: Array | Recipe, *sides: tuple[Node, Callable[[Array], Array]], queues: bool = True
) -> Node:
    slopes = [(slope, node.shape) if node.learns else None for node, slope in sides]

    def backward(g: Array) -> list[Array | None]:
        return [side and unbroadcast(side[0](g), side[1]) for side in slopes]

    return Node(value, tuple(node for node, _ in sides), backward, queues=queues)


def add(input: Operand, other: Operand, *, alpha: float = 1) -> Node:
    a, b = constant(input), constant(other) if alpha == 1 else mul(other, alpha)
    left, right = a.promised, b.promised
    value: Array | Recipe
    if a.shape == b.shape:
        value = Recipe(a.shape, lambda ceiling: flat(apply(formulas.add, left, right, p=ceiling)))
    else:
        value = apply(formulas.add, left, right)
    return _binary(value, (a, lambda g: g), (b, lambda g: g))


def sub(input: Operand, other: Operand, *, alpha: float = 1) -> Node:
    return add(input, other, alpha=-alpha)


def times(a: Array, b: Array) -> Array:
    return apply(formulas.multiply, a, b)


def mul(input: Operand, other: Operand) -> Node:
    a, b = constant(input), constant(other)
    left, right = a.promised, b.promised
    return _binary(times(left, right), (a, lambda g: times(g, right)), (b, lambda g: times(g, left)))


def div(input: Operand, other: Operand) -> Node:
    a, b = constant(input), constant(other)
    divisor, minus_one = b.promised, np.array(-1, np.float32)
    quotient = apply(formulas.divide, a.promised, divisor)
    return _binary(
        quotient,
        (a, lambda g: apply(formulas.divide, g, divisor)),
        (b, lambda g: times(g, apply(formulas.divide, quotient, times(divisor, minus_one)))),
    )


def neg(input: Node) -> Node:
    return mul(input, -1)


def sloped(input: Node, value: Array, slope: Callable[[], Any]) -> Node:
    """A function of one tensor, given with its slope at each element."""
    return Node(np.asarray(value), (input,), lambda g: (times(g, np.asarray(slope())),))


def sqrt(input: Node) -> Node:
    root = np.sqrt(input.value, out=empty(input.shape))  # NumPy's is correctly rounded
    return sloped(input, root, lambda: np.float32(0.5) / root)


def rsqrt(input: Node) -> Node:
    return div(1, sqrt(input))


def absolute(input: Node) -> Node:
    return sloped(input, np.abs(input.value), lambda: np.sign(input.value))


def power(input: Node, exponent: Any) -> Node:
    if exponent == 0.5:
        return sqrt(input)
    if exponent not in range(-8, 9) or exponent == 0:
        raise NotPortable("pow with an exponent other than 0.5 or a whole number up to 8")
    result = mul(input, 1)
    for _ in range(abs(int(exponent)) - 1):
        result = mul(result, input)
    return result if exponent > 0 else div(1, result)


def where(condition: np.ndarray, input: Operand, other: Operand) -> Node:
    a, b, zero = constant(input), constant(other), np.float32(0)
    return _binary(
        np.where(condition, a.value, b.value),
        (a, lambda g: np.where(condition, g, zero)),
        (b, lambda g: np.where(condition, zero, g)),
        queues=False,
    )


def clamp(input: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    if min is not None:
        input = where(input.value < constant(min).value, min, input)
    if max is not None:
        input = where(input.value > constant(max).value, max, input)
    return input


def comparison(test: np.ufunc) -> Callable[[Operand, Operand], np.ndarray]:
    return lambda input, other: np.asarray(test(constant(input).value, constant(other).value))


def expand(input: Node, *sizes: Any) -> Node:
    wanted = tuple(1 if n == -1 else n for n in unpacked(sizes))
    shape = input.shape
    value = np.broadcast_to(input.promised, np.broadcast_shapes(shape, wanted))
    return Node(value, (input,), lambda g: (unbroadcast(g, shape),), queues=True)


def total(input: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    shape, rank = input.shape, len(input.shape)
    axes = range(rank) if dim is None or not np.size(dim) else sorted(np.atleast_1d(dim) % rank)
    sums = summed(input.promised, axes)
    value = sums if keepdim else sums.squeeze(tuple(axes))
    return Node(value, (input,), lambda g: (np.broadcast_to(g.reshape(sums.shape), shape),), queues=True)


def mean(input: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    sums = total(input, dim, keepdim)
    return div(sums, math.prod(input.shape) // math.prod(sums.shape))

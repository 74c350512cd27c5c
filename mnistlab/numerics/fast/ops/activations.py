"""Activations, softmax and dropout."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from mnistlab.numerics.fast.ops.arithmetic import div, mul, sloped, sub, total
from mnistlab.numerics.fast.ops.shapes import transpose
from mnistlab.numerics.fast.tape import Gated, Gradient, Node, Pooled, Recipe
from mnistlab.numerics.kernels import curves, formulas, rows
from mnistlab.numerics.kernels.strided import Formula, apply, flat, in_rows
from mnistlab.numerics.runtime.buffers import Array, Shape, shaped
from mnistlab.numerics.runtime.lanes import RELU
from mnistlab.numerics.streams import Stream


def _rectified(input: Node, ceiling: float) -> Node:
    """A ReLU, up to a ceiling. It joins the kernel that makes its input, if that has not run yet."""
    shape, source = input.shape, input.recipe
    compute: Callable[[], Array]
    if source:
        compute = partial(source.compute, ceiling)
    else:
        x = input.promised
        compute = lambda: flat(apply(formulas.clamp, x, q=ceiling))  # noqa: E731
    output = Node(Recipe(shape, lambda _: compute()))  # apart, or the node and `backward` would form a cycle
    # Batch norm does not ask for the output, so it need not be kept for that.
    recall = compute if source and input.step.takes is Gated else lambda: output.memory

    def backward(gradient: Array | Pooled) -> tuple[Gradient]:
        if isinstance(gradient, Pooled):
            return (
                gradient._replace(values=Gated(gradient.values, lambda: gradient.output, ceiling).dense()),
            )
        return (Gated(gradient, lambda: shaped(recall(), shape), ceiling),)

    def again(higher: float) -> Array:
        return flat(apply(formulas.clamp, output.promised, q=higher)) if higher else output.memory

    pooled = source.pooled if source and ceiling is RELU else None
    recipe = Recipe(shape, again, (lambda _: pooled(RELU)) if pooled else None)
    return Node(recipe, (input,), backward, takes=Pooled, queues=True)


def relu(input: Node) -> Node:
    return _rectified(input, RELU)


def relu6(input: Node) -> Node:
    return _rectified(input, 6)


def _by_formulas(input: Node, value: Formula, gradient: Formula, **numbers: float) -> Node:
    x = input.promised
    y = apply(value, x, x, None, **numbers)
    return Node(y, (input,), lambda g: (apply(gradient, g, x, None, **numbers),), queues=True)


def leaky_relu(input: Node, negative_slope: float = 0.01) -> Node:
    return _by_formulas(input, formulas.leaky, formulas.leaky, p=negative_slope)


def hardtanh(input: Node, min_val: float = -1.0, max_val: float = 1.0) -> Node:
    if min_val == 0 < max_val:  # as nn.ReLU6 calls it
        return _rectified(input, max_val)
    return _by_formulas(input, formulas.clamp, formulas.clamp_gradient, p=min_val, q=max_val)


def _curved(curve: curves.Curve, input: Node) -> Node:
    values, slopes = (shaped(memory, input.shape) for memory in curves.apply(curve, input.memory))
    return sloped(input, values, lambda: slopes)


def _smooth(name: str, input: Node, *, version: int) -> Node:
    """The first version computes these in float64."""
    if version == 1:
        return _curved(getattr(curves, name), input)
    return _by_formulas(input, getattr(formulas, name), getattr(formulas, f"{name}_gradient"))


exp, log, tanh = (partial(_curved, curve) for curve in (curves.exponential, curves.logarithm, curves.tanh))
sigmoid, silu = partial(_smooth, "sigmoid"), partial(_smooth, "silu")


def gelu(input: Node, approximate: str = "none", *, version: int) -> Node:
    return _smooth({"none": "gelu", "tanh": "gelu_tanh"}[approximate], input, version=version)


def _axis(input: Node, dim: int | None) -> int:
    return int(len(input.shape) not in (0, 1, 3)) if dim is None else dim  # torch's deprecated default


def _shifted(input: Node, dim: int) -> Node:
    return sub(input, input.value.max(dim, keepdims=True) + np.float32(0))


def softmax(input: Node, dim: int | None = None, _stacklevel: int = 3, *, version: int) -> Node:
    dim = _axis(input, dim)
    if version == 1:
        weights = exp(_shifted(input, dim))
        return div(weights, total(weights, dim, keepdim=True))
    x = transpose(input, dim, -1)
    shape, y = x.shape, rows.softmax(in_rows(x.promised), x.shape[-1])

    def backward(gradient: Array) -> tuple[Array]:
        return (rows.softmax_gradient(in_rows(gradient), y, shape[-1]).reshape(shape),)

    return transpose(Node(y.reshape(shape), (x,), backward, queues=True), dim, -1)


def log_softmax(input: Node, dim: int | None = None, _stacklevel: int = 3) -> Node:
    shifted = _shifted(input, dim := _axis(input, dim))
    return sub(shifted, log(total(exp(shifted), dim, keepdim=True)))


def _dropped(input: Node, shape: Shape, p: float, stream: Stream) -> Node:
    """The mask is drawn in the order of storage: channels last."""
    if not 0 <= p <= 1:
        raise ValueError(f"a dropout probability must lie between 0 and 1, not {p}")
    mask: Array = ~stream.chance(math.prod(shape), p) * np.float32(1 / (1 - p) if p < 1 else 0)
    return mul(input, shaped(mask, shape))


def dropout(input: Node, p: float = 0.5, training: bool = True, *, stream: Stream) -> Node:
    return _dropped(input, input.shape, p, stream) if training and p else input


def dropout2d(input: Node, p: float = 0.5, training: bool = True, *, stream: Stream) -> Node:
    channels = input.shape[:2] + (1,) * (len(input.shape) - 2)
    return _dropped(input, channels, p, stream) if training and p else input

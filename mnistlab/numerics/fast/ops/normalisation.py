"""Batch, layer and group normalisation."""

import math
from collections.abc import Sequence

import numpy as np

from mnistlab.numerics.fast.ops.arithmetic import add, mean, mul, rsqrt, sub
from mnistlab.numerics.fast.ops.shapes import reshape
from mnistlab.numerics.fast.tape import Gated, Node, Recipe
from mnistlab.numerics.kernels import normalisation, rows
from mnistlab.numerics.kernels.normalisation import rescale
from mnistlab.numerics.kernels.reduction import OPEN, Gate
from mnistlab.numerics.kernels.strided import flat, in_rows
from mnistlab.numerics.runtime.buffers import NOTHING, Array, Shape, allocate, shaped, zeros


def batch_norm(
    input: Node,
    running_mean: Node | None,
    running_var: Node | None,
    weight: Node | None = None,
    bias: Node | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Node:
    if len(input.shape) not in (2, 4):
        images = reshape(input, *input.shape[:2], -1, 1)
        normalised = batch_norm(images, running_mean, running_var, weight, bias, training, momentum, eps)
        return reshape(normalised, input.shape)
    x, channels = input.memory, input.shape[1]
    if any(node and node.shape != (channels,) for node in (running_mean, running_var, weight, bias)):
        raise ValueError(
            f"batch norm was given {channels} channels, which is not the number it was built for"
        )
    gain, shift = weight.memory if weight else NOTHING, bias.memory if bias else zeros(channels)
    running = (
        running_mean.memory if running_mean else NOTHING,
        running_var.memory if running_var else NOTHING,
    )
    if not training:
        used = normalisation.by_running(channels, gain, eps, running)
    elif len(x) > channels:
        used = normalisation.by_batch(x, channels, gain, eps, running, momentum)
    else:
        raise ValueError("batch norm needs more than one value for each channel when training")

    def backward(gradient: Array | Gated) -> tuple[Array | None, Array, Array]:
        gate = OPEN
        if isinstance(gradient, Gated):  # working the output out again is cheaper than reading it
            gate, gradient = Gate(used.scale, shift, gradient.ceiling), gradient.values
        d_weight, d_bias = _gradient_memory(weight, channels), _gradient_memory(bias, channels)
        dx = normalisation.batch_norm_gradients(
            flat(gradient), x, used, training, d_weight, d_bias, input.learns, gate
        )
        return None if dx is None else shaped(dx, input.shape), d_weight, d_bias

    recipe = Recipe(input.shape, lambda ceiling: rescale(x, used.centre, used.scale, shift, ceiling))
    return Node(recipe, (input, weight, bias), backward, takes=Gated, queues=True)


def _gradient_memory(node: Node | None, channels: int) -> Array:
    """The input's gradient needs these sums even if the layer is frozen, but then they must not be kept."""
    return node.gradient_memory() if node and node.learns else allocate(channels)


def _in_parts(
    input: Node, rows: int, eps: float, weight: Node | None, bias: Node | None, shape: Shape
) -> Node:
    """As the first version has layer and group norm."""
    table = reshape(input, rows, -1)
    deviation = sub(table, mean(table, 1, keepdim=True))
    variance = mean(mul(deviation, deviation), 1, keepdim=True)
    x = reshape(mul(deviation, rsqrt(add(variance, eps))), input.shape)
    x = mul(x, reshape(weight, shape)) if weight else x
    return add(x, reshape(bias, shape)) if bias else x


def _affine(weight: Node | None, bias: Node | None, shape: Shape) -> list[Array]:
    if any(node and node.shape != shape for node in (weight, bias)):
        raise ValueError(f"a norm over {shape} has a weight or a bias of another shape")
    pairs = ((weight, 1), (bias, 0))
    return [in_rows(node.promised if node else np.full(shape, n, np.float32)) for node, n in pairs]


def layer_norm(
    input: Node,
    normalized_shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    *,
    version: int,
) -> Node:
    shape, row = input.shape, tuple(normalized_shape)
    if shape[-len(row) :] != row:
        raise ValueError(f"layer norm over {row} was given shape {shape}")
    if version == 1:
        return _in_parts(input, math.prod(shape[: -len(row)]), eps, weight, bias, row)
    x, (gain, shift) = in_rows(input.promised), _affine(weight, bias, row)
    y, *statistics = rows.layer_norm(x, gain, shift, eps)

    def backward(gradient: Array) -> tuple[Array, Array, Array]:
        dx, d_weight, d_bias = rows.layer_norm_gradients(in_rows(gradient), x, gain, *statistics)
        return dx.reshape(shape), d_weight.reshape(row), d_bias.reshape(row)

    return Node(y.reshape(shape), (input, weight, bias), backward, queues=True)


def group_norm(
    input: Node,
    num_groups: int,
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    *,
    version: int,
) -> Node:
    images, channels, *sides = shape = input.shape
    if channels % num_groups:
        raise ValueError(f"{channels} channels do not divide into {num_groups} groups")
    if version == 1:
        return _in_parts(input, images * num_groups, eps, weight, bias, (-1,) + (1,) * len(sides))
    if len(sides) != 2:
        flattened = reshape(input, images, channels, -1, 1)
        return reshape(group_norm(flattened, num_groups, weight, bias, eps, version=version), shape)
    x, (gain, shift) = input.memory, _affine(weight, bias, (channels,))
    used = normalisation.by_groups(x, images, num_groups, gain, eps)

    def backward(gradient: Array) -> tuple[Array, ...]:
        dx, *others = normalisation.group_norm_gradients(flat(gradient), x, used, num_groups, gain)
        return shaped(dx, shape), *others

    recipe = Recipe(shape, lambda ceiling: rescale(x, used.centre, used.scale, shift, ceiling))
    return Node(recipe, (input, weight, bias), backward, queues=True)

"""Linear and convolution layers."""

from collections.abc import Sequence

from mnistlab.numerics import NotPortable
from mnistlab.numerics.fast.ops import shapes
from mnistlab.numerics.fast.tape import Node, Pooled, Recipe
from mnistlab.numerics.kernels.convolution.plans import Plans, pair, plans_for
from mnistlab.numerics.kernels.reduction import CHUNK, IN_ORDER, column_sums
from mnistlab.numerics.kernels.sparse import WINDOWS
from mnistlab.numerics.kernels.strided import flat
from mnistlab.numerics.runtime.buffers import NOTHING, Array, Shape, shaped


def conv2d(
    input: Node,
    weight: Node,
    bias: Node | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    version: int,
) -> Node:
    if len(input.shape) != 4:
        raise NotPortable("conv2d without a batch axis")
    if isinstance(padding, str):
        y, x = (
            d * (k - 1) * (padding == "same") for d, k in zip(pair(dilation), weight.shape[2:], strict=True)
        )
        if y % 2 or x % 2:
            input = shapes.pad(input, (0, x % 2, 0, y % 2))
        padding = (y // 2, x // 2)
    options = (pair(stride), pair(padding), pair(dilation), groups)
    plans = plans_for(input.shape, weight.shape, *options, version=version, may_pool=True)
    return _layer(plans, input, weight, bias, (input.shape[0], weight.shape[0], *plans.shape.out_size))


def linear(input: Node, weight: Node, bias: Node | None = None) -> Node:
    if len(input.shape) != 2:
        rows = linear(shapes.reshape(input, -1, input.shape[-1]), weight, bias)
        return shapes.reshape(rows, *input.shape[:-1], -1)
    plans = plans_for((*input.shape, 1, 1), (*weight.shape, 1, 1), may_pool=True)
    return _layer(plans, input, weight, bias, (input.shape[0], weight.shape[0]))


def _layer(plans: Plans, input: Node, weight: Node, bias: Node | None, shape: Shape) -> Node:
    x, w, b = input.memory, weight.memory, NOTHING if bias is None else bias.memory
    if bias is not None and len(b) != shape[1]:
        raise ValueError(f"{shape[1]} outputs were given {len(b)} biases")

    def backward(gradient: Array | Pooled) -> tuple[Array | None, Array | None, Array | None]:
        dx = db = None
        dw = weight.gradient_memory() if weight.learns else None
        if isinstance(gradient, Pooled):
            g, order, chunk = gradient.values, IN_ORDER, WINDOWS
            if dw is not None:
                plans.pooled_gradients.weight(g, gradient.winners, x, dw)
            if input.learns:
                dx = plans.pooled_gradients.input(g, gradient.winners, w)
        else:
            g, order, chunk = flat(gradient), plans.shape.order, CHUNK
            if dw is not None:
                plans.weight_gradient(g, x, dw)
            if input.learns:
                dx = shaped(plans.input_gradient(g, w), input.shape)
        if bias is not None and bias.learns:
            db = column_sums(g, bias.gradient_memory(), order=order, chunk=chunk)
        return dx, None if dw is None else shaped(dw, weight.shape), db

    recipe = Recipe(
        shape,
        lambda ceiling: plans.forward(x, w, b, ceiling)[0],
        (lambda ceiling: plans.pooled_forward(plans.shape.pad(x), w, b, ceiling)) if plans.pools else None,
    )
    return Node(recipe, (input, weight, bias), backward, takes=Pooled if plans.sparse else None, queues=True)


def matmul(input: Node, other: Node) -> Node:
    if len(other.shape) != 2:
        raise NotPortable("matmul with a batch of matrices or a vector")
    return linear(input, shapes.transpose(other, 0, 1))

"""A layer's three passes, planned once for each shape."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from mnistlab.numerics import VERSION
from mnistlab.numerics.kernels.convolution import pooled, winograd
from mnistlab.numerics.kernels.convolution.backward import ChainedInputGradient, InputGradient, WeightGradient
from mnistlab.numerics.kernels.convolution.forward import FewRows, Forward
from mnistlab.numerics.kernels.convolution.geometry import Geometry, Pair
from mnistlab.numerics.runtime.buffers import Shape

WINOGRAD_GAIN = 1.75  # in the number of products, at which it starts to pay
WINOGRAD_TILES = 32  # with fewer, transforming the weights does
WINOGRAD_CHANNELS = 16  # with fewer channels or filters, the transforms cost more than they save


def suits_winograd(shape: Geometry) -> bool:
    is_plain = (shape.kernel, shape.stride, shape.dilation, shape.groups) == ((3, 3), (1, 1), (1, 1), 1)
    if not is_plain or max(shape.padding) > 2 or min(shape.channels, shape.filters) < WINOGRAD_CHANNELS:
        return False
    tiles = -(-shape.out_size[0] // 4) * -(-shape.out_size[1] // 4)
    return WINOGRAD_GAIN * 36 * tiles <= shape.inside().sum() and shape.images * tiles >= WINOGRAD_TILES


class Plans:
    """Everything that follows from a layer's sizes, each part made when it is first needed.

    The choices made here decide bits, so they are part of the numerics version.
    """

    def __init__(self, shape: Geometry, version: int, may_pool: bool) -> None:
        self.shape = shape
        # The first version's order lets a pool's zeros be left out, which gains most in LeNet's layers.
        is_lenets = may_pool and (shape.padding, shape.stride, shape.groups) == ((0, 0), (1, 1), 1)
        is_free = version > 1 and not is_lenets
        self._winograd = is_free and suits_winograd(shape)
        self._chained = is_free and not (may_pool and (shape.stride, shape.groups) == ((1, 1), 1))
        self.pools = not self._winograd  # whether `pooled_forward` has the bits of `forward`
        self.sparse = pooled.applies(shape) and not (self._winograd or self._chained)

    @cached_property
    def forward(self) -> Forward | FewRows | winograd.Forward:
        if self._winograd:
            return winograd.Forward(self.shape)
        return FewRows(self.shape) if FewRows.suits(self.shape) else Forward(self.shape)

    @cached_property
    def pooled_forward(self) -> Forward:
        return Forward(self.shape.prepadded, pooled=True)

    @cached_property
    def input_gradient(self) -> InputGradient | ChainedInputGradient | winograd.InputGradient:
        if self._winograd:
            return winograd.InputGradient(self.shape)
        return ChainedInputGradient(self.shape) if self._chained else InputGradient(self.shape)

    @cached_property
    def weight_gradient(self) -> WeightGradient | winograd.WeightGradient:
        return winograd.WeightGradient(self.shape) if self._winograd else WeightGradient(self.shape)

    @cached_property
    def pooled_gradients(self) -> pooled.PooledGradients:
        return pooled.PooledGradients(self.shape)


def pair(value: int | Sequence[int]) -> Pair:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


@lru_cache(maxsize=512)
def plans_for(
    x: Shape, weight: Shape, *options: Any, version: int = VERSION, may_pool: bool = False
) -> Plans:
    shape = Geometry(x[0], x[1], pair(x[2:]), weight[0], pair(weight[2:]), *options)
    if shape.channels != weight[1] * shape.groups or shape.filters % shape.groups:
        raise ValueError(f"weights for {weight[1] * shape.groups} input features were given {shape.channels}")
    if min(*shape.out_size, *shape.stride, *shape.dilation) < 1 or min(shape.padding) < 0:
        raise ValueError(f"a {weight[2]}x{weight[3]} convolution does not fit a {x[2]}x{x[3]} input")
    return Plans(shape, version, may_pool)

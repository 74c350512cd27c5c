"""Matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from mnistlab.numerics.general.arrays import (
    array_of,
    channels_last,
    contiguous,
    from_channels_last,
    packed,
    tensor_of,
)
from mnistlab.numerics.general.primitives import DIRECT, PRIMITIVES, direct, primitive
from mnistlab.numerics.kernels.convolution.plans import Plans, plans_for
from mnistlab.numerics.kernels.matmul import matmul
from mnistlab.numerics.kernels.reduction import column_sums
from mnistlab.numerics.runtime.buffers import Array, allocate
from mnistlab.numerics.runtime.lanes import LINEAR

Sizes = Sequence[int]


@direct("addmm")
def linear(bias: Tensor | None, a: Tensor, b: Tensor, **factors: float) -> Tensor | None:
    if factors or (bias is not None and bias.shape != b.shape[1:]):
        return None
    return tensor_of(matmul(array_of(a)[None], array_of(b)[None], packed(bias))[0])


DIRECT["mm"] = lambda a, b: linear(None, a, b)
DIRECT["bmm"] = lambda a, b: tensor_of(matmul(array_of(a), array_of(b)))


def _plus(product: Tensor, x: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    product = product if alpha == 1 else product.mul_(alpha)
    return product.add_(x if beta == 1 else x * beta) if beta else product


PRIMITIVES |= {
    "addmm": lambda x, a, b, **factors: _plus(a.mm(b), x, **factors),
    "baddbmm": lambda x, a, b, **factors: _plus(a.bmm(b), x, **factors),
    "addbmm": lambda x, a, b, **factors: _plus(a.bmm(b).sum(0), x, **factors),
    "addmv": lambda x, a, b, **factors: _plus(a.mv(b), x, **factors),
    "mv": lambda a, b: (a * b).sum(1),
    "dot": lambda a, b: (a * b).sum(),
    "vdot": lambda a, b: (a * b).sum(),
}


@primitive("_trilinear")
def trilinear(a: Tensor, b: Tensor, c: Tensor, *axes: Any) -> Tensor:
    """Of `nn.Bilinear`: three lists of axes to insert, then those to sum over."""
    factors = []
    for x, inserted in zip((a, b, c), axes[:3], strict=True):
        for axis in sorted(inserted):
            x = x.unsqueeze(axis)
        factors.append(x)
    return (factors[0] * factors[1] * factors[2]).sum(axes[3])


class Convolution(NamedTuple):
    """Of any rank, by way of a 2d one: the taps along a third axis count as further channels."""

    input_shape: Sizes
    weight_shape: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int

    @property
    def output_shape(self) -> list[int]:
        axes = zip(
            self.input_shape[2:], self.weight_shape[2:], self.stride, self.padding, self.dilation, strict=True
        )
        sides = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes]
        return [self.input_shape[0], self.weight_shape[0], *sides]

    @property
    def _plans(self) -> Plans:
        images, channels, *sides = self.input_shape
        filters, depth, *kernel = self.weight_shape
        if len(sides) == 3:
            images, channels, depth = images * self.output_shape[2], channels * kernel[0], depth * kernel[0]
        fills = ((sides, 1), (kernel, 1), (self.stride, 1), (self.padding, 0), (self.dilation, 1))
        sides, kernel, *options = ((fill, *values)[-2:] for values, fill in fills)  # type: ignore[assignment]
        return plans_for((images, channels, *sides), (filters, depth, *kernel), *options, self.groups)

    def _slices(self) -> list[slice]:
        """For each tap along the third axis, the planes of the padded input that it meets."""
        count, stride, dilation = self.output_shape[2], self.stride[0], self.dilation[0]
        starts = range(0, self.weight_shape[2] * dilation, dilation)
        return [slice(start, start + (count - 1) * stride + 1, stride) for start in starts]

    def _input(self, x: Tensor) -> Array:
        if x.ndim == 5:
            padded = pad(x, (0, 0, 0, 0, self.padding[0], self.padding[0]))
            x = torch.stack([padded[:, :, planes] for planes in self._slices()], 2).flatten(1, 2)
        return channels_last(x)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Array:
        return self._plans.forward(self._input(x), packed(_by_tap(weight)), packed(bias), LINEAR)[0]

    def input_gradient(self, g: Array, weight: Tensor) -> Array:
        memory = self._plans.input_gradient(g, packed(_by_tap(weight)))
        if len(self.input_shape) < 5:
            return memory
        images, channels, planes, *sides = self.input_shape
        by_tap = tensor_of(memory).view(images, -1, *sides, channels, weight.shape[2])
        padded = by_tap.new_zeros(images, planes + 2 * self.padding[0], *sides, channels)
        for tap, span in enumerate(self._slices()):
            padded[:, span] += by_tap[..., tap]
        return packed(padded.narrow(1, self.padding[0], planes))

    def weight_gradient(self, g: Array, x: Tensor, weight: Tensor) -> Tensor:
        self._plans.weight_gradient(g, self._input(x), memory := allocate(weight.numel()))
        by_tap = memory.reshape(_by_tap(weight).shape)
        return contiguous(by_tap.transpose(0, 3, 4, 1, 2) if weight.ndim == 5 else np.moveaxis(by_tap, -1, 1))


def _by_tap(weight: Tensor) -> Tensor:
    return weight.movedim((1, 2), (-2, -1)) if weight.ndim == 5 else weight.movedim(1, -1)


def _convolution(
    shape: Sizes, weight: Tensor, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Convolution:
    stride, padding, dilation = (_for_each_axis(each, weight) for each in (stride, padding, dilation))
    return Convolution(shape, weight.shape, stride, padding, dilation, groups)


def _for_each_axis(values: Sizes, weight: Tensor) -> Sizes:
    return list(values) * ((weight.ndim - 2) // len(values))


def _fitted(x: Tensor, shape: Sizes) -> Tensor:
    """With zeros added or cut off at the far ends. Only a large output padding makes that necessary."""
    margins = [
        margin for have, want in zip(x.shape[::-1], shape[::-1], strict=True) for margin in (0, want - have)
    ]
    return pad(x, margins) if any(margins) else x


@direct()
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    if transposed:
        options = (_for_each_axis(each, weight) for each in (stride, padding, dilation, output_padding))
        axes = zip(x.shape[2:], weight.shape[2:], *options, strict=True)
        shape = [
            len(x),
            weight.shape[1] * groups,
            *((n - 1) * s - 2 * p + d * (k - 1) + o + 1 for n, k, s, p, d, o in axes),
        ]
        plain = _convolution(shape, weight, stride, padding, dilation, groups)
        if x.shape[1] != len(weight):
            raise RuntimeError(f"weights for {len(weight)} input channels were given {x.shape[1]}")
        memory = plain.input_gradient(channels_last(_fitted(x, plain.output_shape)), weight)
        out = from_channels_last(memory, shape, x, weight)
        return out if bias is None else out.add_(bias.view(-1, *[1] * (x.ndim - 2)))
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"{len(weight)} filters were given biases of shape {list(bias.shape)}")
    plain = _convolution(x.shape, weight, stride, padding, dilation, groups)
    return from_channels_last(plain.forward(x, weight, bias), plain.output_shape, x, weight)


DIRECT["_convolution"] = lambda *args: convolution(*args[:9])  # the rest chooses among torch's kernels


@direct()
def convolution_backward(
    g: Tensor,
    x: Tensor,
    weight: Tensor,
    _: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    __: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    plain = _convolution((g if transposed else x).shape, weight, stride, padding, dilation, groups)
    slopes, dx, dw = channels_last(g), None, None
    if wanted[0] and transposed:
        dx = _fitted(from_channels_last(plain.forward(g, weight), plain.output_shape, x, weight), x.shape)
    elif wanted[0]:
        dx = from_channels_last(plain.input_gradient(slopes, weight), x.shape, x, weight)
    if wanted[1]:
        outputs, inputs = (channels_last(_fitted(x, plain.output_shape)), g) if transposed else (slopes, x)
        dw = plain.weight_gradient(outputs, inputs, weight)
    return dx, dw, tensor_of(column_sums(slopes, allocate(g.shape[1]))) if wanted[2] else None


@primitive()
def linalg_qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """Householder's reflections with LAPACK's signs, for `orthogonal_`."""
    r, reflectors, height = a.double().clone(), [], a.shape[-2]
    for k in range(min(height - 1, a.shape[-1])):
        v = r[..., k:, k : k + 1].clone()
        is_needed = (v[..., 1:, :] != 0).any(-2, keepdim=True)
        v[..., :1, :] += v.square().sum(-2, keepdim=True).sqrt().copysign(v[..., :1, :])
        reflectors.append(torch.where(is_needed, v / (v.square().sum(-2, keepdim=True) / 2).sqrt(), 0))
        r[..., k:, k:] -= reflectors[k] * (reflectors[k] * r[..., k:, k:]).sum(-2, keepdim=True)
    width = height if mode == "complete" else min(a.shape[-2:])
    q = torch.eye(height, width, dtype=torch.float64).repeat(*a.shape[:-2], 1, 1)
    for k, v in reversed(list(enumerate(reflectors))):
        q[..., k:, :] -= v * (v * q[..., k:, :]).sum(-2, keepdim=True)
    return a.new_empty(0) if mode == "r" else q.to(a.dtype), r[..., :width, :].triu().to(a.dtype)

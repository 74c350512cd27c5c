"""Batch, layer, group and weight normalisation."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from mnistlab.numerics.general.arrays import array_of, channels_last, from_channels_last, packed, tensor_of
from mnistlab.numerics.general.primitives import direct, primitive
from mnistlab.numerics.kernels import normalisation, rows
from mnistlab.numerics.kernels.normalisation import Standardising, rescale
from mnistlab.numerics.kernels.strided import in_rows
from mnistlab.numerics.runtime.buffers import NOTHING, Array, allocate

Maybe = Tensor | None


def _given(x: Maybe, shape: Sequence[int], otherwise: float) -> Array:
    if x is not None and list(x.shape) != list(shape):
        raise RuntimeError(f"a norm over {list(shape)} has a weight or a bias of shape {list(x.shape)}")
    return in_rows(np.full(shape, otherwise, np.float32)) if x is None else packed(x)


def _wanted(
    wanted: Sequence[bool], dx: Maybe, others: Sequence[Array], shape: Sequence[int]
) -> tuple[Maybe, ...]:
    gradients = (dx, *(tensor_of(each.reshape(shape)) for each in others))
    return tuple(
        gradient if is_wanted else None for gradient, is_wanted in zip(gradients, wanted, strict=True)
    )


@direct()
def native_batch_norm(
    x: Tensor,
    weight: Maybe,
    bias: Maybe,
    running_mean: Maybe,
    running_var: Maybe,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...] | None:
    if not all(each is None or each.is_contiguous() for each in (running_mean, running_var)):
        return None
    memory, channels = channels_last(x), x.shape[1]
    gain, shift = packed(weight), _given(bias, [channels], 0)
    mean, variance = (NOTHING if each is None else array_of(each) for each in (running_mean, running_var))
    if training:
        used = normalisation.by_batch(memory, channels, gain, eps, (mean, variance), momentum)
    else:
        used = normalisation.by_running(channels, gain, eps, (mean, variance))
    y = from_channels_last(rescale(memory, used.centre, used.scale, shift), x.shape, x)
    return y, *(tensor_of(each if training else NOTHING) for each in used[:2])


@direct()
def native_batch_norm_backward(
    g: Tensor,
    x: Tensor,
    weight: Maybe,
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    inverse: Tensor,
    training: bool,
    eps: float,
    wanted: Sequence[bool],
) -> tuple[Maybe, ...]:
    channels = x.shape[1]
    if training:
        used = Standardising(
            packed(mean), packed(inverse), packed(inverse if weight is None else inverse * weight)
        )
    else:
        used = normalisation.by_running(
            channels, packed(weight), eps, (packed(running_mean), packed(running_var))
        )
    sums = allocate(channels), allocate(channels)
    dx = normalisation.batch_norm_gradients(
        channels_last(g), channels_last(x), used, training, *sums, wanted[0]
    )
    return _wanted(wanted, None if dx is None else from_channels_last(dx, x.shape, x), sums, [channels])


@direct()
def native_layer_norm(
    x: Tensor, shape: Sequence[int], weight: Maybe, bias: Maybe, eps: float
) -> tuple[Tensor, ...]:
    if list(x.shape[-len(shape) :]) != list(shape):
        raise RuntimeError(f"layer norm over {list(shape)} was given shape {list(x.shape)}")
    y, *statistics = rows.layer_norm(packed(x), _given(weight, shape, 1), _given(bias, shape, 0), eps)
    by_row = (*x.shape[: -len(shape)], *[1] * len(shape))
    return tensor_of(y.reshape(x.shape)), *(tensor_of(each.reshape(by_row)) for each in statistics)


@direct()
def native_layer_norm_backward(
    g: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    inverse: Tensor,
    weight: Maybe,
    _: Maybe,
    wanted: Sequence[bool],
) -> tuple[Maybe, ...]:
    gain = _given(weight, shape, 1)
    dx, *others = rows.layer_norm_gradients(packed(g), packed(x), gain, packed(mean), packed(inverse))
    return _wanted(wanted, tensor_of(dx.reshape(x.shape)), others, shape)


@direct()
def native_group_norm(
    x: Tensor, weight: Maybe, bias: Maybe, images: int, channels: int, _: int, groups: int, eps: float
) -> tuple[Tensor, ...]:
    memory = channels_last(x)
    used = normalisation.by_groups(memory, images, groups, _given(weight, [channels], 1), eps)
    y = from_channels_last(rescale(memory, used.centre, used.scale, _given(bias, [channels], 0)), x.shape, x)
    return y, *(tensor_of(each.reshape(images, groups, -1)[..., 0].copy()) for each in used[:2])


@direct()
def native_group_norm_backward(
    g: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse: Tensor,
    weight: Maybe,
    _: int,
    channels: int,
    __: int,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Maybe, ...]:
    gain = _given(weight, [channels], 1)
    centre, inverses = (array_of(each).repeat(channels // groups, 1) for each in (mean, inverse))
    used = Standardising(*map(in_rows, (centre, inverses, inverses * gain)))
    dx, *others = normalisation.group_norm_gradients(channels_last(g), channels_last(x), used, groups, gain)
    return _wanted(wanted, from_channels_last(dx, x.shape, x), others, [channels])


def _sum_but(x: Tensor, dim: int) -> Tensor:
    others = [axis for axis in range(x.ndim) if axis != dim]
    return x.sum(others, keepdim=True) if others else x


@primitive("_weight_norm_interface")
def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    norms = _sum_but(direction * direction, dim).sqrt()
    return direction * (length / norms), norms


@primitive("_weight_norm_interface_backward")
def weight_norm_backward(
    g: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    d_length = _sum_but(g * direction, dim) / norms
    return (g - direction * (d_length / norms)) * (length / norms), d_length

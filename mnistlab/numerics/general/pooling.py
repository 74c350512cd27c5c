"""Pooling in 2d, which torch also uses for 1d. In 3d, maxima are exact and averages are in `resampling`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mnistlab.numerics.general.arrays import channels_last, from_channels_last
from mnistlab.numerics.general.primitives import DIRECT, direct
from mnistlab.numerics.kernels.convolution.plans import pair
from mnistlab.numerics.kernels.pooling import Windows, adaptive_windows, sliding_windows
from mnistlab.numerics.runtime.buffers import NOTHING, Array

Sizes = Sequence[int]
MOST_PIXELS = 1 << 24  # that float32 can number


def _of_maxima(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil: bool = False,
) -> Windows:
    sizes = tuple(map(pair, (kernel, stride or kernel, padding, dilation)))
    return sliding_windows(tuple(x.shape), sizes, (ceil, False), None, by_pixel=True)


def _of_averages(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    count_pad: bool = True,
    divisor: int | None = None,
) -> Windows:
    sizes = (*map(pair, (kernel, stride or kernel, padding)), (1, 1))
    return sliding_windows(tuple(x.shape), sizes, (ceil, count_pad), divisor)


def _of_adaptive(x: Tensor, size: Sizes) -> Windows:
    return adaptive_windows(tuple(x.shape), pair(size))


def _suits(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[2] * x.shape[3] <= MOST_PIXELS


def _unpooled(windows: Windows, g: Tensor, x: Tensor, winners: Array = NOTHING) -> Tensor:
    return from_channels_last(windows.unpool(channels_last(g), winners).transpose(0, 2, 3, 1), x.shape, x)


@direct()
def max_pool2d_with_indices(x: Tensor, *options: Any) -> tuple[Tensor, Tensor] | None:
    if not _suits(x):
        return None
    windows = _of_maxima(x, *options)
    y, winners = (from_channels_last(each, windows.shape, x) for each in windows.pool(channels_last(x), True))
    return y, winners.long()


@direct()
def max_pool2d_with_indices_backward(g: Tensor, x: Tensor, *options: Any) -> Tensor | None:
    if not _suits(x):
        return None
    return _unpooled(_of_maxima(x, *options[:-1]), g, x, channels_last(options[-1].to(torch.float32)))


def _register_average(name: str, plan: Callable[..., Windows]) -> None:
    def forward(x: Tensor, *options: Any) -> Tensor:
        if x.ndim == 3:
            return forward(x[None], *options)[0]
        windows = plan(x, *options)
        return from_channels_last(windows.pool(channels_last(x), False)[0], windows.shape, x)

    def backward(g: Tensor, x: Tensor, *options: Any) -> Tensor:
        if x.ndim == 3:
            return backward(g[None], x[None], *options)[0]
        return _unpooled(plan(x, *options or [g.shape[2:]]), g, x)

    DIRECT[name], DIRECT[f"{name}_backward"] = forward, backward


_register_average("avg_pool2d", _of_averages)
_register_average("_adaptive_avg_pool2d", _of_adaptive)

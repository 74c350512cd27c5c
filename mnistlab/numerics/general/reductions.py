"""Sums, and what is made of them. Terms are taken in row-major order, however they are stored."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mnistlab.numerics import NotPortable
from mnistlab.numerics.general.arrays import array_of, contiguous, tensor_of
from mnistlab.numerics.general.primitives import (
    DIRECT,
    PRIMITIVES,
    aten,
    axes_of,
    direct,
    gradients_of,
    primitive,
    unwatched,
)
from mnistlab.numerics.kernels import rows
from mnistlab.numerics.kernels.reduction import column_sums, summed
from mnistlab.numerics.kernels.strided import in_rows
from mnistlab.numerics.runtime.buffers import Array, allocate

Axes = int | Sequence[int] | None


def reduced_first(x: Tensor, axes: list[int]) -> Tensor:
    return x.permute([*axes, *(axis for axis in range(x.ndim) if axis not in axes)])


def reduced_shape(x: Tensor, axes: list[int], keepdim: bool) -> list[int]:
    return [1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes]


def _running(function: np.ufunc, x: Tensor, axis: int) -> Tensor:
    """NumPy's `accumulate` goes strictly in order, unlike its `reduce`."""
    with unwatched():
        return torch.tensor(function.accumulate(np.atleast_1d(x.detach().double().numpy()), axis)).view(
            x.shape
        )


@direct("sum")
def single_total(
    x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor | None:
    if dtype not in (None, torch.float32):
        return None
    axes = axes_of(x, dim)
    if axes == [0] and x.ndim == 2:  # a bias's gradient, which is common and small
        sums = column_sums(in_rows(array_of(x)), allocate(x.shape[1]))
        return tensor_of(sums[None] if keepdim else sums)
    return contiguous(summed(array_of(x), axes).reshape(reduced_shape(x, axes, keepdim)))


@direct("mean")
def single_mean(x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    sums = single_total(x, *args, **kwargs)
    return None if sums is None else sums.div_(x.numel() // sums.numel())


@primitive("sum")
def total(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    x, axes = x.to(dtype or x.dtype), axes_of(x, dim)
    if x.dtype != torch.float64:
        return x.sum(axes, keepdim, dtype=dtype)
    out = x.new_empty(reduced_shape(x, axes, keepdim))
    return out.copy_(_running(np.add, reduced_first(x, axes).reshape(-1, out.numel()), 0)[-1].view(out.shape))


@primitive()
def mean(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    sums = total(x, dim, keepdim, dtype)
    return sums.div_(x.numel() // sums.numel())


@primitive()
def prod(x: Tensor, dim: Axes = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    axes = axes_of(x, dim)
    shape = reduced_shape(x, axes, keepdim)
    products = _running(np.multiply, reduced_first(x, axes).reshape(-1, math.prod(shape)), 0)[-1]
    return products.view(shape).to(dtype or x.dtype, copy=True)


@primitive()
def var_mean(
    x: Tensor, dim: Axes = None, correction: float | None = 1, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    centre = mean(x, dim, keepdim=True)
    squares = total((x - centre).square(), dim, keepdim)
    freedom = x.numel() // centre.numel() - (1 if correction is None else correction)
    return squares / max(freedom, 0), centre.view(squares.shape)


@primitive()
def std_mean(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, centre = var_mean(*args, **kwargs)
    return variance.sqrt(), centre


@primitive("linalg_vector_norm", "norm")
def norm(
    x: Tensor,
    ord: float | None = 2,
    dim: Axes = None,
    keepdim: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    sizes, axes, ord = x.to(dtype or x.dtype).abs(), axes_of(x, dim), 2 if ord is None else ord
    if math.isinf(ord):
        return sizes.amax(axes, keepdim) if ord > 0 else sizes.amin(axes, keepdim)
    return (
        total(sizes**ord, axes, keepdim) ** (1 / ord)
        if ord
        else total((sizes != 0).to(sizes.dtype), axes, keepdim)
    )


def _by_rows(kernel: Callable[..., Array], dim: int, *tensors: Tensor, **options: bool) -> Tensor:
    arrays = [np.atleast_1d(array_of(x)).swapaxes(dim, -1) for x in tensors]
    memory = kernel(*map(in_rows, arrays), arrays[0].shape[-1], **options)
    return contiguous(memory.reshape(arrays[0].shape).swapaxes(dim, -1).reshape(tensors[0].shape))


DIRECT |= {
    "_softmax": lambda x, dim, _: _by_rows(rows.softmax, dim, x),
    "_log_softmax": lambda x, dim, _: _by_rows(rows.softmax, dim, x, logarithm=True),
    "_softmax_backward_data": lambda g, y, dim, _: _by_rows(rows.softmax_gradient, dim, g, y),
    "_log_softmax_backward_data": lambda g, y, dim, _: _by_rows(
        rows.softmax_gradient, dim, g, y, logarithm=True
    ),
}


@direct("_safe_softmax")
def attention_softmax(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    return _by_rows(rows.softmax, dim, x.to(dtype or x.dtype), masked_is_zero=True)


@primitive()
def sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    """Always stable: how the other kind breaks ties depends on the instruction set."""
    with unwatched():
        return aten.sort.stable(x, stable=True, dim=dim, descending=descending)


@primitive()
def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, _: bool = True) -> tuple[Tensor, ...]:
    return tuple(each.narrow(dim, 0, k).contiguous() if x.ndim else each for each in sort(x, dim, largest))


@primitive()
def kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, ...]:
    shape = reduced_shape(x, axes_of(x, dim), keepdim)
    return tuple(each.narrow(dim, k - 1, 1).reshape(shape).clone() for each in sort(torch.atleast_1d(x), dim))


@primitive()
def median(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if x.isnan().any():
        raise NotPortable("NaN")
    return (
        kthvalue(x.flatten(), (x.numel() + 1) // 2)[0]
        if dim is None
        else kthvalue(x, (torch.atleast_1d(x).shape[dim] + 1) // 2, dim, keepdim)
    )


@primitive("_cdist_forward")
def distances(a: Tensor, b: Tensor, p: float, _: int | None = None) -> Tensor:
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], p, -1)


PRIMITIVES |= {
    "_cdist_backward": lambda g, a, b, p, _: gradients_of(
        lambda a: distances(a, b, p), g, a.expand(*g.shape[:-1], -1)
    )[0],
    "var": lambda *args, **kwargs: var_mean(*args, **kwargs)[0],
    "std": lambda *args, **kwargs: std_mean(*args, **kwargs)[0],
    "cumsum": lambda x, dim, dtype=None: _running(np.add, x, dim).to(dtype or x.dtype),
    "cumprod": lambda x, dim, dtype=None: _running(np.multiply, x, dim).to(dtype or x.dtype),
}

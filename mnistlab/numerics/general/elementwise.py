"""Formulas and copies on all threads. Exact ones have torch's bits, so it keeps the small tensors."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mnistlab.numerics.general.arrays import LARGE, array_of, layout_of, preference, tensor_of
from mnistlab.numerics.general.primitives import DIRECT, direct
from mnistlab.numerics.kernels import formulas
from mnistlab.numerics.kernels.strided import ZERO, Formula, Layout, apply, clear, copy, empty_rows, ordered
from mnistlab.numerics.runtime.buffers import Array, Shape, allocate, empty
from mnistlab.numerics.runtime.lanes import RELU

UNBOUNDED = float("nan")


@lru_cache(maxsize=4096)
def _layout_of_result(*layouts: Layout) -> Layout:
    """Ask torch, with operands whose memory is never filled."""
    first, *others = (torch.empty_strided(shape, [n // 4 for n in strides]) for shape, strides in layouts)
    result = first.eq(others[0]) if others else torch.empty_like(first, dtype=torch.bool)
    return tuple(result.shape), tuple(4 * step for step in result.stride())


def _new(*arrays: Array) -> Array:
    shape, strides = _layout_of_result(*((each.shape, each.strides) for each in arrays))
    if len(shape) == 4 and preference.channels_last and all(not any(each.strides[2:]) for each in arrays):
        return empty(shape)  # no operand has a layout, as in the gradient of a global pool
    return np.ndarray(shape, np.float32, allocate(math.prod(shape)), 0, strides)


def _can_take(target: Array, source: Array) -> bool:
    """If not, torch refuses, or has a way of its own."""
    return 0 not in target.strides and not np.may_share_memory(target, source)


def _register(name: str, formula: Callable[..., tuple[Formula, float, float]], exact: bool = True) -> None:
    """A function of one tensor. `formula` takes the other arguments, and also gives p and q."""

    def function(x: Tensor, *args: Any, in_place: bool = False, **kwargs: Any) -> Tensor | None:
        if exact and x.numel() < LARGE:
            return None
        a, (chosen, p, q) = array_of(x), formula(*args, **kwargs)
        if not in_place:
            return tensor_of(apply(chosen, a, a, _new(a), p, q))
        return x if _can_take(a, ZERO) and apply(chosen, a, a, a, p, q) is a else None

    DIRECT[name], DIRECT[f"{name}_"] = function, partial(function, in_place=True)


def _register_gradient(
    name: str, formula: Callable[..., tuple[Formula, float, float]], exact: bool = True
) -> None:
    def function(g: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if g.shape != x.shape or (exact and x.numel() < LARGE):
            return None
        b, (chosen, p, q) = array_of(x), formula(*args, **kwargs)
        return tensor_of(apply(chosen, array_of(g), b, _new(b), p, q))

    DIRECT[f"{name}_backward"] = function


def _register_arithmetic(name: str, formula: Formula) -> None:
    def function(x: Any, other: Any, *args: Any, in_place: bool = False, **kwargs: Any) -> Tensor | None:
        is_tensor = isinstance(other, Tensor)
        if args or kwargs or not isinstance(x, Tensor) or not (is_tensor or type(other) in (int, float)):
            return None
        if x.numel() < LARGE and not (is_tensor and other.numel() >= LARGE):
            return None
        a, b = array_of(x), array_of(other) if is_tensor else np.array(other, np.float32)
        if not in_place:
            return tensor_of(apply(formula, a, b, _new(a, b)))
        return x if _can_take(a, b) and apply(formula, a, b, a) is a else None

    DIRECT[name], DIRECT[f"{name}_"] = function, partial(function, in_place=True)


def _small_relu(large: Callable[[Tensor], Tensor | None], small: Any) -> Callable[[Tensor], Tensor | None]:
    return lambda x: small(x, 0, 0) if x.numel() < LARGE and x.dtype == torch.float32 else large(x)


def _gelu(suffix: str) -> Callable[..., tuple[Formula, float, float]]:
    names = {"none": "gelu", "tanh": "gelu_tanh"}
    return lambda approximate="none": (getattr(formulas, names[approximate] + suffix), 0, 0)


_register("relu", lambda: (formulas.clamp, 0, RELU))
DIRECT["relu"] = _small_relu(DIRECT["relu"], torch.threshold)
DIRECT["relu_"] = _small_relu(DIRECT["relu_"], torch.threshold_)
_register("hardtanh", lambda low=-1, high=1: (formulas.clamp, low, high))
_register("leaky_relu", lambda slope=0.01: (formulas.leaky, slope, 0))
_register("hardswish", lambda: (formulas.hardswish, 0, 0))
_register("sigmoid", lambda: (formulas.sigmoid, 0, 0), exact=False)
_register("silu", lambda: (formulas.silu, 0, 0), exact=False)
_register("gelu", _gelu(""), exact=False)
_register_gradient("threshold", lambda low: (formulas.clamp_gradient, low, UNBOUNDED))
_register_gradient("hardtanh", lambda low, high: (formulas.clamp_gradient, low, high))
_register_gradient("leaky_relu", lambda slope, _: (formulas.leaky, slope, 0))
_register_gradient("hardswish", lambda: (formulas.hardswish_gradient, 0, 0))
_register_gradient("silu", lambda: (formulas.silu_gradient, 0, 0), exact=False)
_register_gradient("gelu", _gelu("_gradient"), exact=False)
_register_arithmetic("add", formulas.add)
_register_arithmetic("sub", formulas.subtract)
_register_arithmetic("mul", formulas.multiply)
_register_arithmetic("div", formulas.divide)


@direct()
def clone(x: Tensor, memory_format: torch.memory_format | None = None) -> Tensor | None:
    if x.numel() < LARGE or memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        return None
    a = array_of(x)
    return tensor_of(copy(a, empty_rows(a.shape) if memory_format == torch.contiguous_format else _new(a)))


@direct()
def copy_(x: Tensor, source: Any, _: bool = False) -> Tensor | None:
    if x.numel() < LARGE or not isinstance(source, Tensor) or source.ndim > x.ndim:
        return None
    target, a = array_of(x), array_of(source)
    return x if _can_take(target, a) and copy(a, target) is target else None


@direct()
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    if sum(x.numel() for x in tensors) < LARGE:
        return None
    arrays, dim = [array_of(x) for x in tensors], range(tensors[0].ndim)[dim]
    ((before, after),) = {(a.shape[:dim], a.shape[dim + 1 :]) for a in arrays}
    ends, order = np.cumsum([a.shape[dim] for a in arrays]).tolist(), list(range(arrays[0].ndim))
    if all(layout_of(x) != torch.contiguous_format for x in tensors):
        order.append(order.pop(1))
    joined = ordered((*before, ends[-1], *after), order)
    for a, end in zip(arrays, ends, strict=True):
        copy(a, joined[(*[slice(None)] * dim, slice(end - a.shape[dim], end))])
    return tensor_of(joined)


@direct()
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    return cat([x.unsqueeze(dim) for x in tensors], dim) if len({x.shape for x in tensors}) == 1 else None


def _amid_zeros(g: Tensor, shape: Shape, dim: int, place: int | slice) -> Tensor | None:
    if math.prod(shape) < LARGE:
        return None
    a, whole = array_of(g), clear(empty_rows(shape))
    copy(a, whole[(*[slice(None)] * (dim % len(shape)), place, ...)])
    return tensor_of(whole)


DIRECT["select_backward"] = _amid_zeros
DIRECT["slice_backward"] = lambda g, shape, dim, *span: _amid_zeros(g, shape, dim, slice(*span))

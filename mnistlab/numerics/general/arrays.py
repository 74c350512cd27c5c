"""Passing tensors to kernels and back, without a copy wherever their layout allows."""

import threading
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from mnistlab.numerics import NotPortable
from mnistlab.numerics.kernels.strided import empty_rows, in_rows
from mnistlab.numerics.runtime.buffers import NOTHING, Array

TINY = 256  # elements. Such results are often kept for long, so they leave the kernels' memory
LARGE = 32_768  # elements. Below that, torch is quicker at what is exact
LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Preference(threading.local):
    channels_last = False  # whether images may be stored so where torch would not


preference = Preference()


def array_of(x: Tensor) -> Array:
    """In the same memory."""
    if x.dtype != torch.float32 or not x.is_cpu or x.layout != torch.strided or not x.numel():
        raise NotPortable(str(x.dtype))
    return x.numpy(force=True)


def tensor_of(array: Array) -> Tensor:
    return torch.from_numpy(array.copy("K") if array.size <= TINY else array)


def new_like(x: Tensor) -> Tensor:
    """For a contiguous one. torch's allocator is quicker for a small tensor, and ours for a large one."""
    return torch.empty_like(x) if x.numel() < LARGE else torch.from_numpy(empty_rows(x.shape))


def contiguous(array: Array) -> Tensor:
    return tensor_of(in_rows(array).reshape(array.shape))


def packed(x: Tensor | None) -> Array:
    """The values in row-major order, for kernels to read."""
    return NOTHING if x is None else in_rows(array_of(x))


@lru_cache(maxsize=4096)
def _is_channels_last(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """As torch judges it: the strides grow from the channels, by way of the sides, to the images."""
    least = 0
    for axis in (1, *range(len(shape) - 1, 1, -1)):
        if strides[axis] < least:
            return False
        least = strides[axis] * shape[axis]
    return 0 < strides[1] != least <= strides[0]


def layout_of(*tensors: Tensor) -> torch.memory_format:
    """The one that torch gives the result of a convolution or pooling of these."""
    for x in tensors:
        if x.ndim in LAST and _is_channels_last(x.shape, x.stride()):
            return LAST[x.ndim]
    return torch.contiguous_format


def channels_last(x: Tensor) -> Array:
    """The values with the second axis last, for kernels to read."""
    return in_rows(array_of(x).transpose(0, *range(2, x.ndim), 1))


def from_channels_last(memory: Array, shape: tuple[int, ...] | list[int], *like: Tensor) -> Tensor:
    """The inverse, in the layout that torch would give."""
    last = len(shape) - 1
    array = np.reshape(memory, (shape[0], *shape[2:], shape[1])).transpose(0, last, *range(1, last))
    may_stay = (last == 3 and preference.channels_last) or layout_of(*like) != torch.contiguous_format
    return tensor_of(array) if may_stay else contiguous(array)

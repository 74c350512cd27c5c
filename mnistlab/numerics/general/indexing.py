"""Adding values at given places. Where places repeat, the values are added in row-major order.

To find the places, the matching gather runs on a tensor of positions. That serves every gather's gradient.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mnistlab.numerics import NotPortable
from mnistlab.numerics.general.primitives import PRIMITIVES, aten, primitive, unwatched

Gather = Callable[[Tensor], Tensor]


def scattered(x: Tensor, gather: Gather, values: Tensor, add: bool = True) -> Tensor:
    """A copy of x, with `values` at the places that `gather` reads."""
    with unwatched():
        # Not every gather takes integers, and some give 0 for padding.
        places = gather(torch.arange(1, x.numel() + 1).double().view(x.shape)).long()
        memory = np.concatenate([np.zeros(1, x.detach().numpy().dtype), x.detach().reshape(-1).numpy()])
        values = values.detach().to(x.dtype)
        values = values.reshape(values.shape[max(0, values.ndim - places.ndim) :]).expand(places.shape)
        at, terms = places.reshape(-1).numpy(), values.reshape(-1).numpy()
        np.add.at(memory, at, terms) if add else memory.put(at, terms)
        return torch.empty_like(x).copy_(torch.from_numpy(memory[1:]).view(x.shape))


def _gradient(g: Tensor, shape: Sequence[int], gather: Gather) -> Tensor:
    return scattered(g.new_zeros(shape), gather, g)


@primitive("index_put", "_index_put_impl", "_unsafe_index_put")
def index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False, _: bool = False
) -> Tensor:
    return scattered(x, lambda places: aten.index(places, indices), values, accumulate)


def _as_long_as(index: Tensor, values: Any) -> Tensor:
    values = torch.as_tensor(values, dtype=getattr(values, "dtype", torch.float64))
    return values[tuple(map(slice, index.shape))] if values.ndim else values


@primitive()
def scatter(x: Tensor, dim: int, index: Tensor, values: Any, reduce: str | None = None) -> Tensor:
    if reduce == "multiply":
        raise NotPortable("products")
    return scattered(x, lambda places: places.gather(dim, index), _as_long_as(index, values), reduce == "add")


@primitive()
def embedding_dense_backward(
    g: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    if by_frequency:
        g = g / indices.flatten().bincount()[indices, None]
    gradient = _gradient(g, (rows, g.shape[-1]), lambda places: places[indices])
    return gradient.index_fill_(0, torch.tensor(padding), 0) if padding >= 0 else gradient


@primitive("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    _: bool = False,
    mode: int = 0,
    __: bool = False,
    weights: Tensor | None = None,
    ends_with_length: bool = False,
    padding: int = -1,
) -> tuple[Tensor, ...]:
    if mode not in (0, 1):
        raise NotPortable("maxima")
    count, counted = len(offsets) - ends_with_length, indices != padding
    bags = torch.searchsorted(offsets[:count].long(), torch.arange(len(indices)), right=True) - 1
    sizes, rows = bags[counted].bincount(minlength=count), table[indices]
    rows = rows if weights is None else rows * weights[:, None]
    sums = table.new_zeros(count, table.shape[1]).index_add(0, bags[counted], rows[counted])
    return sums / sizes.clamp(min=1)[:, None] if mode else sums, bags, sizes, sizes.clone()


@primitive("_embedding_bag_backward")
def embedding_bag_backward(
    g: Tensor,
    indices: Tensor,
    _: Tensor,
    bags: Tensor,
    sizes: Tensor,
    __: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Tensor | None,
    padding: int = -1,
) -> Tensor:
    if mode not in (0, 1) or sparse or by_frequency:
        raise NotPortable("these options")
    g = (g / sizes.clamp(min=1)[:, None] if mode else g)[bags]
    return embedding_dense_backward(
        g if weights is None else g * weights[:, None], indices, rows, padding, False
    )


@primitive("_embedding_bag_per_sample_weights_backward")
def bag_weights_backward(
    g: Tensor, table: Tensor, indices: Tensor, _: Tensor, bags: Tensor, __: int, padding: int = -1
) -> Tensor:
    return (g[bags] * table[indices]).sum(1) * (indices != padding)


def _unpool(rank: int) -> Callable[..., Tensor]:
    """The last argument holds each window's winner."""

    def backward(g: Tensor, x: Tensor, *options: Any) -> Tensor:
        winners = options[-1]
        gather = lambda places: places.flatten(-rank).gather(-1, winners.flatten(-rank)).view(g.shape)  # noqa: E731
        return scattered(torch.zeros_like(x), gather, g)

    return backward


def _unpad(forward: Any) -> Callable[..., Tensor]:
    return lambda g, x, margins: _gradient(g, x.shape, lambda places: forward(places, margins))


def _undo_nearest(forward: Any) -> Callable[..., Tensor]:
    """torch rounds its choice of a neighbour otherwise for float64, so the places go in two float32 parts."""

    def backward(g: Tensor, size: Sequence[int], shape: Sequence[int], *scales: Any) -> Tensor:
        def gather(places: Tensor) -> Tensor:
            high, low = (
                forward(part.float(), size, *scales).double() for part in (places // 4096, places % 4096)
            )
            return high * 4096 + low

        return _gradient(g, shape, gather)

    return backward


@primitive()
def col2im(columns: Tensor, size: Sequence[int], kernel: Sequence[int], *options: Any) -> Tensor:
    shape = (*columns.shape[:-2], columns.shape[-2] // math.prod(kernel), *size)
    return _gradient(columns, shape, lambda places: aten.im2col(places, kernel, *options))


@primitive()
def index_add(x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: float = 1) -> Tensor:
    return scattered(x, lambda places: places.index_select(dim, index), values * alpha)


@primitive()
def put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    return scattered(x, lambda places: places.take(index), values.reshape(index.shape), accumulate)


PRIMITIVES |= {
    "scatter_add": lambda x, dim, index, values: scatter(x, dim, index, values, "add"),
    "unfold_backward": lambda g, shape, *window: _gradient(g, shape, lambda at: at.unfold(*window)),
}
for rank in (1, 2, 3):
    for name in (f"reflection_pad{rank}d", f"replication_pad{rank}d"):
        PRIMITIVES[f"{name}_backward"] = _unpad(getattr(aten, name))
    for name in (f"upsample_nearest{rank}d", f"_upsample_nearest_exact{rank}d"):
        PRIMITIVES[f"{name}_backward"] = _undo_nearest(getattr(aten, name))
for rank in (2, 3):
    for name in (f"max_pool{rank}d_with_indices", f"adaptive_max_pool{rank}d", f"fractional_max_pool{rank}d"):
        PRIMITIVES[f"{name}_backward"] = _unpool(rank)

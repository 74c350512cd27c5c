"""Operations that move values and compute nothing."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

from mnistlab.numerics import NotPortable
from mnistlab.numerics.fast.tape import Node
from mnistlab.numerics.kernels.strided import clear, copy, in_rows
from mnistlab.numerics.runtime.buffers import Array, Shape, empty


def unpacked(sizes: tuple[Any, ...]) -> Shape:
    """torch takes both f(2, 3) and f((2, 3))."""
    return tuple(sizes[0]) if len(sizes) == 1 and not isinstance(sizes[0], int) else sizes


def _reshaped(array: Array, shape: Shape) -> Array:
    with suppress(ValueError):
        return array.reshape(shape, copy=False)
    out = empty(np.broadcast_to(0, array.size).reshape(shape).shape)  # which fills in a -1
    with suppress(ValueError):  # straight into the layout that kernels want
        copy(array, out.reshape(array.shape, copy=False))
        return out
    return in_rows(array).reshape(shape)


def _copy(array: Array) -> Array:
    """A view would follow a parameter or a running statistic as it changes."""
    return copy(array, empty(array.shape))


def reshape(input: Node, *sizes: Any, shape: Shape | None = None) -> Node:
    before, after = input.shape, unpacked(sizes) if shape is None else tuple(shape)
    return Node(_reshaped(input.promised, after), (input,), lambda g: (_reshaped(g, before),), queues=True)


def reshape_as(input: Node, other: Node) -> Node:
    return reshape(input, other.shape)


def flatten(input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    shape = input.shape or (1,)
    return reshape(input, shape=(*shape[:start_dim], -1, *shape[end_dim:][1:]))


def unflatten(input: Node, dim: int, sizes: Sequence[int]) -> Node:
    return reshape(input, *input.shape[:dim], *sizes, *input.shape[dim:][1:])


def squeeze(input: Node, dim: int | Sequence[int] | None = None) -> Node:
    rank = len(input.shape)
    axes = range(rank) if dim is None else np.atleast_1d(dim) % rank
    return reshape(input, [n for axis, n in enumerate(input.shape) if n != 1 or axis not in axes])


def unsqueeze(input: Node, dim: int) -> Node:
    return reshape(input, np.expand_dims(input.promised, dim).shape)


def permute(input: Node, *order: Any, dims: Shape | None = None) -> Node:
    axes = [axis % len(input.shape) for axis in dims or unpacked(order)]
    return Node(
        input.promised.transpose(axes), (input,), lambda g: (g.transpose(np.argsort(axes)),), queues=True
    )


def transpose(input: Node, dim0: int = 0, dim1: int = -1) -> Node:
    return Node(
        input.promised.swapaxes(dim0, dim1), (input,), lambda g: (g.swapaxes(dim0, dim1),), queues=True
    )


def flip(input: Node, *axes: Any, dims: Shape | None = None) -> Node:
    dims = dims or unpacked(axes)
    return Node(_copy(np.flip(input.promised, dims)), (input,), lambda g: (np.flip(g, dims),), queues=True)


def same(input: Node, memory_format: Any = None) -> Node:
    return input


def clone(input: Node, memory_format: Any = None) -> Node:
    return Node(_copy(input.promised), (input,), lambda g: (g,), queues=True)


def detach(input: Node) -> Node:
    return Node(input.promised)


def select(input: Node, index: Any) -> Node:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
        raise NotPortable("indexing with a tensor or a list")
    shape, places = input.shape, parts if ... in parts else (*parts, ...)  # as a view, also of one value

    def backward(gradient: Array) -> tuple[Array]:
        copy(gradient, (whole := clear(empty(shape)))[places])
        return (whole,)

    return Node(np.asarray(input.value[index]), (input,), backward, queues=True)


def split(input: Node, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Node, ...]:
    sizes, length = split_size_or_sections, input.shape[dim]
    starts = list(range(0, length, sizes)) if isinstance(sizes, int) else [0, *np.cumsum(sizes[:-1]).tolist()]
    before = (slice(None),) * (dim % len(input.shape))
    return tuple(
        select(input, (*before, slice(*span))) for span in zip(starts, [*starts[1:], length], strict=True)
    )


def chunk(input: Node, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    return split(input, -(-input.shape[dim] // chunks), dim)


def cat(tensors: Sequence[Node], dim: int = 0) -> Node:
    ends = np.cumsum([node.shape[dim] for node in tensors]).tolist()
    shape = list(tensors[0].shape)
    shape[dim] = ends[-1]
    joined = empty(tuple(shape))
    spans = [(*[slice(None)] * (dim % len(shape)), slice(*span)) for span in pairwise([0, *ends])]
    for node, span in zip(tensors, spans, strict=True):
        if node.shape != (part := joined[span]).shape:
            raise ValueError(f"tensors of shapes {tensors[0].shape} and {node.shape} cannot be joined")
        copy(node.promised, part)
    return Node(joined, tuple(tensors), lambda g: [g[span] for span in spans], queues=True)


def stack(tensors: Sequence[Node], dim: int = 0) -> Node:
    return cat([unsqueeze(node, dim) for node in tensors], dim)


def pad(input: Node, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Node:
    if mode != "constant" or min(pad) < 0:
        raise NotPortable(f"pad with mode '{mode}'" if mode != "constant" else "pad by a negative amount")
    margins = [(0, 0)] * (len(input.shape) - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    interior = tuple(slice(before, before + n) for n, (before, _) in zip(input.shape, margins, strict=True))
    padded = empty(tuple(n + sum(margin) for n, margin in zip(input.shape, margins, strict=True)))
    copy(input.promised, copy(np.array(value or 0, np.float32), padded)[interior])
    return Node(padded, (input,), lambda g: (g[interior],), queues=True)

"""Interpolation, and 3d averages. Each is a matrix for each axis, and its gradient their transposes."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table

from mnistlab.numerics.general.arrays import layout_of
from mnistlab.numerics.general.primitives import (
    PRIMITIVES,
    aten,
    gradients_of,
    primitive,
)
from mnistlab.numerics.kernels import pooling

Matrices = list[np.ndarray]  # [outputs, inputs], for the last axes
Sizes = Sequence[int]


def _applied(x: Tensor, matrices: Matrices, like: Tensor | None = None) -> Tensor:
    y = x
    for axis, matrix in enumerate(matrices, -len(matrices)):
        rows = y.movedim(axis, -1)
        product = rows.reshape(-1, rows.shape[-1]).mm(torch.tensor(matrix, dtype=x.dtype).t())
        y = product.view(*rows.shape[:-1], -1).movedim(-1, axis)
    return y.clone(memory_format=layout_of(x if like is None else like))


def _reversed(g: Tensor, matrices: Matrices, like: Tensor | None = None) -> Tensor:
    return _applied(g, [matrix.T for matrix in matrices], like)


@lru_cache(maxsize=256)
def _averaging(size: int, axis: pooling.Axis, divisor: int | None = None) -> np.ndarray:
    matrix = np.zeros((len(axis), size))
    for row, (covered, share) in zip(matrix, axis, strict=True):
        row[covered] = 1 / (divisor or share)
    return matrix


def _pooling(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil: bool = False,
    count_pad: bool = True,
    divisor: int | None = None,
) -> Matrices:
    kernel, stride, padding = (list(each) * (3 // len(each)) for each in (kernel, stride or kernel, padding))
    divisors = [divisor, divisor and 1, divisor and 1]
    axes = zip(x.shape[-3:], kernel, stride, padding, divisors, strict=True)
    return [_averaging(n, pooling.sliding(n, k, s, p, 1, ceil, count_pad), d) for n, k, s, p, d in axes]


def _linear(distance: float) -> float:
    return max(0.0, 1 - abs(distance))


def _inner_cubic(d: Any, a: float = -0.75) -> Any:
    return ((a + 2) * d - (a + 3)) * d * d + 1


def _outer_cubic(d: Any, a: float = -0.75) -> Any:
    return (((d - 5) * d + 8) * d - 4) * a


def _cubic(distance: float, a: float = -0.75) -> float:
    """Keys's convolution kernel."""
    d = abs(distance)
    return _inner_cubic(d, a) if d < 1 else _outer_cubic(d, a) if d < 2 else 0.0


@lru_cache(maxsize=256)
def _interpolation(
    reach: int, antialias: bool, size: int, count: int, align_corners: bool, factor: float | None
) -> np.ndarray:
    """`reach` is 1 for linear interpolation, and 2 for cubic."""
    matrix = np.zeros((count, size))
    if align_corners:
        scale = (size - 1) / (count - 1) if count > 1 else 0.0
    else:
        scale = 1 / factor if factor else size / count
    for i, row in enumerate(matrix):
        if antialias:  # the kernel widens with the scale, and is cut off at the edges
            centre, width = scale * (i + 0.5), max(scale, 1)
            taps = range(
                max(int(centre - reach * width + 0.5), 0), min(int(centre + reach * width + 0.5), size)
            )
            weights = [
                _linear(d) if reach == 1 else _cubic(d, -0.5)
                for d in ((j + 0.5 - centre) / width for j in taps)
            ]
            row[taps] = np.array(weights) / (math.fsum(weights) or 1)
            continue
        source = scale * i if align_corners else scale * (i + 0.5) - 0.5
        if size == count and reach == 1:
            source = i
        for j in range(math.floor(source) + 1 - reach, math.floor(source) + 1 + reach):
            row[min(max(j, 0), size - 1)] += _linear(j - source) if reach == 1 else _cubic(j - source)
    return matrix


def _register_interpolation(name: str, reach: int) -> None:
    def matrices(before: Sizes, after: Sizes, align_corners: bool, factors: Sequence[Any]) -> Matrices:
        axes = zip(before[2:], after, [*factors, None, None, None], strict=False)
        return [
            _interpolation(reach, name.endswith("_aa"), n, count, align_corners, f) for n, count, f in axes
        ]

    PRIMITIVES[name] = lambda x, size, corners, *factors: _applied(
        x, matrices(x.shape, size, corners, factors)
    )
    PRIMITIVES[f"{name}_backward"] = lambda g, size, shape, corners, *factors: _reversed(
        g, matrices(shape, size, corners, factors)
    )


@lru_cache(maxsize=256)
def _overlaps(size: int, count: int, scale: float, shrinks: bool) -> np.ndarray:
    """OpenCV's INTER_AREA. Unless both axes shrink, it takes two pixels at most."""
    matrix = np.zeros((count, size))
    for i, row in enumerate(matrix):
        start, end, edges = i * scale, min((i + 1) * scale, size), np.arange(size)
        if shrinks:
            row[:] = (np.minimum(edges + 1, end) - np.maximum(edges, start)).clip(0) / (end - start)
        else:
            first = min(int(start), size - 1)
            row[first] = share = min(1, (first + 1) / scale - i)
            row[min(first + 1, size - 1)] += 1 - share
    return matrix


@primitive("_upsample_inter_area2d")
def by_area(x: Tensor, size: Sizes, *factors: float | None) -> Tensor:
    axes = zip(x.shape[2:], size, [*factors, None, None], strict=False)
    scaled = [(n, count, 1 / factor if factor else n / count) for n, count, factor in axes]
    return _applied(x, [_overlaps(*axis, all(scale >= 1 for *_, scale in scaled)) for axis in scaled])


def _adaptive(x: Tensor, size: Sizes) -> Matrices:
    return [
        _averaging(n, pooling.adaptive(n, count)) for n, count in zip(x.shape[-3:], size[-3:], strict=True)
    ]


PRIMITIVES |= {
    "avg_pool3d": lambda x, *options: _applied(x, _pooling(x, *options)),
    "avg_pool3d_backward": lambda g, x, *options: _reversed(g, _pooling(x, *options), x),
    "_adaptive_avg_pool3d": lambda x, size: _applied(x, _adaptive(x, size)),
    "_adaptive_avg_pool3d_backward": lambda g, x: _reversed(g, _adaptive(x, g.shape), x),
}
for name in ("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "_upsample_bilinear2d_aa"):
    _register_interpolation(name, reach=1)
for name in ("upsample_bicubic2d", "_upsample_bicubic2d_aa"):
    _register_interpolation(name, reach=2)


def _padded(position: Tensor, size: int, padding: int, low: float, span: int) -> Tensor:
    """From the grid's edge, to pixels. `padding` is 0 for zeros, 1 for the border and 2 for reflection."""
    if padding == 2 and span:
        position = span - (position.abs() % (2 * span) - span).abs()
    return (
        torch.nn.functional.hardtanh(position + low, 0, max(size - 1, 1e-30)) if padding else position + low
    )


def _taps(at: Tensor, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Tensor, Tensor]]:
    """Pixels and their shares, for places between -1 and 1. `mode` is 0 for linear, 1 nearest and 2 cubic."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    position = _padded((at + 1) / 2 * span, size, padding * (mode != 2), low, span)
    first = position.detach().round() if mode == 1 else position.detach().floor()
    if mode == 2:
        distances = [position - first + 1, position - first, first + 1 - position, first + 2 - position]
        shares = [(_outer_cubic if i in (0, 3) else _inner_cubic)(d) for i, d in enumerate(distances)]
        places = [_padded(first + i - low, size, padding, low, span).long() for i in range(-1, 3)]
    else:
        shares = [torch.ones_like(first)] if mode == 1 else [first + 1 - position, position - first]
        places = [first.long() + i for i in range(len(shares))]
    return [
        (place.clamp(0, size - 1), share * ((place >= 0) & (place < size)))
        for place, share in zip(places, shares, strict=True)
    ]


@primitive()
def grid_sampler_3d(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    taps = [_taps(grid[..., 2 - axis], size, *options) for axis, size in enumerate(x.shape[2:])]
    images = torch.arange(len(x)).view(-1, 1, 1, 1)
    corners = [
        x[images, :, z, y, w] * (a * b * c)[..., None] for (z, a), (y, b), (w, c) in itertools.product(*taps)
    ]
    return torch.stack(corners).sum(0).movedim(-1, 1).contiguous()


def _by_autograd(forward: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    return lambda g, x, grid, *options: gradients_of(
        lambda x, grid: forward(x, grid, *options[:3]), g, x, grid
    )


PRIMITIVES["grid_sampler_2d_backward"] = _by_autograd(decomposition_table[aten.grid_sampler_2d.default])
PRIMITIVES["grid_sampler_3d_backward"] = _by_autograd(grid_sampler_3d)

"""The dense gradients of a convolution."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from mnistlab.numerics.kernels.convolution.forward import Packing
from mnistlab.numerics.kernels.convolution.geometry import Geometry, alike
from mnistlab.numerics.kernels.matmul import panelled
from mnistlab.numerics.kernels.product import Product, panels, pieces
from mnistlab.numerics.kernels.reduction import CHUNK, column_sums
from mnistlab.numerics.kernels.strided import clear, copy
from mnistlab.numerics.runtime.buffers import Array, allocate
from mnistlab.numerics.runtime.lanes import LANES

BAND = 256  # positions that take all their taps before the next ones do
CACHE_WAY = 512  # floats; rows that lie a multiple of this apart compete for the same few cache lines
WORTH_PACKING = 1024  # positions
JOB_ROWS = 128
SMALL_MAP = 256  # places; on larger maps padding is too small a share to be worth leaving out
SEPARATE_SUMS = 1 << 22  # most floats spent on keeping the chunks' sums apart


class _Layout(NamedTuple):
    """Where an input's gradient finds the weights."""

    pack: Callable[[Array], Array]
    filter_stride: int
    tap_stride: int
    # Each panel's width, and its start in the gradient, the weights and the result.
    columns: list[tuple[int, int, int, int]]


def _as_stored(shape: Geometry) -> _Layout:
    columns = [
        (len(panel), filters.start, filters.start * shape.patch + panel.start, channel + panel.start)
        for channel, filters in shape.group_spans()
        for panel in panels(shape.depth)
    ]
    return _Layout(lambda weight: weight, shape.patch, shape.depth, columns)


def _by_lane(shape: Geometry) -> _Layout:
    pack = Packing(shape)
    columns = [(len(span), span.start, start, span.start) for start, _, span in pack.panels]
    return _Layout(pack, shape.patch, pack.width, columns)


def _by_panel(shape: Geometry) -> _Layout:
    """[tap, panel, filter, channel], for filters that would push each other out of the cache."""
    spans = panels(shape.depth)
    width = len(spans[0])

    def pack(weight: Array) -> Array:
        by_tap = weight.reshape(shape.filters, shape.taps, shape.depth).swapaxes(0, 1)
        return panelled(by_tap, width).ravel()

    columns = [(len(span), 0, span.start * shape.filters, span.start) for span in spans]
    return _Layout(pack, width, len(spans) * shape.filters * width, columns)


class _InputGradient:
    _product: Product

    def __init__(self, shape: Geometry) -> None:
        self._floats, positions = shape.images * shape.image_floats, shape.images * shape.area
        evicts = shape.groups == 1 and shape.patch % CACHE_WAY == 0 and positions >= WORTH_PACKING
        layout = _by_lane if shape.depthwise else _by_panel if evicts else _as_stored
        self._pack, filter_stride, self._tap_stride, self._columns = layout(shape)
        # The terms of one tap, in the gradient and in the weights.
        self._filters = np.arange(shape.filters // shape.groups)
        self._weights = self._filters * filter_stride

    def __call__(self, gradient: Array, weight: Array) -> Array:
        self._product(gradient, self._pack(weight), out := allocate(self._floats))
        return out


class ChainedInputGradient(_InputGradient):
    """One chain over (ky, kx, filter), of the taps that reach the input. Each result is written once."""

    def __init__(self, shape: Geometry) -> None:
        super().__init__(shape)
        plan, pixels = Product(shape.depthwise), shape.size[0] * shape.size[1]
        reaching = np.full((pixels, shape.taps), -1)  # the output that each tap takes to each input
        places, taps = np.nonzero(shape.inside())
        reaching[(shape.origins(places) + shape.tap_offsets()[taps]) // shape.channels, taps] = places
        kinds = []
        for places in alike(reaching >= 0):
            taps, origins = np.flatnonzero(reaching[places[0]] >= 0), reaching[places].max(axis=1)
            in_g = (reaching[places[0], taps] - origins[0])[:, None] * shape.filters + self._filters
            kinds.append(
                (places, origins, plan.terms(in_g, taps[:, None] * self._tap_stride + self._weights))
            )

        @cache
        def blocks(images: int) -> list[tuple[int, range, range]]:
            found, each = [], np.arange(images)[:, None]
            for places, origins, terms in kinds:
                targets = (each * pixels + places).ravel()
                rows = plan.rows(
                    (each * shape.area + origins).ravel() * shape.filters, targets * shape.channels
                )
                found += [
                    (targets[block.start - rows.start], block, terms) for block in pieces(rows, JOB_ROWS)
                ]
            return sorted(found, key=itemgetter(0))

        for band in pieces(range(shape.images), max(1, 16 * BAND // pixels)):
            in_g, in_x = band.start * shape.area * shape.filters, band.start * shape.image_floats
            for _, rows, terms in blocks(len(band)):
                for width, a, b, out in self._columns:
                    plan.job(rows, terms, width, a=in_g + a, b=b, out=in_x + out)
                plan.cut()
        self._product = plan.finish()


class InputGradient(_InputGradient):
    """Each tap gives a chain over the filters; an input adds those in raster order of the outputs."""

    def __init__(self, shape: Geometry) -> None:
        super().__init__(shape)
        plan = Product(shape.depthwise)
        terms, tap_stride = plan.terms(self._filters, self._weights), self._tap_stride
        overwrites = shape.taps == 1 and shape.stride == (1, 1)
        bands = pieces(range(shape.images), max(1, BAND // shape.area))
        lists = {count: self._rows(plan, shape, count) for count in {len(band) for band in bands}}
        for band in bands:
            pixels, by_tap = lists[len(band)]
            in_g, in_x = band.start * shape.area * shape.filters, band.start * shape.image_floats
            for width, a, b, out in self._columns:
                if not overwrites:
                    plan.job(pixels, range(0), width, out=in_x + out)
                for tap in reversed(range(shape.taps)):
                    starts = {"a": in_g + a, "b": b + tap * tap_stride, "out": in_x + out}
                    plan.job(by_tap[tap], terms, width, **starts, accumulate=not overwrites)
                plan.cut()
        self._product = plan.finish()

    @staticmethod
    def _rows(plan: Product, shape: Geometry, images: int) -> tuple[range, list[range]]:
        positions = np.arange(images * shape.area)
        origins, inside = shape.origins(positions), np.tile(shape.inside(), (images, 1))
        by_tap = [
            plan.rows(positions[valid] * shape.filters, origins[valid] + offset)
            for valid, offset in zip(inside.T, shape.tap_offsets(), strict=True)
        ]
        return plan.rows(0, np.arange(0, images * shape.image_floats, shape.channels)), by_tap


class WeightGradient:
    """A chain over each chunk of `Geometry.order`; the chunks' sums are added in order."""

    def __init__(self, shape: Geometry) -> None:
        thin = shape.depth < LANES
        self._pad = shape.pad if thin or shape.area > SMALL_MAP else None
        shape = shape.prepadded if self._pad else shape
        # Lanes run along the patch where it has long contiguous runs, and otherwise along the filters.
        whole_rows = shape.padding == (0, 0) and shape.dilation[1] == 1 and shape.groups == 1
        run = shape.kernel[1] if whole_rows else 1
        flipped = thin and run * shape.depth < 2 * LANES
        self._flipped, self._filters = flipped, shape.filters

        self._floats = shape.filters * shape.patch
        chunks = pieces(range(len(shape.order)), CHUNK)
        separate = len(chunks) * self._floats <= SEPARATE_SUMS
        self._sums = len(chunks) if separate else 1
        plan = Product(shape.depthwise)
        tiles = _filter_tiles(plan, shape) if flipped else _patch_tiles(plan, shape, run)
        used = shape.used_taps()
        self._has_idle_taps = len(used) < shape.taps  # on a 1x1 map, eight of nine
        tiles = [tile for tile in tiles if tile.tap in used]
        terms = _terms(plan, shape, chunks, flipped)
        # Separate sums let threads share the chunks. With one sum, each share reads them all.
        groups = [tiles] if separate else _shares(tiles, min(16, 2 * -(-len(tiles) // 16)))
        for group in groups:
            for c, by_tap in enumerate(terms):
                for tap, rows, width, a, b, out in group:
                    if c == 0 or separate or by_tap[tap]:
                        starts = {"a": a, "b": b, "out": out + c * self._floats * separate}
                        plan.job(rows, by_tap[tap], width, **starts, accumulate=c > 0 and not separate)
                    if separate:
                        plan.cut()
            plan.cut()
        self._product = plan.finish()

    def __call__(self, gradient: Array, x: Array, out: Array) -> None:
        x = self._pad(x) if self._pad else x
        total = allocate(self._floats) if self._flipped else out
        sums = allocate(self._sums * self._floats) if self._sums > 1 else total
        if self._has_idle_taps:
            clear(sums)
        if self._flipped:
            self._product(x, gradient, sums)
        else:
            self._product(gradient, x, sums)
        if self._sums > 1:
            column_sums(sums, total, chunk=self._sums)
        if self._flipped:
            copy(total.reshape(-1, self._filters).T, out.reshape(self._filters, -1))


class Tile(NamedTuple):
    """A part of the weights, as a job that lacks only its terms."""

    tap: int  # whose positions it takes
    rows: range
    columns: int
    a: int
    b: int
    out: int


def _shares(tiles: list[Tile], count: int) -> list[list[Tile]]:
    return [tiles[len(tiles) * i // count : len(tiles) * (i + 1) // count] for i in range(count)]


def _terms(plan: Product, shape: Geometry, chunks: list[range], flipped: bool) -> list[list[range]]:
    """[chunk][tap]: the positions at which the tap meets the image."""
    offsets = np.stack([shape.order * shape.filters, shape.origins(shape.order)])[:: -1 if flipped else 1]
    inside = shape.inside()
    edges = [chunk.start for chunk in chunks] + [chunks[-1].stop]
    by_tap = []
    for tap in range(1 if inside.all() else shape.taps):
        valid = np.flatnonzero(inside[shape.order % shape.area, tap])
        terms, bounds = plan.terms(*offsets[:, valid]), np.searchsorted(valid, edges).tolist()
        by_tap.append([terms[first:end] for first, end in pairwise(bounds)])
    return [[by_tap[tap % len(by_tap)][c] for tap in range(shape.taps)] for c in range(len(chunks))]


def _patch_tiles(plan: Product, shape: Geometry, run: int) -> list[Tile]:
    each, offsets = np.arange(shape.filters // shape.groups), shape.tap_offsets().tolist()
    blocks = pieces(plan.rows(each, each * shape.patch), JOB_ROWS)
    return [
        Tile(
            tap,
            rows,
            len(panel),
            a=filters.start,
            b=channel + offsets[tap] + panel.start,
            out=filters.start * shape.patch + tap * shape.depth + panel.start,
        )
        for channel, filters in shape.group_spans()
        for rows in blocks
        for tap in range(0, shape.taps, run)
        for panel in panels(run * shape.depth)
    ]


def _filter_tiles(plan: Product, shape: Geometry) -> list[Tile]:
    rows = plan.rows(shape.patch_offsets(np.arange(shape.taps)), np.arange(shape.patch) * shape.filters)
    return [
        Tile(0, rows, len(part), a=part.start if shape.depthwise else channel, b=part.start, out=part.start)
        for channel, filters in shape.group_spans()
        for part in (filters[panel.start : panel.stop] for panel in panels(len(filters)))
    ]

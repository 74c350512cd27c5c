"""out[position, filter] = chain over (ky, kx, channel), + bias. Taps that fall on padding are left out."""

from collections.abc import Iterator

import numpy as np

from mnistlab.numerics.kernels import formulas
from mnistlab.numerics.kernels.convolution.geometry import Geometry, alike
from mnistlab.numerics.kernels.product import Product, panels, pieces
from mnistlab.numerics.kernels.strided import ZERO, apply, in_rows
from mnistlab.numerics.kernels.transpose import Matrix, Transposition
from mnistlab.numerics.runtime.buffers import NOTHING, Array, allocate
from mnistlab.numerics.runtime.jit import Ints
from mnistlab.numerics.runtime.lanes import LANES, LINEAR

JOB_ROWS = 64
BAND = 4096  # positions whose borders are done together, while their input is in cache
CACHED_WEIGHTS = 160_000  # floats that can stay in the second-level cache while rows stream past


class Packing:
    """Weights as panels of [patch, filter], which a tile reads from front to back."""

    def __init__(self, shape: Geometry, every_tap: bool = False) -> None:
        spans = [
            (channel, filters[panel.start : panel.stop])
            for channel, filters in shape.group_spans()
            for panel in panels(len(filters))
        ]
        self.width = -(-len(spans[0][1]) // LANES) * LANES
        self.panels = [(i * shape.patch * self.width, *span) for i, span in enumerate(spans)]
        self._floats = len(spans) * shape.patch * self.width
        used = np.arange(shape.taps) if every_tap else shape.used_taps()
        runs = [run for run in np.split(used, np.flatnonzero(np.diff(used) > 1) + 1) if len(run)]
        parts = [
            part
            for run in runs
            for part in pieces(range(run[0] * shape.depth, (run[-1] + 1) * shape.depth), 512)
        ]
        self._transpose = Transposition(
            [
                Matrix(
                    start=filters.start * shape.patch + part.start,
                    stride=shape.patch,
                    target_start=start + part.start * self.width,
                    target_stride=self.width,
                    rows=len(filters),
                    columns=len(part),
                )
                for start, _, filters in self.panels
                for part in parts
            ]
        )

    def __call__(self, weight: Array) -> Array:
        self._transpose(weight, packed := allocate(self._floats))
        return packed


class Forward:
    def __init__(self, shape: Geometry, pooled: bool = False) -> None:
        self._pack, self._pooled = Packing(shape), pooled
        self._floats = (len(shape.windows()) if pooled else shape.images * shape.area) * shape.filters
        plan, blocks = Product(shape.depthwise), []
        for taps, bands in _pooled_regions(shape) if pooled else _regions(shape):
            in_patch = (taps[:, None] * shape.depth + np.arange(shape.depth)).ravel()
            terms = plan.terms(shape.patch_offsets(taps), in_patch * self._pack.width)
            for band, (positions, targets) in enumerate(bands):
                rows = plan.rows(shape.origins(positions), targets * shape.filters)
                places = positions[::JOB_ROWS].tolist()
                blocks += [
                    ((band, at), block, terms)
                    for at, block in zip(places, pieces(rows, JOB_ROWS), strict=True)
                ]
        blocks.sort(key=lambda block: block[0])
        jobs = [(block, panel) for block in blocks for panel in self._pack.panels]
        if shape.filters * shape.patch > CACHED_WEIGHTS:
            jobs.sort(key=lambda job: (job[0][0][0], job[1][0]))
        for (_, rows, terms), (start, channel, filters) in jobs:
            first, in_x = filters.start, filters.start if shape.depthwise else channel
            plan.job(rows, terms, len(filters), a=in_x, b=start, out=first, bias=first)
            plan.cut()
        self._product = plan.finish()

    def __call__(self, x: Array, weight: Array, bias: Array, ceiling: float) -> tuple[Array, Array]:
        out, winners = allocate(self._floats), allocate(self._floats) if self._pooled else NOTHING
        self._product(x, self._pack(weight), out, bias, winners, ceiling)
        return out, winners


class FewRows:
    """A linear layer whose weights dwarf its batch: the batch is packed in their place.

    Each chain has the same terms, with their factors swapped, and so the same bits.
    """

    def __init__(self, shape: Geometry) -> None:
        self._turned = Forward(Geometry(shape.filters, shape.channels, (1, 1), shape.images))
        self._filters = shape.filters

    @staticmethod
    def suits(shape: Geometry) -> bool:
        linear = shape == Geometry(shape.images, shape.channels, (1, 1), shape.filters)
        activations = shape.images * (shape.channels + shape.filters)
        return linear and shape.filters * shape.channels > max(CACHED_WEIGHTS, 3 * activations)

    def __call__(self, x: Array, weight: Array, bias: Array, ceiling: float) -> tuple[Array, Array]:
        turned, _ = self._turned(weight, x, NOTHING, LINEAR)
        out = in_rows(turned.reshape(self._filters, -1).T).reshape(-1, self._filters)
        return apply(formulas.add, out, bias if len(bias) else ZERO, out, ceiling).ravel(), NOTHING


Regions = Iterator[tuple[Ints, list[tuple[Ints, Ints]]]]


def _regions(shape: Geometry) -> Regions:
    """Positions grouped by the taps that they use, each with its row in the output."""
    inside = shape.inside()
    bands = pieces(range(shape.images), max(1, BAND // shape.area))
    for places in alike(inside):
        positions = [(np.array(band)[:, None] * shape.area + places).ravel() for band in bands]
        yield np.flatnonzero(inside[places[0]]), [(rows, rows) for rows in positions]


def _pooled_regions(shape: Geometry) -> Regions:
    positions = shape.windows().ravel()
    yield np.arange(shape.taps), [(positions, np.arange(len(positions)) // 4)]

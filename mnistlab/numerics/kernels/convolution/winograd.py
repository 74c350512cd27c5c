"""3x3 convolutions by Winograd's method: 36 products for a tile of 4x4 outputs, in place of 144.

Each of the 36 cells of a transformed tile is a plane, with a matrix product of its own.
"""

import numpy as np
from numba import types

from mnistlab.numerics.kernels.convolution import transforms
from mnistlab.numerics.kernels.convolution.forward import Packing
from mnistlab.numerics.kernels.convolution.geometry import Geometry
from mnistlab.numerics.kernels.convolution.transforms import ALL_CELLS
from mnistlab.numerics.kernels.product import PANEL, panels
from mnistlab.numerics.kernels.reduction import column_sums
from mnistlab.numerics.kernels.tile import HEIGHT, block_tile
from mnistlab.numerics.runtime.buffers import NOTHING, Array, allocate
from mnistlab.numerics.runtime.jit import Float, Floats, Table, TaskAndThread
from mnistlab.numerics.runtime.lanes import LANES, LINEAR, load, rectify, splat, stack_memory, store
from mnistlab.numerics.runtime.threads import Kernel, require, thread_count

PLANES = 36
SKEW = 16  # floats between planes, which keep them off each other's cache sets
TASK_TILES = 64
AT_ONCE = max(LANES, HEIGHT)  # filters whose gradients are transformed together: a vector, and a tile's rows
# These three decide the weight gradient's order.
CHAIN, MOST_SHARES, SHARED_FLOATS = 64, 16, 1 << 20

_tile = block_tile(lanewise=False)
_cells = stack_memory(types.float32, 16 * LANES)
_plane_sums = stack_memory(types.float32, PLANES * HEIGHT * PANEL)


def _whole_vectors(floats: int) -> int:
    return floats + -floats % LANES


def _tiles(images: int, size: tuple[int, int], out_size: tuple[int, int], padding: tuple[int, int]) -> Table:
    """For each: its first input pixel, a bit for each input that exists, and the same of its outputs."""
    ys, xs = (np.arange(0, n, 4) for n in out_size)
    fields = []
    for (height, width), (top, left), side in ((size, padding, 6), (out_size, (0, 0), 4)):
        down, across = ((ys - top)[:, None] + np.arange(side), (xs - left)[:, None] + np.arange(side))
        inside = ((down >= 0) & (down < height))[:, None, :, None] & ((across >= 0) & (across < width))[
            :, None
        ]
        bits = inside.reshape(len(ys), len(xs), -1) @ (1 << np.arange(side * side, dtype=np.int64))
        fields += [(np.arange(images)[:, None, None] * height + down[:, :1]) * width + across[:, 0], bits]
    return np.stack(np.broadcast_arrays(*fields), -1, dtype=np.int64).reshape(-1, 4)


def _steps(count: int, first: int, second: int = 0) -> Table:
    """Rows or terms for a tile, evenly spaced."""
    return np.arange(count, dtype=np.int64)[:, None] * np.array([first, second])


@Kernel
def _spread_weights(
    panel: int, spans: Table, depth: int, width: int, tap: int, term: int, w: Floats, out: Floats
) -> None:
    """Into [panel, plane, term, column]. A span is its first column, how many, and its start in w."""
    plane = depth * width + SKEW
    for k in range(depth):
        for c in range(0, spans[panel, 1], LANES):
            source, target = spans[panel, 2] + k * term + c, panel * PLANES * plane + k * width + c
            transforms.spread_weight(w, source, 3 * tap, tap, ALL_CELLS, out, target, plane)


@Kernel
def _convolve(
    who: TaskAndThread,
    tasks: Table,
    tiles: Table,
    spans: Table,
    rows: Table,
    terms: Table,
    line: int,
    out_line: int,
    filters: int,
    width: int,
    room: int,
    x: Floats,
    weights: Floats,
    bias: Floats,
    ceiling: Float,
    scratch: Floats,
    out: Floats,
) -> None:
    """A task is its first and end tile, and its first and end panel. `rows` has one for each of its tiles."""
    (task, thread), cells, depth, pitch = who, _cells(), len(terms), rows[1, 0]
    first, count = tasks[task, 0], tasks[task, 1] - tasks[task, 0]
    plane, sums_plane, weights_plane = (
        len(rows) * pitch + SKEW,
        len(rows) * PANEL + SKEW,
        depth * width + SKEW,
    )
    inputs, sums = thread * room, thread * room + PLANES * plane
    for t in range(count):
        start, present = tiles[first + t, 0] * depth, tiles[first + t, 1]
        for c in range(0, depth, LANES):
            transforms.spread_input(
                x, start + c, line * depth, depth, present, scratch, inputs + t * pitch + c, plane
            )
    for panel in range(tasks[task, 2], tasks[task, 3]):
        left, columns = spans[panel, 0], spans[panel, 1]
        for p in range(PLANES):
            in_a, in_b = inputs + p * plane, (panel * PLANES + p) * weights_plane
            for t in range(0, count, HEIGHT):
                target = sums + p * sums_plane + t * PANEL
                _tile(
                    scratch,
                    in_a,
                    weights,
                    in_b,
                    rows,
                    t,
                    terms,
                    0,
                    depth,
                    -(-columns // LANES),
                    scratch,
                    target,
                )
        for t in range(count):
            start, present = tiles[first + t, 2] * filters + left, tiles[first + t, 3]
            for c in range(0, columns, LANES):
                source = sums + t * PANEL + c
                transforms.gather_output(
                    scratch, source, 6 * sums_plane, sums_plane, ALL_CELLS, cells, 0, LANES
                )
                offset = load(bias, left + c) if len(bias) else splat(0)
                for cell in range(16):
                    if present >> cell & 1:
                        at = start + ((cell >> 2) * out_line + (cell & 3)) * filters + c
                        store(out, at, rectify(load(cells, cell * LANES) + offset, ceiling), columns - c)


class _Pass:
    """A chain over the channels for each plane of each output tile."""

    def __init__(self, shape: Geometry, starts: list[int], tap: int, term: int) -> None:
        """`starts` has each panel's first weight; `tap` and `term` are the steps from there."""
        self._shape, spans = shape, panels(shape.filters)
        self._tiles = _tiles(shape.images, shape.size, shape.out_size, shape.padding)
        self._spans = np.array([(span.start, len(span), at) for span, at in zip(spans, starts, strict=True)])
        self._width, pitch = _whole_vectors(len(spans[0])), _whole_vectors(shape.depth)
        self._weight_layout = (shape.depth, self._width, tap, term)
        self._each = min(TASK_TILES, len(self._tiles) + HEIGHT - 1) // HEIGHT * HEIGHT
        self._rows, self._terms = _steps(self._each, pitch), _steps(shape.depth, 1, self._width)
        self._room = PLANES * (self._each * (pitch + PANEL) + 2 * SKEW)
        self._tasks: dict[int, Table] = {}

    def _divided(self, threads: int) -> Table:
        """Where tiles are few, their panels are shared out too, at the cost of transforming them again."""
        count, each, spans = len(self._tiles), self._each, len(self._spans)
        parts = min(spans, -(-4 * threads // -(-count // each)))
        return np.array(
            [
                (first, min(first + each, count), spans * part // parts, spans * (part + 1) // parts)
                for part in range(parts)
                for first in range(0, count, each)
            ]
        )

    def __call__(self, x: Array, weight: Array, bias: Array, ceiling: float) -> Array:
        shape, threads, spans = self._shape, thread_count(), self._spans
        require(
            len(x) == shape.images * shape.image_floats and len(bias) in (0, shape.filters), "a convolution"
        )
        if threads not in self._tasks:
            self._tasks[threads] = self._divided(threads)
        weights = allocate(len(spans) * PLANES * (shape.depth * self._width + SKEW))
        _spread_weights(len(spans), spans, *self._weight_layout, weight, weights)
        tables = (tasks := self._tasks[threads], self._tiles, spans, self._rows, self._terms)
        sizes = (shape.size[1], shape.out_size[1], shape.filters, self._width, self._room)
        scratch, out = allocate(threads * self._room), allocate(shape.images * shape.area * shape.filters)
        _convolve(len(tasks), *tables, *sizes, x, weights, bias, ceiling, scratch, out)
        return out


class Forward:
    def __init__(self, shape: Geometry) -> None:
        self._pack = pack = Packing(shape, every_tap=True)
        self._pass = _Pass(shape, [start for start, *_ in pack.panels], shape.depth * pack.width, pack.width)

    def __call__(self, x: Array, weight: Array, bias: Array, ceiling: float) -> tuple[Array, Array]:
        return self._pass(x, self._pack(weight), bias, ceiling), NOTHING


class InputGradient:
    """The convolution of the output's gradient with the filters, turned by half a circle."""

    def __init__(self, shape: Geometry) -> None:
        padding = (2 - shape.padding[0], 2 - shape.padding[1])
        turned = Geometry(
            shape.images, shape.filters, shape.out_size, shape.channels, (3, 3), padding=padding
        )
        last_taps = [8 * shape.channels + panel.start for panel in panels(shape.channels)]
        self._pass, self._floats = (
            _Pass(turned, last_taps, -shape.channels, shape.patch),
            shape.filters * shape.patch,
        )

    def __call__(self, gradient: Array, weight: Array) -> Array:
        require(len(weight) == self._floats, "a convolution")
        return self._pass(gradient, weight, NOTHING, LINEAR)


@Kernel
def _weight_gradient(
    who: TaskAndThread,
    tasks: Table,
    tiles: Table,
    rows: Table,
    terms: Table,
    line: int,
    out_line: int,
    channels: int,
    filters: int,
    room: int,
    g: Floats,
    x: Floats,
    scratch: Floats,
    out: Floats,
) -> None:
    """A task is its first and end tile, its first and end channel, and where its share's sums start."""
    (task, thread), cells, sums, chain, pitch = who, _cells(), _plane_sums(), len(terms), terms[1, 1]
    left, right, block = tasks[task, 2], tasks[task, 3], HEIGHT * PANEL
    plane, slopes_plane = chain * pitch + SKEW, chain * AT_ONCE + SKEW
    inputs, slopes = thread * room, thread * room + PLANES * plane
    for first in range(tasks[task, 0], tasks[task, 1], chain):
        count = min(chain, tasks[task, 1] - first)
        for t in range(count):
            start, present = tiles[first + t, 0] * channels, tiles[first + t, 1]
            for c in range(left, right, LANES):
                target = inputs + t * pitch + c - left
                transforms.spread_input(
                    x, start + c, line * channels, channels, present, scratch, target, plane
                )
        for f in range(0, filters, HEIGHT):
            for t in range(0 if f % AT_ONCE else count):
                start, present = tiles[first + t, 2] * filters + f, tiles[first + t, 3]
                for c in range(0, min(AT_ONCE, filters - f), LANES):
                    target = slopes + t * AT_ONCE + c
                    transforms.spread_gradient(
                        g, start + c, out_line * filters, filters, present, scratch, target, slopes_plane
                    )
            for p in range(PLANES):
                in_a, in_b = slopes + p * slopes_plane + f % AT_ONCE, inputs + p * plane
                _tile(
                    scratch,
                    in_a,
                    scratch,
                    in_b,
                    rows,
                    0,
                    terms,
                    0,
                    count,
                    -((left - right) // LANES),
                    sums,
                    p * block,
                )
            for r in range(min(HEIGHT, filters - f)):
                for c in range(left, right, LANES):
                    source = r * PANEL + c - left
                    transforms.gather_weight_gradient(
                        sums, source, 6 * block, block, ALL_CELLS, cells, 0, LANES
                    )
                    for tap in range(9):
                        at = tasks[task, 4] + ((f + r) * 9 + tap) * channels + c
                        before = load(out, at) if first > tasks[task, 0] else splat(0)
                        store(out, at, before + load(cells, tap * LANES), right - c)


class WeightGradient:
    """Shares of the tiles are cut into chains. Those are transformed and added in order, then the shares."""

    def __init__(self, shape: Geometry) -> None:
        self._shape, self._floats = shape, shape.filters * shape.patch
        self._tiles = _tiles(shape.images, shape.size, shape.out_size, shape.padding)
        count, spans = len(self._tiles), panels(shape.channels)
        chains = -(-count // CHAIN)
        self._shares = shares = max(1, min(chains, MOST_SHARES, SHARED_FLOATS // self._floats))
        edges = [min(count, chains * share // shares * CHAIN) for share in range(shares + 1)]
        self._tasks = np.array(
            [
                (edges[share], edges[share + 1], span.start, span.stop, share * self._floats)
                for share in range(shares)
                for span in spans
            ]
        )
        pitch = _whole_vectors(len(spans[0]))
        self._rows, self._terms = _steps(HEIGHT, 1), _steps(CHAIN, AT_ONCE, pitch)
        self._room = PLANES * (CHAIN * (pitch + AT_ONCE) + 2 * SKEW)

    def __call__(self, gradient: Array, x: Array, out: Array) -> None:
        shape = self._shape
        sizes = (shape.images * shape.area * shape.filters, shape.images * shape.image_floats, self._floats)
        require((len(gradient), len(x), len(out)) == sizes, "a convolution")
        sums = allocate(self._shares * self._floats) if self._shares > 1 else out
        tables = (self._tasks, self._tiles, self._rows, self._terms)
        layout = (shape.size[1], shape.out_size[1], shape.channels, shape.filters, self._room)
        _weight_gradient(
            len(self._tasks), *tables, *layout, gradient, x, allocate(thread_count() * self._room), sums
        )
        if self._shares > 1:
            column_sums(sums, out, chunk=self._shares)

"""The gradients of a convolution, straight from the gradient of the 2x2 max-pool that follows it."""

import numpy as np

from mnistlab.numerics.kernels import sparse
from mnistlab.numerics.kernels.convolution.backward import SEPARATE_SUMS
from mnistlab.numerics.kernels.convolution.geometry import Geometry
from mnistlab.numerics.kernels.product import pieces
from mnistlab.numerics.kernels.reduction import column_sums
from mnistlab.numerics.kernels.tile import STRIP
from mnistlab.numerics.runtime.buffers import Array, allocate
from mnistlab.numerics.runtime.jit import Table
from mnistlab.numerics.runtime.lanes import LANES
from mnistlab.numerics.runtime.threads import require

Piece = tuple[int, int, int]


def applies(shape: Geometry) -> bool:
    across = shape.out_size[1] // 2
    fits = across <= sparse.BAND_WINDOWS and across * shape.filters <= sparse.BAND_TERMS
    return fits and shape.groups == 1 and shape.dilation == (1, 1)


def _row(run: int, in_b: int, in_out: int) -> list[Piece]:
    """One row of a filter, cut into vectors."""
    return [(in_b + piece.start, in_out + piece.start, len(piece)) for piece in pieces(range(run), LANES)]


def _strips(groups: list[list[Piece]]) -> tuple[Table, Table]:
    """All the pieces, and the fewest, most even strips that keep equally long groups apart."""
    each = len(groups[0])
    size = -(-each // -(-each // STRIP))
    spans = [strip for group in pieces(range(len(groups) * each), each) for strip in pieces(group, size)]
    return np.concatenate(groups), np.array([(strip.start, len(strip)) for strip in spans])


class PooledGradients:
    def __init__(self, unpadded: Geometry) -> None:
        self._unpadded, self._shape = unpadded, (shape := unpadded.prepadded)
        windows = shape.windows()
        self._origins, self._cells = shape.origins(windows[:, 0]), shape.origins(windows[0])
        run, line = shape.kernel[1] * shape.channels, shape.size[1] * shape.channels
        self._run, self._slab_run = run, run + -run % LANES  # so that no load straddles two cache lines
        slab, rows = shape.filters * self._slab_run, range(shape.kernel[0])
        self._weight_strips = _strips([[piece for ky in rows for piece in _row(run, ky * line, ky * run)]])
        self._input_strips = _strips([_row(run, ky * slab, ky * line) for ky in rows])

        chunks, self._floats = -(-len(windows) // sparse.WINDOWS), shape.filters * shape.patch
        self._sums = chunks if chunks * self._floats <= SEPARATE_SUMS else 1
        if self._sums > 1:
            spans = [(part, range(shape.filters)) for part in pieces(range(chunks), -(-chunks // 16))]
        else:
            spans = [(range(chunks), part) for part in pieces(range(shape.filters), -(-shape.filters // 8))]
        self._shares = np.array([(c.start, c.stop, f.start, f.stop) for c, f in spans])

    def _check(self, gradient: Array, winners: Array, weights: Array) -> None:
        outputs = len(self._origins) * self._shape.filters
        require(
            len(gradient) == len(winners) == outputs and len(weights) == self._floats, "a pooled gradient"
        )

    def weight(self, gradient: Array, winners: Array, x: Array, out: Array) -> None:
        shape, x = self._shape, self._unpadded.pad(x)
        self._check(gradient, winners, out)
        require(len(x) == shape.images * shape.image_floats, "a pooled gradient")
        sums = allocate(self._sums * self._floats) if self._sums > 1 else out
        layout = (self._shares, self._origins, self._cells, *self._weight_strips, shape.filters, shape.patch)
        stride = self._floats if self._sums > 1 else 0
        sparse.weight_gradient(len(self._shares), *layout, stride, gradient, winners, x, sums)
        if self._sums > 1:
            column_sums(sums, out, chunk=self._sums)

    def input(self, gradient: Array, winners: Array, weight: Array) -> Array:
        """In torch's order of axes, and not contiguous if there was padding."""
        shape = self._shape
        self._check(gradient, winners, weight)
        out = allocate(shape.images * shape.image_floats)
        run = self._slab_run
        slabs = allocate(shape.kernel[0] * shape.filters * run)
        sparse.slice_rows(shape.kernel[0], shape.filters, self._run, run, weight, slabs)
        layout = (self._origins[: len(self._origins) // shape.images], self._cells, *self._input_strips)
        sizes = (shape.filters, run, shape.out_size[1] // 2, shape.image_floats)
        sparse.input_gradient(shape.images, *layout, *sizes, gradient, winners, slabs, out)
        return self._unpadded.interior(out).transpose(0, 3, 1, 2)

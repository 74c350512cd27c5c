"""Gradients of a convolution whose output went through 2x2 max-pooling.

At most one cell in four has a gradient, and after a ReLU far fewer. These kernels list the terms that are not
zero and hand them to the same chain, in the same order, as the dense product: the bits are the same.

`pieces` cuts a filter into vectors, as `strip_tiles` takes them, and a record of `strips` is (first piece,
how many). `origins` and `cells` place each window, and its four cells, in the input.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros

from mnistlab.numerics.kernels.reduction import CHUNK
from mnistlab.numerics.kernels.tile import strip_tiles
from mnistlab.numerics.runtime.jit import Floats, Ints, Table
from mnistlab.numerics.runtime.lanes import (
    LANES,
    VECTOR,
    bits,
    instruction,
    load,
    splat,
    stack_memory,
    store,
    vector_at,
)
from mnistlab.numerics.runtime.threads import Kernel

WINDOWS = CHUNK // 4  # pooling windows in a chunk: one for each bit of a word
BAND_WINDOWS, BAND_TERMS = 256, 8192  # room for the lists of one band of windows

_words = stack_memory(types.int64, LANES)
_chunk_terms = stack_memory(types.int64, 2 * WINDOWS * LANES)
_chunk_rows = stack_memory(types.int64, 3 * LANES)
_band_terms = stack_memory(types.int64, 2 * BAND_TERMS)
_band_rows = stack_memory(types.int64, 3 * 4 * BAND_WINDOWS)
uint = types.uint64  # as an index, it spares Numba's test for a negative one


@instruction(types.void, types.Array, types.intp, types.intp, types.intp, types.Array)
def _mark(builder: Any, gradient: Any, start: Any, stride: Any, windows: Any, words: Any) -> None:
    """A word for each of LANES filters, with a bit set for each window in which its gradient is not zero."""
    wide = ir.VectorType(windows.type, LANES)
    marks = cgutils.alloca_once(builder, wide, zfill=True)
    with cgutils.for_range(builder, windows) as loop:
        window = builder.sub(windows, builder.add(loop.index, windows.type(1)))
        at = builder.add(start, builder.mul(window, stride))
        live = builder.fcmp_unordered(
            "!=", builder.load(vector_at(builder, gradient, at), align=4), VECTOR(None)
        )
        later = builder.load(marks)
        builder.store(builder.sub(builder.add(later, later), builder.sext(live, wide)), marks)
    builder.store(builder.load(marks), builder.bitcast(words, wide.as_pointer()), align=8)


@Kernel
def weight_gradient(
    task: int,
    shares: Table,
    origins: Ints,
    cells: Ints,
    pieces: Table,
    strips: Table,
    filters: int,
    patch: int,
    chunk_stride: int,
    gradient: Floats,
    winners: Floats,
    x: Floats,
    out: Floats,
) -> None:
    """Each chunk has its own place in `out`, or adds to the one place if `chunk_stride` is 0."""
    words, terms, rows = _words(), _chunk_terms(), _chunk_rows()
    for chunk in range(shares[task, 0], shares[task, 1]):
        first, accumulate = chunk * WINDOWS, chunk > 0 and chunk_stride == 0
        for left in range(shares[task, 2], shares[task, 3], LANES):
            _mark(gradient, first * filters + left, filters, min(WINDOWS, len(origins) - first), words)
            count, height = 0, min(LANES, shares[task, 3] - left)
            for r in range(height):
                rows[3 * r], live = count, words[r]
                while live:
                    window = first + trailing_zeros(live)
                    at = window * filters + left + r
                    cell = cells[uint(types.int64(winners[uint(at)]))]
                    terms[uint(2 * count)], terms[uint(2 * count + 1)] = at, origins[uint(window)] + cell
                    count, live = count + 1, live & (live - 1)
                rows[3 * r + 1], rows[3 * r + 2] = count, chunk * chunk_stride + (left + r) * patch
            for s in range(len(strips)):
                strip_tiles(
                    gradient, x, out, accumulate, pieces, strips[s, 0], strips[s, 1], terms, rows, height
                )


@Kernel
def slice_rows(row: int, filters: int, length: int, run: int, weight: Floats, slabs: Floats) -> None:
    """A slab holds one row of every filter. They are `length` floats long, and lie `run` apart."""
    for f in range(filters):
        for i in range(0, length, LANES):
            value = load(weight, f * (len(weight) // filters) + row * length + i)
            store(slabs, (row * filters + f) * run + i, value, LANES)


@Kernel
def input_gradient(
    image: int,
    origins: Ints,
    cells: Ints,
    pieces: Table,
    strips: Table,
    filters: int,
    run: int,
    across: int,
    size: int,
    gradient: Floats,
    winners: Floats,
    weight: Floats,
    out: Floats,
) -> None:
    """`origins` covers one image, `across` windows to a row. In `weight`, filters lie `run` floats apart.

    Taking the strips from the last, and the cells from the left, gives each element its terms in raster order
    of the outputs.
    """
    terms, rows = _band_terms(), _band_rows()
    for at in range(0, size, LANES):
        store(out, image * size + at, splat(0), size - at)
    band = min(BAND_WINDOWS, BAND_TERMS // filters) // across
    for top in range(0, len(origins) // across, band):
        count, height, bottom = 0, 0, min(top + band, len(origins) // across)
        # Down the columns: neighbours in a row overlap, and would wait for each other's stores.
        for x in range(2 * across):
            for y in range(2 * top, 2 * bottom):
                window, cell = (y >> 1) * across + (x >> 1), 2 * (y & 1) + (x & 1)
                start, first = (image * len(origins) + window) * filters, count
                for left in range(0, filters, 64):
                    live, width = 0, min(64, filters - left)
                    for f in range(0, width, LANES):
                        won = bits(load(winners, start + left + f) == splat(cell))
                        live |= (won & ~bits(load(gradient, start + left + f) == splat(0))) << f
                    live &= ~(-2 << (width - 1))
                    while live:
                        f = left + trailing_zeros(live)
                        terms[uint(2 * count)], terms[uint(2 * count + 1)] = start + f, f * run
                        count, live = count + 1, live & (live - 1)
                place = image * size + origins[uint(window)] + cells[uint(cell)]
                rows[uint(3 * height)], rows[uint(3 * height + 1)] = first, count
                rows[uint(3 * height + 2)] = place
                height += count > first
        for s in range(len(strips) - 1, -1, -1):
            strip_tiles(gradient, weight, out, True, pieces, strips[s, 0], strips[s, 1], terms, rows, height)

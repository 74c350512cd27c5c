"""The dense product: tiles driven by a table of jobs, which is worked out once for each shape."""

import numpy as np
from numpy.typing import ArrayLike

from mnistlab.numerics.kernels.tile import HEIGHT, VECTORS, block_tile, tile_memory
from mnistlab.numerics.runtime.blocks import CACHE_LINE
from mnistlab.numerics.runtime.buffers import NOTHING, Array
from mnistlab.numerics.runtime.jit import Float, Floats, Ints, Table, inlined, inner
from mnistlab.numerics.runtime.lanes import LANES, LINEAR, beats, load, prefetch, rectify, splat, store, where
from mnistlab.numerics.runtime.threads import Kernel, require

PANEL = VECTORS * LANES
LINE = CACHE_LINE // 4  # floats
CACHED = 1 << 20  # floats. A larger result is fetched while its sums are taken
TASK_SIZE = 25_000  # vector operations, some 4 microseconds


def _product_kernel(lanewise: bool) -> Kernel:
    tile = block_tile(lanewise)

    def product(
        task: int,
        tasks: Ints,
        jobs: Table,
        rows: Table,
        terms: Table,
        a: Floats,
        b: Floats,
        out: Floats,
        bias: Floats,
        winners: Floats,
        ceiling: Float,
    ) -> None:
        sums = tile_memory()
        for j in range(tasks[task], tasks[task + 1]):
            first_row, end_row, first_term, end_term = jobs[j, 0], jobs[j, 1], jobs[j, 2], jobs[j, 3]
            a_start, b_start, out_start, bias_start = jobs[j, 4], jobs[j, 5], jobs[j, 6], jobs[j, 7]
            columns, accumulate = jobs[j, 8], jobs[j, 9]
            vectors = (columns + LANES - 1) // LANES
            next_a, lines_a, next_b, lines_b = jobs[j, 10], jobs[j, 11], jobs[j, 12], jobs[j, 13]
            for m in range(first_row, end_row, HEIGHT):
                height = min(HEIGHT, end_row - m)
                next_a, next_b = _fetch(a, next_a, lines_a), _fetch(b, next_b, lines_b)
                for r in range(np.uint64(m), np.uint64(m + HEIGHT * (len(out) > CACHED))):
                    _fetch(out, out_start + rows[r, 1], -(-columns // LINE))
                tile(a, a_start, b, b_start, rows, m, terms, first_term, end_term, vectors, sums, 0)
                for c in range(0, columns, LANES):
                    offset = load(bias, bias_start + c) if len(bias) else splat(0)
                    if len(winners):
                        for r in range(0, height, 4):
                            at = out_start + rows[m + r, 1] + c
                            best, winner = _pool(sums, r * PANEL + c, offset)
                            store(out, at, rectify(best, ceiling), columns - c)
                            store(winners, at, winner, columns - c)
                    elif height == HEIGHT and columns - c >= LANES and ceiling == LINEAR:
                        for r in range(HEIGHT):  # the usual case, which unrolls
                            at = out_start + rows[np.uint64(m + r), 1] + c
                            value = load(sums, r * PANEL + c) + (load(out, at) if accumulate else offset)
                            store(out, at, value, LANES)
                    else:
                        for r in range(height):
                            at = out_start + rows[np.uint64(m + r), 1] + c
                            value = load(sums, r * PANEL + c) + (load(out, at) if accumulate else offset)
                            store(out, at, rectify(value, ceiling), columns - c)

    return Kernel(product, "lanewise_product" if lanewise else "product")


@inlined
def _fetch(memory: Floats, start: int, lines: int) -> int:
    for line in range(lines):
        prefetch(memory, start + line * LINE)
    return start + lines * LINE


@inner
def _pool(sums: Floats, at: int, bias: Floats) -> tuple[Floats, Floats]:
    """The largest of four rows of a tile, and which it was."""
    best, winner = load(sums, at) + bias, splat(0)
    for cell in range(1, 4):
        value = load(sums, at + cell * PANEL) + bias
        wins = beats(value, best)
        best, winner = where(wins, value, best), where(wins, splat(cell), winner)
    return best, winner


KERNELS = {lanewise: _product_kernel(lanewise) for lanewise in (False, True)}


def panels(columns: int) -> list[range]:
    """Cut columns into the fewest, and most even, pieces that fit a tile."""
    vectors = -(-columns // LANES)
    return pieces(range(columns), -(-vectors // -(-vectors // VECTORS)) * LANES)


def pieces[Whole: (range, list[range])](whole: Whole, size: int) -> list[Whole]:
    return [whole[i : i + size] for i in range(0, len(whole), size)]


class Product:
    """A plan: lists of rows and of terms, and jobs that each combine some of both with some columns."""

    def __init__(self, lanewise: bool = False) -> None:
        self._lanewise = lanewise
        self._rows = [np.empty((0, 2), np.int64)]
        self._terms = [np.empty((0, 2), np.int64)]
        self._row_count = self._term_count = self._work = 0
        self._jobs: list[tuple[int, ...]] = []
        self._tasks = [0]

    def rows(self, in_a: ArrayLike, in_out: ArrayLike) -> range:
        """Add rows, as offsets. A job may take any part of them that starts at a multiple of HEIGHT."""
        table = np.stack(np.broadcast_arrays(in_a, in_out), axis=-1).reshape(-1, 2)
        added = range(self._row_count, self._row_count + len(table))
        self._rows += [table, table[-1:].repeat(-len(table) % HEIGHT, axis=0)]  # tiles read whole blocks
        self._row_count += len(table) + len(self._rows[-1])
        return added

    def terms(self, in_a: ArrayLike, in_b: ArrayLike) -> range:
        self._terms.append(np.stack(np.broadcast_arrays(in_a, in_b), axis=-1).reshape(-1, 2))
        self._term_count += len(self._terms[-1])
        return range(self._term_count - len(self._terms[-1]), self._term_count)

    def job(
        self,
        rows: range,
        terms: range,
        columns: int,
        *,
        a: int = 0,
        b: int = 0,
        out: int = 0,
        bias: int = 0,
        accumulate: bool = False,
    ) -> None:
        """The keywords say where the job starts in each array."""
        if rows:
            spans = (rows.start, rows.stop, terms.start, terms.stop)
            self._jobs.append((*spans, a, b, out, bias, columns, accumulate))
            self._work += len(rows) * (len(terms) + 8) * -(-columns // LANES)

    def cut(self) -> None:
        """The jobs that follow write other memory than those so far, so another thread may take them."""
        if self._work >= TASK_SIZE:
            self._tasks.append(len(self._jobs))
            self._work = 0

    def finish(self) -> Product:
        tasks = np.unique([*self._tasks, len(self._jobs)])
        jobs = np.array(self._jobs, np.int64).reshape(-1, 10)
        rows, terms = np.concatenate(self._rows, dtype=np.int64), np.concatenate(self._terms, dtype=np.int64)
        ends = self._ends(jobs, rows, terms)
        self._needs = [int(end.max(initial=0)) for end in ends]
        jobs = np.column_stack([jobs, *_read_ahead(jobs, ends[0]), *_read_ahead(jobs, ends[1])])
        self._tables = (len(tasks) - 1, tasks, jobs, rows, terms)
        del self._rows, self._terms, self._jobs
        return self

    def _ends(self, jobs: Table, rows: Table, terms: Table) -> list[Ints]:
        """How far each job reaches into a, b, out and bias."""
        (row_a, row_out), (term_a, term_b) = _largest(rows, jobs[:, 0:2]), _largest(terms, jobs[:, 2:4])
        a, b, out, bias, columns = jobs[:, 4:9].T
        reads = jobs[:, 3] > jobs[:, 2]
        a_end = a + row_a + term_a + (columns if self._lanewise else 1)
        return [a_end * reads, (b + term_b + columns) * reads, out + row_out + columns, bias + columns]

    def __call__(
        self,
        a: Array,
        b: Array,
        out: Array,
        bias: Array = NOTHING,
        winners: Array = NOTHING,
        ceiling: float = LINEAR,
    ) -> None:
        """With `winners`, each four rows are one pooling window, and only its maximum is written."""
        in_a, in_b, in_out, in_bias = self._needs
        fits = len(a) >= in_a and len(b) >= in_b and len(out) >= in_out
        require(fits and not 0 < len(bias) < in_bias and not 0 < len(winners) < in_out, "a product")
        KERNELS[self._lanewise](*self._tables, a, b, out, bias, winners, ceiling)

    def unchecked(self, a: Array, b: Array, out: Array, bias: Array) -> None:
        KERNELS[self._lanewise](*self._tables, a, b, out, bias, NOTHING, LINEAR)


def _read_ahead(jobs: Table, ends: Ints) -> tuple[Ints, Ints]:
    """Where each job starts to fetch what later ones will read, and how many lines before each tile.

    A tile reads too many rows at once for the CPU to guess them, so memory is fetched from front to back.
    """
    reached = np.minimum.accumulate(np.where(ends, ends, ends.max(initial=0))[::-1])[::-1]
    leaps = np.flatnonzero(np.diff(reached, prepend=0) > 16 * LINE)
    if len(leaps) < 2:
        return 0 * ends, 0 * ends
    tiles, terms = -((jobs[:, 0] - jobs[:, 1]) // HEIGHT), jobs[:, 3] - jobs[:, 2]
    time = np.cumsum([0, *(tiles * (terms + 8))])
    due = np.interp(time, time[leaps], reached[leaps]).astype(np.int64)
    return due[:-1], np.minimum(-(-np.diff(due) // (tiles * LINE)), 4 * terms)


def _largest(table: Table, spans: Table) -> Table:
    """For each span of a table's records, the largest value of each field."""
    keys, inverse = np.unique(spans[:, 0] << 32 | spans[:, 1], return_inverse=True)
    bounds = np.stack([keys >> 32, keys & 0xFFFFFFFF], axis=1).ravel()
    return np.maximum.reduceat(np.vstack([table, [0, 0]]), bounds)[::2][inverse].T

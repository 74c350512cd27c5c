"""Products of matrices with any strides.

Chains of CHAIN terms are added in order within each share, and then the shares. A bias joins the first
chain if there is one share, and the total otherwise.
"""

from functools import lru_cache
from itertools import product

import numpy as np

from mnistlab.numerics.kernels import formulas
from mnistlab.numerics.kernels.product import Product, panels, pieces
from mnistlab.numerics.kernels.reduction import column_sums
from mnistlab.numerics.kernels.strided import Layout, apply, copy, empty_rows, start_of
from mnistlab.numerics.kernels.tile import HEIGHT
from mnistlab.numerics.runtime.blocks import in_block
from mnistlab.numerics.runtime.buffers import NOTHING, Array, allocate
from mnistlab.numerics.runtime.lanes import LANES

CHAIN, MOST_SHARES, SHARED_FLOATS = 256, 16, 1 << 19  # these decide the order
JOB_ROWS = 128
JOB_PANELS = 4  # whose sums stay in cache while the chains go by
NEAR = 256  # floats from one row to the next, up to which reading a few columns of each is fast


def panelled(matrices: Array, width: int) -> Array:
    """[matrix, panel, row, column], so that a tile reads from front to back."""
    count, rows, columns = matrices.shape
    whole, out = columns // width, empty_rows((count, -(-columns // width), rows, width))
    if whole:
        copy(matrices[..., : whole * width].reshape(count, rows, whole, width).swapaxes(1, 2), out[:, :whole])
    if columns % width:
        copy(matrices[..., whole * width :], out[:, whole, :, : columns % width])
    return out


def _shares(count: int, height: int, depth: int, columns: int) -> int:
    """A small result has too few parts for the threads, so its chains are shared out."""
    return max(1, min(MOST_SHARES, depth // (2 * CHAIN), SHARED_FLOATS // (count * height * columns)))


@lru_cache(maxsize=512)
def _plan(height: int, columns: int, a: Layout, b: Layout) -> Product:
    """Both are in panels: a's hold some rows for each term, and b's some columns."""
    (count, _, depth, tall), (a_matrix, a_panel, a_term, a_row) = a[0], (step // 4 for step in a[1])
    wide, (b_matrix, b_panel, b_term, _) = b[0][3], (step // 4 for step in b[1])
    plan, each, shares = Product(), np.arange(height), _shares(count, height, depth, columns)
    rows = plan.rows(each // tall * a_panel + each % tall * a_row, each * columns)
    blocks = pieces(rows, -(-height // (-(-height // JOB_ROWS) * HEIGHT)) * HEIGHT)
    chains = pieces(plan.terms(np.arange(depth) * a_term, np.arange(depth) * b_term), CHAIN)
    for share, i, group, block in product(
        range(shares), range(count), pieces(panels(columns), JOB_PANELS), blocks
    ):
        mine = chains[len(chains) * share // shares : len(chains) * (share + 1) // shares]
        for chain, panel in product(mine, group):
            first = panel.start
            starts = {"a": i * a_matrix, "b": i * b_matrix + first // wide * b_panel + first % wide}
            starts |= {"out": (share * count + i) * height * columns + first, "bias": first}
            plan.job(block, chain, len(panel), **starts, accumulate=chain is not mine[0])
        plan.cut()
    return plan.finish()


def matmul(a: Array, b: Array, bias: Array = NOTHING) -> Array:
    """Of two batches of matrices."""
    (count, height, depth), columns = a.shape, b.shape[2]
    if b.shape[:2] != (count, depth) or len(bias) not in (0, columns):
        raise ValueError(f"matrices of shapes {a.shape[1:]} and {b.shape[1:]} cannot be multiplied")
    left = a.swapaxes(1, 2)
    left = panelled(left, LANES) if left.strides[1] > 4 * NEAR and columns > NEAR else left[:, None]
    in_place = b.strides[2] == 4 and (b.strides[1] <= 4 * NEAR or height <= LANES) and in_block(b)
    right = b[:, None] if in_place else panelled(b, -(-len(panels(columns)[0]) // LANES) * LANES)
    out = empty_rows((count, height, columns))
    plan = _plan(height, columns, (left.shape, left.strides), (right.shape, right.strides))
    if (shares := _shares(count, height, depth, columns)) == 1:
        plan.unchecked(start_of(left), start_of(right), out.ravel(), bias)
        return out
    plan.unchecked(start_of(left), start_of(right), sums := allocate(shares * out.size), NOTHING)
    column_sums(sums, out.ravel())
    return apply(formulas.add, out, bias, out) if len(bias) else out

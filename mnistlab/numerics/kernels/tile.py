"""The one chain of multiply-adds behind every linear and convolution layer, forward and backward.

    sum[row, column] = fma over the terms, in order and from +0, of a[row + term.a] * b[column + term.b]

A tile keeps a block of such sums in registers. Its size decides speed and nothing else.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from mnistlab.numerics.runtime.lanes import (
    LANES,
    REGISTERS,
    VECTOR,
    broadcast,
    fused,
    instruction,
    stack_memory,
    store_first,
    vector_at,
)

HEIGHT = 8 if REGISTERS == 32 else 4  # rows of a block; a multiple of the 4 cells of a pooling window
VECTORS = 3  # most vectors in a row of a block
STRIP = 8  # most vectors in a tile of one row

tile_memory = stack_memory(types.float32, HEIGHT * VECTORS * LANES)
Address, Index = types.Array, types.intp


def _chain(
    builder: Any, rows: list[Any], columns: list[Any], terms: Any, span: Any, lanewise: bool
) -> list[list[Any]]:
    """The sums, by row. `rows` and `columns` are addresses in a and b; `terms` holds pairs of offsets."""
    index = span[0].type
    totals = [[cgutils.alloca_once(builder, VECTOR, zfill=True) for _ in columns] for _ in rows]
    with cgutils.for_range_slice(builder, *span, index(1)) as (k, _):
        term = builder.gep(terms, [builder.shl(k, index(1))])
        in_a, in_b = builder.load(term), builder.load(builder.gep(term, [index(1)]))
        right = [builder.load(vector_at(builder, column, in_b), align=4) for column in columns]
        for row, row_totals in zip(rows, totals, strict=True):
            source = builder.gep(row, [in_a])
            for v, total in enumerate(row_totals):
                if lanewise:
                    left = builder.load(vector_at(builder, source, index(v * LANES)), align=4)
                else:
                    left = broadcast(builder, builder.load(source))
                builder.store(fused(builder, left, right[v], builder.load(total)), total)
        body = builder.block
    _keep_rolled(body.terminator)
    # Adding +0 turns -0 into +0, so that leaving out terms that are zero cannot show.
    return [[builder.fadd(builder.load(total), VECTOR(None)) for total in row] for row in totals]


def _keep_rolled(back_edge: Any) -> None:
    """Unrolled, a short loop of varying length mispredicts twice: in its body and in its remainder."""
    module = back_edge.module
    rolled = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = module.add_metadata([f"loop {len(module.metadata)}"])
    loop.operands = (loop, rolled)  # LLVM wants a loop's node to start with itself
    back_edge.set_metadata("llvm.loop", loop)


def _cases(builder: Any, selector: Any, count: int) -> Any:
    """Yield 1 to `count`, each inside the branch that runs when `selector` has that value."""
    done = builder.append_basic_block()
    switch = builder.switch(selector, done)
    for value in range(1, count + 1):
        switch.add_case(selector.type(value), case := builder.append_basic_block())
        builder.position_at_end(case)
        yield value
        builder.branch(done)
    builder.position_at_end(done)


def _records(builder: Any, table: Any, first: Any, count: int, width: int) -> list[list[Any]]:
    """The fields of `count` consecutive records of a table."""
    start = builder.gep(table, [builder.mul(first, first.type(width))])
    fields = [builder.load(builder.gep(start, [first.type(i)])) for i in range(count * width)]
    return [fields[i : i + width] for i in range(0, len(fields), width)]


def block_tile(lanewise: bool) -> Any:
    """HEIGHT rows by up to VECTORS adjacent vectors. If `lanewise`, a moves with the column too."""

    @instruction(types.void, *(Address, Index) * 4, Index, Index, Address, Index)
    def block(builder: Any, *values: Any) -> None:
        a, a_start, b, b_start, rows, first_row, terms, *span, vectors, sums, sums_start = values
        a, b, sums = builder.gep(a, [a_start]), builder.gep(b, [b_start]), builder.gep(sums, [sums_start])
        index = vectors.type
        starts = [builder.gep(a, [in_a]) for in_a, _ in _records(builder, rows, first_row, HEIGHT, 2)]
        for count in _cases(builder, vectors, VECTORS):
            columns = [builder.gep(b, [index(v * LANES)]) for v in range(count)]
            for r, row in enumerate(_chain(builder, starts, columns, terms, span, lanewise)):
                for v, total in enumerate(row):
                    builder.store(total, vector_at(builder, sums, index((r * VECTORS + v) * LANES)), align=4)

    return block


@instruction(
    types.void, Address, Address, Address, types.boolean, Address, Index, Index, Address, Address, Index
)
def strip_tiles(builder: Any, *values: Any) -> None:
    """Tiles of one row by up to STRIP vectors, each written or added to `out` straight from the registers.

    A record of `pieces` places a vector: (in b, in out, lanes to write). One of `rows` is (first term, end
    term, in out).
    """
    a, b, out, accumulate, pieces, first_piece, vectors, terms, rows, row_count = values
    for count in _cases(builder, vectors, STRIP):
        in_b, in_out, widths = zip(*_records(builder, pieces, first_piece, count, 3), strict=True)
        columns = [builder.gep(b, [offset]) for offset in in_b]
        with cgutils.for_range(builder, row_count) as loop:
            ((*span, start),) = _records(builder, rows, loop.index, 1, 3)
            (sums,), target = _chain(builder, [a], columns, terms, span, False), builder.gep(out, [start])
            # All loads come first: one that overlaps a recent store in part has to wait for it.
            earlier = [builder.load(vector_at(builder, target, offset), align=4) for offset in in_out]
            for before, total, offset, width in zip(earlier, sums, in_out, widths, strict=True):
                value = builder.select(accumulate, builder.fadd(before, total), total)
                store_first(builder, target, offset, value, width)

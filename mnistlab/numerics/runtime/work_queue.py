"""The queue of launches that a pool's threads work through, in machine code.

Launches run one after another, and all threads share the tasks of the oldest. Nobody waits for a thread that
is absent: the others take over its share.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from mnistlab.numerics.runtime.jit import Ints, Table, inner, parameter_types
from mnistlab.numerics.runtime.lanes import instruction

DEPTH = 16  # most launches in the queue
PATIENCE = 20_000  # polls, a few milliseconds

# A queue has a row for each launch in it, and a last row for the pool.
# Fields that different threads write lie on different cache lines.
LINE = 16
THREADS, YIELD, DISMISSED, QUEUED, FINISHED = 0, 1, 2, LINE, 2 * LINE
FUNCTION, TASKS, ARGUMENTS, BUSY, DONE, CLAIMED = 0, 1, 2, 8 * LINE, 8 * LINE + 1, 9 * LINE

WORD = ir.IntType(64)
TASK = ir.FunctionType(ir.VoidType(), [WORD, WORD, WORD])


def new_queue(threads: int, yield_core: int) -> Table:
    """`yield_core` is the address of a C function that lets another thread run."""
    queue = np.zeros((DEPTH + 1, CLAIMED + threads * LINE), np.int64)
    queue[DEPTH, THREADS], queue[DEPTH, YIELD] = threads, yield_core
    return queue


@instruction(types.int64, types.Array, types.intp)
def _read(builder: Any, row: Any, field: Any) -> Any:
    return builder.load_atomic(builder.gep(row, [field]), "seq_cst", 8)


@instruction(types.int64, types.Array, types.intp, types.int64)
def _add(builder: Any, row: Any, field: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", builder.gep(row, [field]), amount, "seq_cst")


@instruction(types.void, types.int64, types.int64, types.int64, types.Array)
def _invoke(builder: Any, address: Any, task: Any, thread: Any, row: Any) -> None:
    builder.call(builder.inttoptr(address, TASK.as_pointer()), [task, thread, builder.ptrtoint(row, WORD)])


@intrinsic
def _post(typing: Any, row: Any, body: Any, arguments: Any) -> Any:
    """Copy the arguments into the row. Gives the address of a C function that runs one task on them."""
    first = parameter_types(body.dispatcher.py_func)[0]
    signature = body.get_call_type(typing, (first, *arguments), {})

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        kind = values[2].type
        assert context.get_abi_sizeof(kind) <= 8 * (BUSY - ARGUMENTS), "too many arguments"

        def place(builder: Any, start: Any) -> Any:
            return builder.bitcast(builder.gep(start, [WORD(ARGUMENTS)]), kind.as_pointer())

        builder.store(values[2], place(builder, context.make_array(row)(context, builder, values[0]).data))
        function = ir.Function(builder.module, TASK, builder.module.get_unique_name("task"))
        function.linkage = "internal"
        inside = ir.IRBuilder(function.append_basic_block())
        task, thread, address = function.args
        task = task if first == types.int64 else context.make_tuple(inside, first, [task, thread])
        packed = inside.load(place(inside, inside.inttoptr(address, WORD.as_pointer())))
        target = body.dispatcher.overloads[signature.args]
        context.add_linking_libs([target.library])
        unpacked = cgutils.unpack_tuple(inside, packed)
        context.call_internal_no_propagate(inside, target.fndesc, signature, [task, *unpacked])
        inside.ret_void()
        return builder.ptrtoint(function, WORD)

    return types.int64(row, body, arguments), generate


@inner
def _work(pool: Ints, row: Ints, launch: int, me: int) -> None:
    """Do my own share, whose data is likely in my cache, then what is left of the others'."""
    _add(row, BUSY, 1)
    if _read(pool, FINISHED) == launch:  # still the oldest, and its row is not reused while I am busy
        threads, tasks, done = pool[THREADS], row[TASKS], 0
        for turn in range(threads):
            owner = (me + turn) % threads
            first, end = tasks * owner // threads, tasks * (owner + 1) // threads
            while first < end:
                task = first + _add(row, CLAIMED + owner * LINE, 1)
                if task >= end:
                    break
                _invoke(row[FUNCTION], task, me, row)
                done += 1
        if done and _add(row, DONE, done) + done == tasks:
            _add(pool, FINISHED, 1)
    _add(row, BUSY, -1)


@inner
def _pause(pool: Ints, polls: int) -> int:
    if polls > PATIENCE:  # yielding at once would hand the core away for a whole time slice
        _invoke(pool[YIELD], 0, 0, pool)
    return polls + 1


@inner
def _drain(queue: Table, backlog: int) -> None:
    """Work along until at most `backlog` launches are left."""
    pool, served, polls = queue[DEPTH], -1, 0
    while True:
        launch = _read(pool, FINISHED)
        if pool[QUEUED] - launch <= backlog:
            return
        if launch == served:
            polls = _pause(pool, polls)
        else:
            _work(pool, queue[launch % DEPTH], launch, 0)
            served, polls = launch, 0


def drain(queue: Table) -> None:
    _drain(queue, 0)


def launch(queue: Table, tasks: int, wait: bool, arguments: tuple[Any, ...]) -> None:
    """Compiled once for each kernel, with that kernel as BODY."""
    row = queue[_free_row(queue)]
    _enqueue(queue, row, tasks, _post(row, BODY, arguments), wait)  # type: ignore[name-defined]  # noqa: F821


@inner
def _free_row(queue: Table) -> int:
    number, polls = queue[DEPTH, QUEUED] % DEPTH, 0
    while _read(queue[number], BUSY):
        polls = _pause(queue[DEPTH], polls)
    return number


@inner
def _enqueue(queue: Table, row: Ints, tasks: int, function: int, wait: bool) -> None:
    pool = queue[DEPTH]
    row[FUNCTION], row[TASKS], row[DONE] = function, tasks, 0
    for owner in range(pool[THREADS]):
        row[CLAIMED + owner * LINE] = 0
    _add(pool, QUEUED, 1)
    if wait or pool[QUEUED] - _read(pool, FINISHED) == DEPTH:
        # Not just one: Python runs faster in stretches, as kernels push it out of the caches.
        _drain(queue, 0 if wait else DEPTH // 2)


def serve(queue: Table, me: int) -> None:
    """Help with each launch. Returns when there has been none for a while."""
    pool, served, idle = queue[DEPTH], -1, 0
    while idle < PATIENCE and not _read(pool, DISMISSED):
        launch = _read(pool, FINISHED)
        if launch == served or launch == _read(pool, QUEUED):
            idle += 1
            _invoke(pool[YIELD], 0, 0, pool)
        else:
            _work(pool, queue[launch % DEPTH], launch, me)
            served, idle = launch, 0

"""Arrays for kernels: aligned, channels-last, and with room to read one vector past the end."""

import math
import threading
from collections import defaultdict
from sys import getrefcount
from typing import Any

import numpy as np

from mnistlab.numerics.runtime.blocks import HUGE_PAGE, Arena, Array, Block, room_for
from mnistlab.numerics.runtime.threads import settle

Shape = tuple[int, ...]

SHARED_BLOCK = 4 * HUGE_PAGE  # bytes; an array of more than half that gets a block of its own
# In floats:
LARGE = 1 << 19  # smaller arrays are kept by their size, which is quicker than an arena
WORTH_WAITING = 1 << 21  # for the queue to let go of its arrays
MOST_IDLE = 1 << 24  # kept for shapes that are no longer in use


def fresh(floats: int) -> Array:
    """Zeros, in memory that is not reused."""
    size, block = room_for(floats), _pool.block
    if 2 * size > SHARED_BLOCK:
        block = Block.of(size)
    elif block is None or block.used + size > len(block):
        block = _pool.block = Block.of(SHARED_BLOCK)
    block.used += size
    return np.ndarray(floats, np.float32, block, block.used - size)


def _holders(arrays: list[Any]) -> int:
    for array in arrays:
        return getrefcount(array)
    raise ValueError


# Every view holds its array, so an array with only this many references is free.
UNUSED = _holders([object()])


class _Pool(threading.local):
    arrays: defaultdict[int, list[Array]] | None = None
    arena: Arena | None = None
    block: Block | None = None


_pool = _Pool()
NOTHING = fresh(0)  # stands for an array that is absent


def reuse(enabled: bool) -> None:
    """Say whether to keep memory for reuse. Call it when shapes change."""
    kept = sum(floats * len(arrays) for floats, arrays in (_pool.arrays or {}).items())
    if not enabled or not 0 < kept < MOST_IDLE:
        _pool.arrays = defaultdict(list) if enabled else None
    _pool.arena = (_pool.arena or Arena()) if enabled else None


def allocate(floats: int) -> Array:
    """Flat memory with arbitrary content."""
    if floats >= LARGE and _pool.arena:
        if floats >= WORTH_WAITING:
            settle()
        return _pool.arena.take(floats)
    kept = [] if _pool.arrays is None else _pool.arrays[floats]
    for array in kept:
        if getrefcount(array) == UNUSED:
            return array
    kept.append(array := fresh(floats))
    return array


def zeros(floats: int) -> Array:
    memory = allocate(floats)
    memory.fill(0)
    return memory


def shaped(memory: Array, shape: Shape) -> Array:
    """See flat memory as `shape`. Four axes are indexed as torch does (NCHW) and stored as NHWC."""
    if len(shape) == 4:
        n, c, h, w = shape
        return memory.reshape(n, h, w, c).transpose(0, 3, 1, 2)
    return memory.reshape(shape)


def empty(shape: Shape) -> Array:
    return shaped(allocate(math.prod(shape)), shape)

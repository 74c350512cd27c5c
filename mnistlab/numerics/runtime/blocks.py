"""Memory from the system, and an arena that hands it out again. Fresh pages cost a fault each."""

import mmap
import weakref
from bisect import bisect
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

CACHE_LINE = 64
HUGE_PAGE = 2 << 20
MOST_SPARE = 1 << 30  # bytes that an arena reserves ahead. They take no memory until they are used


def room_for(floats: int) -> int:
    """Bytes: whole cache lines, and one more, as kernels read a vector past the end."""
    return 4 * floats + -4 * floats % CACHE_LINE + CACHE_LINE


class Block(mmap.mmap):
    """It is freed with the last array in it."""

    used = address = 0

    @classmethod
    def of(cls, size: int) -> Block:
        block = cls(-1, size + -size % HUGE_PAGE, access=mmap.ACCESS_COPY)
        with suppress(AttributeError, OSError):  # where there are huge pages, strided reads miss the TLB less
            block.madvise(mmap.MADV_HUGEPAGE)
        block.address = np.frombuffer(block, np.uint8, 1).ctypes.data
        _blocks[block.address] = block
        _addresses[:] = sorted(_blocks)
        return block


_blocks = weakref.WeakValueDictionary[int, Block]()
_addresses = [0]


def in_block(array: Array) -> bool:
    """Whether a kernel may read past its end."""
    owner: Any = array.base
    while type(owner) is np.ndarray:
        owner = owner.base
    if not hasattr(owner, "data_ptr"):
        return type(owner) is Block
    address = owner.data_ptr()  # it has been through torch
    block = _blocks.get(_addresses[bisect(_addresses, address) - 1])
    return block is not None and 0 <= address - block.address < len(block)


class Arena:
    """Gives out the first gap that fits, so what one layer frees serves layers of any other size."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._gaps: list[tuple[int, int, int]] = []  # block, start and end, in that order
        self._lent: dict[int, tuple[weakref.ref[Array], tuple[int, int, int]]] = {}
        self._returned = deque[weakref.ref[Array]]()  # any thread may let an array go, at any time

    def take(self, floats: int) -> Array:
        while self._returned:
            self._join(*self._lent.pop(id(self._returned.pop()))[1])
        size, gaps = room_for(floats), self._gaps
        at = next((i for i, (_, start, end) in enumerate(gaps) if end - start >= size), len(gaps))
        if at == len(gaps):
            self._blocks.append(Block.of(size + min(32 * size, MOST_SPARE)))
            gaps.append((len(self._blocks) - 1, 0, len(self._blocks[-1])))
        number, start, end = gaps[at]
        gaps[at : at + 1] = [(number, start + size, end)] if start + size < end else []
        array: Array = np.ndarray(floats, np.float32, self._blocks[number], start)
        loan = weakref.ref(array, self._returned.append)  # every view holds its array
        self._lent[id(loan)] = loan, (number, start, start + size)
        return array

    def _join(self, number: int, start: int, end: int) -> None:
        gaps = self._gaps
        at = bisect(gaps, (number, start, end))
        if at < len(gaps) and gaps[at][:2] == (number, end):
            end = gaps.pop(at)[2]
        if at and gaps[at - 1][::2] == (number, start):
            start = gaps.pop(at := at - 1)[1]
        gaps.insert(at, (number, start, end))

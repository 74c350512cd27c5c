"""Launching kernels on a pool of threads.

A step launches dozens of kernels of 10 to 500 microseconds. With Numba's `prange`, OpenMP threads either
sleep, which costs 50 microseconds a launch, or spin, which stalls at each barrier once another process wants
the cores. Here helpers poll and yield, and work through a queue while Python prepares the next launches.
"""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np
from numba import types

from mnistlab.numerics.runtime import work_queue
from mnistlab.numerics.runtime.jit import Table, compiled, inner, parameter_types, renamed

MOST_RECORDED = 1 << 26  # bytes in the arguments of the launches

if sys.platform == "win32":
    _yield_core = ctypes.windll.kernel32.SwitchToThread
else:
    _yield_core = ctypes.CDLL(None).sched_yield


def standard_rounding() -> bool:
    """Whether this thread keeps denormals and rounds to nearest. A library can change either."""
    tiny, ulp = sys.float_info.min, sys.float_info.epsilon
    return tiny / 2 * 2 == tiny and 1 + ulp / 4 == 1 and 1 + ulp * 0.75 > 1


@cache
def _machine_code(function: Callable[..., None]) -> Any:
    return compiled(function, function.__name__, parameter_types(function))


class ThreadPool:
    def __init__(self, threads: int) -> None:
        self.queue = work_queue.new_queue(threads, ctypes.cast(_yield_core, ctypes.c_void_p).value or 0)
        self.asleep: list[threading.Event] = []
        self.recording: Launches | None = None
        self.waits = True  # for each launch to end
        self.in_use = deque[Any](maxlen=work_queue.DEPTH)  # so that no queued launch's memory is reused

    def help(self, serve: Callable[[Table, int], None], me: int) -> None:
        alarm = threading.Event()
        while standard_rounding():
            serve(self.queue, me)
            alarm.clear()
            self.asleep.append(alarm)
            if self.queue[-1, work_queue.DISMISSED]:
                return
            alarm.wait()

    def wake(self) -> None:
        while self.asleep:
            self.asleep.pop().set()


class _Current(threading.local):
    def __init__(self) -> None:
        self.pool = ThreadPool(1)


_current = _Current()
if hasattr(os, "register_at_fork"):  # a child has no helpers, and would wait for one that was busy
    os.register_at_fork(after_in_child=lambda: setattr(_current, "pool", ThreadPool(1)))


@contextmanager
def thread_pool(threads: int) -> Iterator[None]:
    """Kernels launched by this thread inside the block run on `threads` threads."""
    outer, pool = _current.pool, ThreadPool(threads)
    helpers = [
        threading.Thread(target=pool.help, args=(_machine_code(work_queue.serve), me), daemon=True)
        for me in range(1, threads)
    ]
    for helper in helpers:
        helper.start()
    _current.pool = pool
    try:
        yield
    finally:
        settle()
        _current.pool = outer
        pool.queue[-1, work_queue.DISMISSED] = True
        pool.wake()
        for helper in helpers:
            helper.join()


@contextmanager
def queueing(enabled: bool = True, leave_running: bool = False) -> Iterator[None]:
    """Inside the block a launch only joins the queue, so NumPy must `settle` before it touches its memory.

    On one thread nothing runs until it has to. A missing `settle` then fails every time, not now and then.
    """
    pool = _current.pool
    pool.waits = not enabled
    try:
        yield
    finally:
        pool.waits = True
        if not leave_running:
            settle()


def thread_count() -> int:
    return int(_current.pool.queue[-1, work_queue.THREADS])


def settle() -> None:
    """Finish every launch in the queue."""
    pool = _current.pool
    if pool.recording is not None:
        pool.recording.is_whole = False
    if pool.in_use:
        _machine_code(work_queue.drain)(pool.queue)
        pool.in_use.clear()


class Kernel:
    """Decorates `body(task, *arguments)`. Calling `kernel(tasks, *arguments)` runs every task once.

    Tasks must write disjoint memory; then who runs them, and in which order, cannot matter.
    """

    def __init__(self, body: Callable[..., None], name: str = "") -> None:
        self.body, self.name = body, name or body.__name__

    @cached_property
    def launch(self) -> Any:
        _, *arguments = parameter_types(self.body)
        signature = (types.int64[:, ::1], types.int64, types.boolean, types.Tuple.from_types(arguments))
        return compiled(work_queue.launch, self.name, signature, BODY=inner(renamed(self.body, self.name)))

    def __call__(self, tasks: int, *arguments: Any) -> None:
        pool = _current.pool
        if pool.asleep:
            pool.wake()
        if not tasks:
            return
        if pool.recording is not None:
            pool.recording.add(self, tasks, arguments)
        if not pool.waits:
            pool.in_use.append(arguments)
        self.launch(pool.queue, tasks, pool.waits, arguments)


class Launches(list[tuple[Kernel, int, tuple[Any, ...]]]):
    def __init__(self) -> None:
        self.is_whole = True  # until something other than a kernel reads a result
        self._bytes = 0

    def add(self, kernel: Kernel, tasks: int, arguments: tuple[Any, ...]) -> None:
        """It holds on to every array, so it gives up on a large step."""
        self._bytes += sum(each.nbytes for each in arguments if isinstance(each, np.ndarray))
        self.is_whole &= self._bytes < MOST_RECORDED
        self.append((kernel, tasks, arguments)) if self.is_whole else self.clear()

    @contextmanager
    def recording(self) -> Iterator[None]:
        _current.pool.recording = self
        try:
            yield
        finally:
            _current.pool.recording = None

    def again(self) -> None:
        for kernel, tasks, arguments in self:
            kernel(tasks, *arguments)


def require(condition: bool, what: str) -> None:
    """Kernels index raw memory, so their callers check sizes first."""
    if not condition:
        raise ValueError(f"sizes do not fit in {what}")

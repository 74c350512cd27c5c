"""One model at a time in a process: the random generators, torch's threads and the import path are shared."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from mnistlab.errors import InputError, advice_on_memory
from mnistlab.training.events import Event, Observer

PATIENCE = 10  # seconds that a thread waits for one call of another's observer


@dataclass
class _Turn:
    lock: threading.RLock = field(default_factory=threading.RLock)  # an observer may call the API
    process: int | None = None  # in which it is taken
    observed_since: float | None = None


_turn = _Turn()


@contextmanager
def model_lock() -> Iterator[None]:
    """Wait until no other thread builds, trains or scores a model."""
    if _turn.process not in (None, os.getpid()):
        raise InputError(
            "this process was forked in the middle of a run, and shares its state\n"
            "Start it with multiprocessing.get_context('spawn')"
        )
    while not _turn.lock.acquire(timeout=0.5):
        if (since := _turn.observed_since) and time.monotonic() - since > PATIENCE:
            raise InputError(
                "runs in one process take turns, and another run's observer is not returning\n"
                "If it waits for this call, make the call in the observer itself, or in another process"
            )
    outer = _turn.process, _turn.observed_since
    _turn.process, _turn.observed_since = os.getpid(), None
    try:
        with advice_on_memory():
            yield
    finally:
        _turn.process, _turn.observed_since = outer
        _turn.lock.release()


def call_observer(observer: Observer, event: Event) -> None:
    """Timed, so that an observer which waits for another thread's turn is no deadlock."""
    _turn.observed_since = time.monotonic()
    try:
        observer(event)
    finally:
        _turn.observed_since = None

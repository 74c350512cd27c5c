"""What a replay of someone else's record may cost. docs/grading.md lists the limits."""

import logging
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count

import psutil

from mnistlab.errors import InputError
from mnistlab.processes import stop_family
from mnistlab.records.receipt import Record

log = logging.getLogger(__name__)

ADVICE = "Check a part with --steps N, or lift the limits with --no-limits"
TRIAL_SECONDS = 2  # of steps, from which the rest is estimated
LONG_SECONDS = 60
MARGIN = 2  # an estimate is rough, so it must be this far past the limit to end a replay


class Limits(Record):
    seconds: float = 3600
    gib: float = 8
    steps: int = 1_000_000
    parameters: int = 200_000_000


@contextmanager
def enforced(limits: Limits | None, worker: subprocess.Popen[bytes]) -> Iterator[None]:
    """Watch time and memory from outside the worker, which may be stuck in a kernel or a read."""
    if limits is None:
        yield
        return
    over = threading.Event()
    exceeded: list[str] = []

    def watch() -> None:
        deadline = time.monotonic() + limits.seconds
        with suppress(psutil.Error):
            process, looks = psutil.Process(worker.pid), count()
            while not (exceeded or over.wait(0.05)):
                if next(looks) % 5 == 0:  # in a venv on Windows, Python is the child of a launcher
                    family = [process, *process.children(recursive=True)]
                if time.monotonic() > deadline:
                    exceeded.append(f"{limits.seconds:g} s\nRaise it with --time-limit")
                elif _largest(family) > limits.gib * 2**30:
                    exceeded.append(f"{limits.gib:g} GiB of memory\nRaise it with --memory-limit")
        if exceeded:
            stop_family(worker, force=True)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        over.set()
        if exceeded:
            raise InputError(f"the replay was stopped at the limit of {exceeded[0]}")


def _largest(family: list[psutil.Process]) -> int:
    """Not their sum, as forked processes share most of their memory."""
    sizes = [0]
    for member in family:
        with suppress(psutil.NoSuchProcess):
            sizes.append(member.memory_info().rss)
    return max(sizes)


class Forecast:
    """Says early how long a long replay will take, and ends one that cannot finish within the limits."""

    def __init__(self, steps: int, limits: Limits | None) -> None:
        if limits and steps > limits.steps:
            raise InputError(
                f"the run asks for {steps:,} steps, past the limit of {limits.steps:,}\n{ADVICE}"
            )
        self._steps, self._limits = steps, limits
        self._first: tuple[int, float] | None = None  # the first step may compile kernels, so it is not timed
        self._told = False

    def after(self, step: int) -> None:
        self._first = self._first or (step, time.monotonic())
        taken, elapsed = step - self._first[0], time.monotonic() - self._first[1]
        if self._told or elapsed < TRIAL_SECONDS or taken < 10:
            return
        self._told, remaining = True, elapsed / taken * (self._steps - step)
        estimate = f"{self._steps:,} steps will take about {timedelta(seconds=round(remaining))} (h:mm:ss)"
        if self._limits and remaining > MARGIN * self._limits.seconds:
            raise InputError(
                f"{estimate}, past the limit of {self._limits.seconds:g} s\nRaise it with --time-limit"
            )
        if remaining > LONG_SECONDS:
            log.info("%s; --steps N checks a part", estimate)

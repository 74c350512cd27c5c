"""mnistlab's own processes: starting one, talking to it, its signals, and quick imports."""

import gc
import json
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, BinaryIO, Literal

from mnistlab.errors import InputError, MnistlabError, OutOfMemory

log = logging.getLogger(__name__)

# Options for a process that the terminal's Ctrl-C does not reach. Each system ignores the other's.
DETACHED: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}
finalizers_needed = threading.Event()  # once set, objects are finalized at exit, as under `python`


class WorkerEnded(MnistlabError):
    """Without an answer."""


class Worker:
    """A process that runs a module's `main`, which reads `requests()` and answers through a `Channel`.

    Requests are pickled. Answers are lines of JSON, as the process may run a stranger's code.
    """

    def __init__(self, module: str, **options: Any) -> None:
        # -P keeps the working folder, which may be a stranger's, off the import path.
        command = [sys.executable, "-P", "-c", f"from {__name__} import work; work()", module]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(command, **pipes | options)

    def send(self, request: object) -> None:
        assert self.process.stdin
        with suppress(OSError):  # it has ended, and its answer will say why
            self.process.stdin.write(pickle.dumps(request))
            self.process.stdin.flush()

    def answer(self, progress: Callable[..., None] | None = None, quiet: bool = False) -> Any:
        """To the request that was sent last."""
        return _answer_in(self.process.stdout or (), progress, quiet)

    def last_answer(self, timeout: float | None = None) -> Any:
        """No more requests will come."""
        try:
            lines = self.process.communicate(timeout=timeout)[0].splitlines(keepends=True)
        except subprocess.TimeoutExpired:
            self.process.terminate()
            lines = []
        return _answer_in(lines, None, quiet=False)

    def end_requests(self) -> None:
        assert self.process.stdin
        with suppress(OSError):
            self.process.stdin.close()

    def stop(self, force: bool = False) -> None:
        with suppress(OSError), self.process:
            self.process.kill() if force else self.process.terminate()


def _answer_in(lines: Iterable[bytes], progress: Callable[..., None] | None, quiet: bool) -> Any:
    for line in lines:
        match line.endswith(b"\n") and json.loads(line):  # or a kill has cut it short
            case ["progress", *report] if progress:
                progress(*report)
            case ["log", level, message] if not quiet:
                log.log(level, "%s", message)
            case ["error", message]:
                raise InputError(message)
            case ["memory", detail]:
                raise OutOfMemory(detail)
            case ["done", result]:
                return result
    raise WorkerEnded("its process gave no answer")


def requests() -> Iterator[Any]:
    """In a worker: what it is sent, until its parent closes the pipe or dies."""
    with suppress(EOFError, pickle.UnpicklingError):
        while True:
            yield pickle.load(_pipe())


@cache
def _pipe() -> BinaryIO:
    """It is taken off stdin. On Windows, whatever touches that hangs while a thread waits to read it."""
    pipe = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    return pipe


class Channel(logging.Handler):
    """A worker's way back to its parent."""

    def __init__(self) -> None:
        super().__init__()
        self._stream, self._reported = os.fdopen(os.dup(1), "w"), 0.0
        os.dup2(2, 1)  # a model or library that prints must not garble it

    def send(self, kind: Literal["progress", "log", "error", "memory", "done"], *values: Any) -> None:
        print(json.dumps([kind, *values]), file=self._stream, flush=True)

    def progress(self, what: str, done: int, total: int | None) -> None:
        if done == total or time.monotonic() - self._reported > 0.1:
            self._reported = time.monotonic()
            self.send("progress", what, done, total)

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", record.levelno, record.getMessage())


def environment_for_workers() -> dict[str, str]:
    """The user's own modules may be found through the path that the calling script has."""
    path = os.pathsep.join(entry for entry in sys.path if entry and Path(entry).absolute() != Path.cwd())
    return os.environ | {"PYTHONPATH": path}


def stop_family(process: subprocess.Popen[Any], force: bool = False) -> None:
    """End a process together with its descendants, and wait for them."""
    import psutil

    if process.poll() is None:  # so its id is still its own
        family = []
        with suppress(psutil.NoSuchProcess):
            family = [*(parent := psutil.Process(process.pid)).children(recursive=True), parent]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill() if force else member.terminate()
        psutil.wait_procs(family, timeout=10)


def end_openmp_threads() -> None:
    """Before a fork. The child would wait for ever for torch's threads, which it does not inherit."""
    if extension := sys.modules.get("torch._C"):
        import ctypes

        with suppress(AttributeError):  # a build without OpenMP
            ctypes.CDLL(extension.__file__).omp_pause_resource_all(1)  # they start again when needed


def hold_collection() -> None:
    """A third of importing torch or MLflow, and most of exiting, is spent looking for garbage in them."""
    gc.disable()


def release_collection() -> None:
    """What exists by now is never looked at again."""
    gc.freeze()
    gc.enable()


def prepare_to_exit() -> None:
    """Spare Python most of a second with torch's objects, unless something depends on their end."""
    gc.enable()
    # Triton complains of each of its objects that is left.
    gc.unfreeze() if finalizers_needed.is_set() or "triton" in sys.modules else gc.freeze()


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield the list of signals received. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, *hang_up()) if in_main_thread else ()
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def hang_up() -> list[int]:
    """SIGHUP, unless nohup has turned it off. Windows has none."""
    number = getattr(signal, "SIGHUP", None)
    return [number] if number and signal.getsignal(number) != signal.SIG_IGN else []


def work() -> None:
    """All that a `Worker`'s process does."""
    hold_collection()
    program = import_module(sys.argv[1])
    release_collection()
    program.main()
    prepare_to_exit()

"""The process in which MLflow is used, from both ends.

It is a process apart because MLflow is slow to load, is set up through the environment, and keeps a store
once it has opened it.
"""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

from mnistlab.errors import MnistlabError
from mnistlab.processes import DETACHED, Channel, Worker, hold_collection, release_collection, requests
from mnistlab.records.folder import RunFolder
from mnistlab.tracking.destination import announce

log = logging.getLogger(__name__)

LONGEST_WAIT = 300  # seconds, for uploads; a server that does not answer is given up on much sooner
# MLflow works without these, as mlflow-skinny does. Importing them would take a core from the first steps.
UNNEEDED = ("pandas", "scipy")
_shared: list[Tracker] = []  # for every thread
_tracked_elsewhere = ContextVar("tracked_elsewhere", default=False)


def _start_worker() -> Worker:
    """It outlives a Ctrl-C or a kill of its parent, so that it can record them."""
    return Worker(__name__, stderr=subprocess.DEVNULL, **DETACHED)


def _outcome(worker: Worker, timeout: float | None = None) -> Any:
    try:
        return worker.last_answer(timeout)
    except MnistlabError as error:
        raise MnistlabError(f"MLflow cannot be used: {error}") from None


def ask(job: str, *arguments: Any) -> Any:
    """Have one of `jobs.JOBS` done."""
    worker = _start_worker()
    try:
        worker.send([job, *arguments])
        return _outcome(worker)
    finally:
        worker.stop()


@contextmanager
def tracked_elsewhere() -> Iterator[None]:
    """Runs in this block start no tracker: a sweep has one for all of its trials."""
    token = _tracked_elsewhere.set(True)
    try:
        yield
    finally:
        _tracked_elsewhere.reset(token)


@contextmanager
def shared_tracker() -> Iterator[None]:
    """The runs in this block share one tracker, so each need not wait for MLflow to start or to finish.

    MLflow has them all once the block ends. Their results have no `mlflow_run_id`.
    """
    with Tracker().start() as tracker:
        _shared.append(tracker)
        try:
            yield
        finally:
            _shared.remove(tracker)


class Tracker:
    """Copies runs to MLflow as they go. Whatever happens there costs a warning, never the run."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._following = self._wanted = False
        self.mlflow_run_id: str | None = None

    def preload(self) -> None:
        """MLflow loads on another core, so that it is done before the steps want them all."""
        if not (self._worker or _shared or _tracked_elsewhere.get()):
            self._worker = _start_worker()

    def start(self, wanted: bool = True) -> Self:
        self._wanted = wanted
        if wanted:
            self.preload()
        if wanted and self._worker:
            announce()
            self._worker.send(["follow"])
        elif self._worker:
            self._worker.stop()
            self._worker = None
        return self

    def follow(self, folder: RunFolder) -> None:
        if self._worker:
            self._following = True
            self._worker.send(str(folder.path))
        elif self._wanted and _shared and not _tracked_elsewhere.get():
            _shared[0].follow(folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._worker and not self._following:
            self._worker.stop()
        elif self._worker:
            try:
                self.mlflow_run_id = _outcome(self._worker, LONGEST_WAIT)
            except MnistlabError as error:
                log.warning("%s\nThe run is safe. Copy it later with: mnistlab sync", error)


@contextmanager
def _hidden(*libraries: str) -> Iterator[None]:
    """Importing one fails meanwhile."""
    absent = dict.fromkeys(set(libraries) - sys.modules.keys())
    sys.modules.update(absent)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that a store half made is removed
    hold_collection()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or importing NumPy sets threads spinning
    channel = Channel()
    from mnistlab.tracking.store import cause, load_mlflow, open_store

    try:
        with _hidden(*UNNEEDED):
            load_mlflow()  # while the job may not be known yet
        job, *arguments = next(requests())
        client = open_store()
        from mnistlab.tracking.jobs import JOBS

        release_collection()
        channel.send("done", JOBS[job](client, *arguments))
    except Exception as error:
        channel.send("error", cause(error))
    finally:
        os._exit(0)  # someone is waiting, and tearing MLflow down takes a while

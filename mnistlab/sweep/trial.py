"""One trial, in whichever process the launcher gave it."""

import functools
import logging
import signal
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from filelock import FileLock

from mnistlab.api.resume import resume
from mnistlab.api.train import train
from mnistlab.errors import InputError, MnistlabError
from mnistlab.processes import hold_collection, release_collection
from mnistlab.records.stored_run import StoredRun
from mnistlab.sweep.plan import Planner, Trial, find_runs
from mnistlab.sweep.status import StatusFolder
from mnistlab.tracking.destination import LOCAL_URI, TRIAL_TAG, tracking_uri
from mnistlab.tracking.tracker import tracked_elsewhere
from mnistlab.training.events import Event, Observer, Started

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS = 0.25


@dataclass(frozen=True)
class Task:
    """All that a worker is sent."""

    trial: Trial
    tags: dict[str, str]
    home: Path
    status: StatusFolder
    preemptible: bool = False

    def __call__(self) -> None:
        if not self.status.in_reach:
            if tracking_uri() == LOCAL_URI:
                raise InputError(f"this worker does not see {self.home}\nSet MLFLOW_TRACKING_URI on its node")
            self._train([])
        elif not self.status.stopped:
            self.status.post(self.trial, run=None)
            # Sweeps that overlap take turns at a trial, and the second finds it done.
            lock = FileLock(self.status.path.parents[1] / f".{self.trial.id}.lock")
            with chdir(self.home), lock, tracked_elsewhere():
                error = self._attempt()
            self.status.post(self.trial, run=self.status.read(self.trial)["run"], error=error)

    def _attempt(self) -> str | None:
        try:
            with _requeue_deferred(self.preemptible) as preempted:
                self._train(preempted)
        except Exception as error:
            log.exception("%s stopped", self.trial.label)
            return str(error) if isinstance(error, MnistlabError) else f"{type(error).__name__}: {error}"
        return None

    def _train(self, preempted: list[int]) -> None:
        trial = self.trial
        folder = find_runs([trial]).get(trial.id)
        if folder and folder.summary().status == "finished":
            return
        if Planner().plan(trial.request, trial.values).setting != trial.setting:
            raise InputError("its config, data or source is not what the sweep started with")
        _import_torch()
        if folder:
            threads = StoredRun.open(folder.path, finished=False).native_threads or trial.threads
            resume(folder.path, *_on(threads), observer=self._observer(preempted))
        else:
            self._start(self._observer(preempted))

    def _start(self, observer: Observer) -> None:
        trial, request = self.trial, self.trial.request
        tags = {**(request.flags.get("tags") or {}), **self.tags, TRIAL_TAG: trial.id}
        flags = {**request.flags, "tags": tags, "config_dir": request.config_dir, "observer": observer}
        if not any(text.startswith("run.name=") for text in request.overrides):
            flags["name"] = trial.label[-250:]
        train(request.model, request.dataset, *request.overrides, *_on(trial.threads), **flags)

    def _observer(self, preempted: list[int]) -> Observer:
        """Tells the sweep which run this is, and stops the run when asked to."""
        looked_at = 0.0

        def observe(event: Event) -> None:
            nonlocal looked_at
            if isinstance(event, Started):
                self.status.post(self.trial, run=find_runs([self.trial])[self.trial.id].path.name)
            if time.monotonic() - looked_at > SECONDS_BETWEEN_LOOKS:
                looked_at = time.monotonic()
                if preempted or self.status.stopped:
                    signal.raise_signal(signal.SIGTERM)  # at which a run saves itself

        return observe


def _on(threads: int | None) -> list[str]:
    return [f"device.threads={threads}"] if threads else []


@functools.cache
def _import_torch() -> None:
    hold_collection()
    import_module("mnistlab.training.trainer")
    release_collection()


@contextmanager
def _requeue_deferred(preemptible: bool) -> Iterator[list[int]]:
    """At Slurm's warning submitit requeues the job and exits at once. The run is to be saved first."""
    received: list[int] = []
    if not preemptible:
        yield received
        return
    import submitit

    warning = signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"]  # SUBMITIT_PREEMPT_SIGNAL chooses it
    requeue = signal.signal(warning, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        signal.signal(warning, requeue)
        if received:
            signal.raise_signal(warning)

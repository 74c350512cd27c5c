"""One launch of a sweep's tasks: showing their progress, stopping them, and outliving a crash."""

import itertools
import logging
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import loky

from mnistlab.data.progress import Progress
from mnistlab.errors import Interrupted, MnistlabError
from mnistlab.processes import Worker, environment_for_workers, stop_family
from mnistlab.records.folder import ROOT, RunFolder
from mnistlab.sweep.launchers import Launcher
from mnistlab.sweep.plan import Trial
from mnistlab.sweep.trial import Task
from mnistlab.sweep.worker import Assignment
from mnistlab.tracking.tracker import Tracker

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LOOKS = 0.2
SECONDS_TO_SAVE = 60


@dataclass
class Launch:
    tasks: list[Task]
    launcher: Launcher
    settings: list[str]  # for a launcher of Hydra's
    tracker: Tracker
    progress: Progress
    ended: dict[str, str | None] = field(default_factory=dict)  # each trial's error
    followed: set[str] = field(default_factory=set)
    workers: dict[int, Worker] = field(default_factory=dict)  # by number, until their end has been seen
    numbers: Iterator[int] = field(default_factory=itertools.count)

    def __post_init__(self) -> None:
        self.status = self.tasks[0].status
        self.status.create()
        self.log_file = self.status.log_file.relative_to(self.tasks[0].home)

    def run(self, processes: int) -> dict[str, str | None]:
        """Return each trial's error, if it has one."""
        # Ray reports its use to its makers unless told not to.
        self.environment = {"RAY_USAGE_STATS_ENABLED": "0", **environment_for_workers()}
        if processes > 1:  # or the libraries of each would start a thread for every core
            self.environment.setdefault("OMP_NUM_THREADS", str(max(1, loky.cpu_count() // processes)))
        try:
            self._start(processes)
            while self.workers:
                with suppress(subprocess.TimeoutExpired):
                    next(iter(self.workers.values())).process.wait(SECONDS_BETWEEN_LOOKS)
                over = [
                    number for number, worker in self.workers.items() if worker.process.poll() is not None
                ]
                self._look()
                for number in over:
                    self._reap(number)
        except BaseException as error:
            self._stop()
            if isinstance(error, KeyboardInterrupt):
                message = "the sweep is saved\nContinue it with the same command"
                raise Interrupted(signal.SIGINT, message) from None
            raise
        return {task.trial.id: self.ended.get(task.trial.id) for task in self.tasks}

    def _start(self, count: int) -> None:
        folder = self.log_file.parent.as_posix()  # relative, so it holds nothing that Hydra would interpret
        overrides = [f"hydra.sweep.dir={folder}", "hydra.sweep.subdir=.", "hydra.output_subdir=null"]
        overrides += ["hydra.job.name=mnistlab", "hydra/job_logging=stdout", *self.settings]
        numbers = [next(self.numbers) for _ in range(count)]
        with self.log_file.open("ab") as output:
            for number in numbers:
                self.workers[number] = Worker(
                    "mnistlab.sweep.worker", env=self.environment, stdout=output, stderr=output
                )
        for number in numbers:  # only now, as sending waits for a worker's imports
            self.workers[number].send(Assignment(number, self.tasks, self.launcher, overrides))

    def _reap(self, number: int) -> None:
        """A local worker that has died takes only its trial with it, and another takes its place."""
        (worker := self.workers.pop(number)).stop()
        trials, name = [task.trial for task in self.tasks], self.launcher.name
        if self.launcher.is_local:
            taken = [trial for trial in trials if self.status.claimant(trial) == str(number)]
            stopped_early = any(self.status.claimant(trial) is None for trial in trials)
            for trial in taken:
                if trial.id not in self.ended and not self.status.stopped:
                    self._end(trial, f"its process died\nSee {self.log_file}")
        else:
            taken, stopped_early = list(filter(self.status.read, trials)), worker.process.returncode != 0
        if stopped_early and not taken:
            raise MnistlabError(f"the {name} launcher failed: {self._last_words()}")
        if stopped_early and self.launcher.is_local:
            self._start(1)
        elif stopped_early:
            log.warning("the %s launcher stopped early: %s", name, self._last_words())

    def _look(self) -> int:
        """Return how many trials are under way."""
        busy = 0
        for trial in (task.trial for task in self.tasks if task.trial.id not in self.ended):
            note = self.status.read(trial)
            if (run := note.get("run")) and trial.tracked and run not in self.followed:
                self.followed.add(run)
                self.tracker.follow(RunFolder(ROOT / run))
            if "error" in note:
                self._end(trial, note["error"])
            elif note:
                busy += 1
        self.progress("running the trials", len(self.ended), len(self.tasks))
        return busy

    def _end(self, trial: Trial, error: str | None) -> None:
        self.ended[trial.id] = error
        word = "finished" if not error else "stopped" if self.status.stopped else "failed"
        log.info("%d/%d %s: %s", len(self.ended), len(self.tasks), word, trial.label)

    def _stop(self) -> None:
        self.status.stop()
        processes = [worker.process for worker in self.workers.values()]
        try:
            for worker in self.workers.values():  # one may still be waiting for its tasks
                worker.end_requests()
            deadline = time.monotonic() + SECONDS_TO_SAVE
            # Jobs in Slurm's queue are not waited for: each ends as soon as it starts.
            while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
                if not self._look() and self.launcher.outlives_sweep:
                    break
                time.sleep(SECONDS_BETWEEN_LOOKS)
            self._look()
        finally:
            for worker in self.workers.values():
                stop_family(worker.process, force=True)
                worker.stop()

    def _last_words(self) -> str:
        lines = self.log_file.read_text("utf-8", "replace").splitlines()
        telling = [line for line in lines if line.strip() and "HYDRA_FULL_ERROR" not in line]
        return "\n".join([*telling[-3:], f"See {self.log_file}"])

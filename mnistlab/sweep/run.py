"""Running a sweep: what is left of it goes to a launcher, and is watched until it is over."""

import logging
import secrets
from collections.abc import Container
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from mnistlab.config.flags import Request
from mnistlab.data.progress import Progress, silent
from mnistlab.files import require_writable
from mnistlab.records.folder import root
from mnistlab.records.sweep_summary import SWEEPS, Sweep, compute_sweep_id, write_settings_csv
from mnistlab.sweep.launch import Launch
from mnistlab.sweep.launchers import Launcher, find_launcher, local_jobs
from mnistlab.sweep.plan import Trial, expand, find_finished
from mnistlab.sweep.probes import Prober, repeated_if_native
from mnistlab.sweep.status import StatusFolder
from mnistlab.sweep.summary import summarise
from mnistlab.sweep.trial import Task
from mnistlab.tracking.destination import LOCAL_URI, SWEEP_NAME_TAG, SWEEP_TAG, tracking_uri
from mnistlab.tracking.tracker import Tracker

log = logging.getLogger(__name__)


def run_sweep(
    model: str | None = None,
    dataset: str | PathLike[str] | None = None,
    *overrides: str,
    launcher: str = "local",
    jobs: int | None = None,
    csv: str | PathLike[str] | None = None,
    config_dir: str | PathLike[str] | None = None,
    progress: Progress | None = None,
    **flags: Any,
) -> Sweep:
    """Train each combination of the values in `overrides` that has not been trained yet, and sum them up.

    `flags` are those of `train`, but `name` names the sweep. A trial that fails is reported, not raised.
    """
    chosen = find_launcher(launcher, jobs)
    if csv:
        require_writable(Path(csv))
    for_launcher = [text for text in overrides if text.lstrip("+").startswith("hydra.launcher.")]
    if chosen.is_local:
        jobs = local_jobs(for_launcher, jobs)
    own, name = [text for text in overrides if text not in for_launcher], flags.pop("name", None)
    trials = expand(Request(model, dataset, own, flags, config_dir), progress)
    sweep_id = compute_sweep_id(trial.setting for trial in trials)
    (home := root().absolute() / SWEEPS.name / sweep_id).mkdir(parents=True, exist_ok=True)
    tags = {SWEEP_TAG: sweep_id, SWEEP_NAME_TAG: name or sweep_id}
    sweep = Scheduler(chosen, jobs, for_launcher, home, tags, Prober(progress or silent)).run(trials)
    sweep.write(home)
    if csv:
        write_settings_csv(sweep, Path(csv))
    return sweep


@dataclass(frozen=True)
class Scheduler:
    """Where and how the trials of one sweep are run."""

    launcher: Launcher
    jobs: int | None
    settings: list[str]  # the user's, for the launcher
    home: Path
    tags: dict[str, str]
    prober: Prober

    def run(self, trials: list[Trial]) -> Sweep:
        tried: dict[str, str | None] = {}  # with their errors
        trials, finished = self._survey(trials, tried)
        if anew := sum(bool(trial.outdated) and trial.id not in finished for trial in trials):
            log.info(
                "%s: %d of its trials have runs from other weights or from before 0.3", self.home.name, anew
            )
        while left := [trial for trial in trials if trial.id not in finished and trial.id not in tried]:
            why = " again, on train's threads, as they went native" if tried else ""
            log.info("%s: %d of %d trials to run%s", self.home.name, len(left), len(trials), why)
            tried |= self._launch(left)
            trials, finished = self._survey(trials, tried)
        if not tried:
            log.info("%s: every trial has finished already", self.home.name)
        return summarise(self.home.name, trials, finished, tried)

    def _survey(self, trials: list[Trial], tried: Container[str]) -> tuple[list[Trial], dict[str, Path]]:
        """The trials, without outdated runs and with repeats where one is needed, and the finished."""
        through_mlflow = self.launcher.name == "ray" and _tracked(trials) and tracking_uri() != LOCAL_URI
        finished = find_finished(trials, self.home, through_mlflow)
        outdated = self.prober.with_outdated_runs(
            [trial for trial in trials if trial.id not in tried], finished
        )
        checked = [outdated.get(t.id, t) if outdated else repeated_if_native(t, finished) for t in trials]
        return (trials, finished) if checked == trials else self._survey(checked, tried)

    def _launch(self, trials: list[Trial]) -> dict[str, str | None]:
        launcher = self.launcher
        with Tracker().start(_tracked(trials)) as tracker:
            trials, jobs = self.prober.with_threads(trials, launcher.is_local, self.jobs)
            status = StatusFolder(self.home / f"launch-{secrets.token_hex(3)}")
            tasks = [Task(trial, self.tags, Path.cwd(), status, launcher.requeues) for trial in trials]
            defaults = launcher.overrides(jobs, threads=max(trial.threads or 1 for trial in trials))
            launch = Launch(tasks, launcher, defaults + self.settings, tracker, self.prober.progress)
            return launch.run(processes=(jobs or 1) if launcher.is_local else 1)


def _tracked(trials: list[Trial]) -> bool:
    return any(trial.tracked for trial in trials)

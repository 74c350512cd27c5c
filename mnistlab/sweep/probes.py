"""What only running a user's model tells: which weights it starts from, and whether it is native.

A constructor may read weights from any file. A native trial gets `train`'s threads, on which its bits depend.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import loky

from mnistlab.data.progress import Progress
from mnistlab.errors import InputError, MnistlabError
from mnistlab.records.receipt import Receipt, Setup
from mnistlab.repro.replay import Job, fresh_process
from mnistlab.sweep.plan import Trial, find_runs

ON_THE_CPU = {"device.name": "cpu", "device.id": 0}  # a cluster's login node has no GPU


@dataclass
class Prober:
    progress: Progress
    starts: dict[str, str | None] = field(default_factory=dict)  # by trial; None if its model cannot be built

    def with_outdated_runs(self, trials: list[Trial], finished: dict[str, Path]) -> dict[str, Trial]:
        """The trials whose run started from other weights, or before 0.3, when some were trained wrongly."""
        if not (trials := [trial for trial in trials if trial.probe]):
            return {}
        runs = {id: Setup.read(folder / "setup.json") for id, folder in find_runs(trials).items()}
        runs |= {t.id: Receipt.read(finished[t.id] / "receipt.json") for t in trials if t.id in finished}
        jobs = {
            trial.id: replace(trial.probe, spec=trial.probe.spec.changed(ON_THE_CPU), steps=0)
            for trial in trials
            if trial.probe and trial.id in runs and trial.id not in self.starts
        }
        built = self._receipts("checking the initial weights", jobs, quiet=True)
        self.starts |= {id: receipt.start if receipt else None for id, receipt in built.items()}
        return {
            trial.id: replace(trial, outdated=trial.outdated | {str(run.run_id)})
            for trial in trials
            if (run := runs.get(trial.id)) and (run.start != self.starts[trial.id] or run.legacy)
        }

    def with_threads(
        self, trials: list[Trial], local: bool, jobs: int | None
    ) -> tuple[list[Trial], int | None]:
        """The trials with their threads, and how many run at once. On a cluster a portable one has one."""
        cores = loky.cpu_count()
        alone = local and min(len(trials), jobs or cores) == 1
        native = set() if alone else self._native_settings(trials)
        trials = [
            _on(trial, _train_threads()) if trial.native or trial.setting in native else trial
            for trial in trials
        ]
        if alone:
            return trials, 1
        if not local:
            return [_on(trial, 1) for trial in trials], jobs
        jobs = min(len(trials), jobs or max(1, cores // max(trial.threads or 1 for trial in trials)))
        share = min(cores // jobs, _train_threads()) if cores // jobs > 1 else 1
        return [_on(trial, share) for trial in trials], jobs

    def _native_settings(self, trials: list[Trial]) -> set[str]:
        jobs = {
            t.setting: replace(t.probe, steps=1) for t in trials if t.probe and not (t.threads or t.native)
        }
        stepped = self._receipts("trying the model", jobs)
        return {
            setting for setting, receipt in stepped.items() if receipt and receipt.guarantee != "portable"
        }

    def _receipts(self, what: str, jobs: dict[str, Job], quiet: bool = False) -> dict[str, Receipt | None]:
        """A model that fails here, or ends the process, does so again as a trial, which reports it."""
        receipts: dict[str, Receipt | None] = {}
        while left := [key for key in jobs if key not in receipts]:
            receipts[left[0]] = None
            with suppress(MnistlabError, OSError), fresh_process(quiet=quiet) as replay:
                for done, key in enumerate(left, len(jobs) - len(left)):
                    self.progress(what, done, len(jobs))
                    receipts[key] = None
                    with suppress(InputError):
                        receipts[key] = replay(jobs[key]).receipt
        if jobs:
            self.progress(what, len(jobs), len(jobs))
        return receipts


def repeated_if_native(trial: Trial, finished: dict[str, Path]) -> Trial:
    """A trial that went native only after its first step, on its share of the cores, is trained again."""
    if trial.id in finished and not (trial.native or trial.threads):
        receipt = Receipt.read(finished[trial.id] / "receipt.json")
        if receipt.guarantee != "portable" and receipt.environment.threads != _train_threads():
            return replace(trial, native=True, repeat=True)
    return trial


def _on(trial: Trial, threads: int) -> Trial:
    """Unless it has a thread count already."""
    return replace(trial, threads=trial.threads or threads)


def _train_threads() -> int:
    from mnistlab.training.threads import default_threads  # brings in torch

    return default_threads()

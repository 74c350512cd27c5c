"""The trials of a sweep, each with an identity by which its runs are found again."""

import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mnistlab import numerics
from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.config.schema import later_defaults
from mnistlab.config.tree import targets
from mnistlab.data.load import load_configured
from mnistlab.data.progress import Progress, silent
from mnistlab.data.reading import KEYS
from mnistlab.errors import InputError
from mnistlab.files import PACKAGE
from mnistlab.records.folder import RunFolder, all_runs, find_run
from mnistlab.records.receipt import Setup
from mnistlab.records.sources import checksum, find_sources
from mnistlab.records.sweep_summary import digest
from mnistlab.repro.replay import Job
from mnistlab.sweep.grid import combinations
from mnistlab.tracking.destination import TRIAL_TAG
from mnistlab.tracking.tracker import ask

# So that 0.2's trials keep their identity, a later model counts only for the trials that use it,
# and the numerics version only where it has changed the bits.
FIRST_MODELS = (
    "__init__",
    "alexnet",
    "cnn",
    "initialisers",
    "mlp",
    "resnet",
    "simpleconv3",
    "vgg",
    "xception",
)
AS_IN_VERSION_1 = ("mnistlab.models.cnn.CNN", "mnistlab.models.mlp.MLP")


@dataclass(frozen=True)
class Trial:
    request: Request
    values: dict[str, str]  # of the swept keys, the seed aside
    seed: int
    setting: str  # a digest of all that decides the result, the seed aside
    native: bool  # known to be, before any step
    threads: int | None
    tracked: bool
    # If it has code that is not mnistlab's, which may turn out to be native, or read weights from anywhere.
    probe: Job | None = None
    outdated: frozenset[str] = frozenset()  # its runs that started from other weights than it would now
    fold: int | None = None  # like the seed, it is no part of the setting
    repeat: bool = False  # of a run that turned out so on other threads than `train` has

    @property
    def id(self) -> str:
        fold = "" if self.fold is None else f"-fold{self.fold}"
        return f"{self.setting}-{self.seed}{fold}{'-again' * self.repeat}"

    @property
    def label(self) -> str:
        values = {**self.values, "seed": self.seed, "dataset.fold": self.fold}
        return " ".join(f"{key}={value}" for key, value in values.items() if value is not None)


def expand(request: Request, progress: Progress | None = None) -> list[Trial]:
    """Every config is composed here, so that a mistake in any of them stops the sweep before it starts."""
    planner, points, trials = Planner(progress), combinations(request), dict[str, Trial]()
    for point in points:
        trial = planner.plan(*point)
        if trials.setdefault(trial.id, trial) is not trial:
            raise InputError(
                f"two trials would be the same: {trial.label}\nGive each value and each key once"
            )
        (progress or silent)("planning", len(trials), len(points))
    return list(trials.values())


class Planner:
    """Makes trials of requests. Each dataset is opened once, however many of them share it."""

    def __init__(self, progress: Progress | None = None) -> None:
        # Not `load_data`, which wants the GPU that a cluster's login node lacks.
        self._load = functools.cache(functools.partial(load_configured, progress=progress))
        self._models = {
            file.stem: checksum(file.read_bytes()) for file in sorted(PACKAGE.glob("models/*.py"))
        }

    def plan(self, request: Request, values: dict[str, str]) -> Trial:
        config = (spec := compose(request)).config
        settings = config.model_dump(by_alias=True, exclude={"seed", "run"})
        data = self._load(config.dataset)
        # These act only through the data, and trials from before they existed keep their identity.
        for key in {*KEYS, "fold"} - {"size", "channels", "image_root"}:
            del settings["dataset"][key]
        _drop_later_defaults(settings)
        own = find_sources(settings, spec.roots).hashes
        source = find_run(config.run.init_from).finished() if config.run.init_from else None
        donor = source.summary() if source else None
        start = donor.fingerprint if donor else None
        native, target = (
            bool(config.native_because or (donor and donor.guarantee != "portable")),
            config.model.target,
        )
        built_in = [
            each for name, each in self._models.items() if name in FIRST_MODELS or f".{name}." in target
        ]
        version = 1 if target in AS_IN_VERSION_1 and not native else numerics.VERSION
        setting = digest([settings, data.digest, data.classes, built_in, own, start, version])
        trial = Trial(request, values, config.seed, setting, native, config.device.threads, config.run.track)
        trial = replace(trial, fold=config.dataset.fold if config.dataset.folds else None)
        if all(str(target).startswith(("mnistlab.models.", "torch.nn.")) for target in targets(settings)):
            return trial
        return replace(trial, probe=Job(spec, reread=False, donor=source.path if source else None))


def _drop_later_defaults(settings: dict[str, Any]) -> None:
    """So that trials from before those keys existed keep their identity."""
    for key, default in later_defaults().items():
        section, _, name = key.rpartition(".")
        values = settings[section] if section else settings
        if name in values and json.dumps(values[name]) == json.dumps(default):
            del values[name]
    if not settings["parameters"]:
        del settings["parameters"]


def find_runs(trials: Iterable[Trial]) -> dict[str, RunFolder]:
    """By trial. A run that continues a trial has its tags too, but is not that trial."""
    found, wanted = {}, {trial.id: trial.outdated for trial in trials}
    for folder, summary in all_runs():
        if (trial := summary.tags.get(TRIAL_TAG, "")) in wanted:
            setup = Setup.read(folder / "setup.json")
            continues = setup.parent and setup.parent.relation == "continued"
            if not (continues or setup.run_id in wanted[trial]):
                found[trial] = folder
    return found


def find_finished(trials: list[Trial], home: Path, through_mlflow: bool) -> dict[str, Path]:
    """Where each finished trial's receipt lies. That of a worker which shares no disk is fetched."""
    found = {id: run.path for id, run in find_runs(trials).items() if run.summary().status == "finished"}
    if through_mlflow and (absent := {t.id: list(t.outdated) for t in trials if t.id not in found}):
        found |= {id: Path(path) for id, path in ask("fetch_trials", absent, str(home)).items()}
    return found

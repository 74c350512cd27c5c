"""A sweep's summary: from the trials' receipts to figures over seeds and a ranking, stored and exported."""

import hashlib
import json
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from mnistlab.errors import InputError
from mnistlab.files import require_format, write_text
from mnistlab.records.folder import ROOT
from mnistlab.records.receipt import Receipt
from mnistlab.sheets import write_sheet

FORMAT = 1
SWEEPS = ROOT / "sweeps"
FIGURES = ("mean", "std", "low", "high")


@dataclass(frozen=True)
class Outcome:
    setting: int
    seed: int
    status: str  # finished, failed or unfinished
    reused: bool  # finished before this command
    error: str | None = None
    run_id: str | None = None
    fingerprint: str | None = None
    guarantee: str | None = None
    validation_accuracy: float | None = None
    test_accuracy: float | None = None
    fold: int | None = None

    @property
    def repetition(self) -> str:
        return f"seed {self.seed}" + f", fold {self.fold}" * (self.fold is not None)


@dataclass(frozen=True)
class Spread:
    """Over seeds. `low` to `high` is the 95 % interval of the mean; one seed gives none."""

    mean: float
    std: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Setting:
    number: int
    values: dict[str, str]
    seeds: list[int]
    missing_seeds: list[int]
    guarantees: list[str]
    validation_split: str | None  # equal for settings that were scored on the same images
    validation_accuracy: Spread | None
    test_accuracy: Spread | None
    rank: int | None = None


@dataclass(frozen=True)
class Sweep:
    sweep_id: str
    trials: list[Outcome]
    settings: list[Setting]
    notes: list[str]

    @property
    def complete(self) -> bool:
        return all(trial.status == "finished" for trial in self.trials)

    def write(self, folder: Path) -> None:
        write_text(folder / "summary.json", json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n")
        write_settings_csv(self, folder / "summary.csv")


def digest(parts: Iterable[object]) -> str:
    return hashlib.sha256(json.dumps(list(parts), sort_keys=True, default=str).encode()).hexdigest()[:16]


def compute_sweep_id(setting_digests: Iterable[str]) -> str:
    """The seeds are no part of the id, so that more of them make the same sweep larger."""
    return f"sweep-{digest(sorted(set(setting_digests)))[:8]}"


def read_sweep(name: str) -> Sweep:
    """By its id or its folder."""
    path = SWEEPS / (sweep_id := Path(name).name) / "summary.json"
    if not path.is_file():
        if path.parent.is_dir() and names_sweep(sweep_id):
            raise InputError(f"{sweep_id} has not finished\nRun its command again")
        known = ", ".join(sorted(file.parent.name for file in SWEEPS.glob("*/summary.json"))) or "none"
        raise InputError(f"there is no sweep '{sweep_id}' in {SWEEPS.absolute()}\nThose there: {known}")
    return read_summary(path)


def read_summary(path: Path) -> Sweep:
    try:
        require_format(stored := json.loads(path.read_bytes()), FORMAT, path)
        return TypeAdapter(Sweep).validate_python(stored)
    except ValueError:
        raise InputError(f"{path} is damaged\nRun the sweep's command again to write it anew") from None


def names_sweep(name: str) -> bool:
    """Whether it is a sweep's id or folder, or one of its settings as ID:NUMBER."""
    return bool(re.fullmatch(r"sweep-[0-9a-f]{8}(:.*)?", Path(name).name))


def write_settings_csv(sweep: Sweep, path: Path) -> None:
    """A row for each setting."""
    plain, splits = ("rank", "seeds", "missing_seeds", "guarantees"), ("validation", "test")
    figures = [(f"{split}_accuracy", name) for split in splits for name in FIGURES]
    rows: list[list[object]] = [["setting", *sweep.settings[0].values, *plain, *map("_".join, figures)]]
    for each in sweep.settings:
        numbers = [getattr(getattr(each, metric), name, None) for metric, name in figures]
        rows.append([each.number, *each.values.values(), *(getattr(each, name) for name in plain), *numbers])
    write_sheet(path, rows)


def margin(standard_error: float, freedom: float) -> float:
    """Half of Student's 95 % interval."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975)) * standard_error


def spread(values: Sequence[float | None]) -> Spread | None:
    if not (known := [value for value in values if value is not None]):
        return None
    mean = statistics.fmean(known)
    if len(known) == 1:
        return Spread(mean)
    std = statistics.stdev(known)
    half = margin(std / math.sqrt(len(known)), len(known) - 1)
    return Spread(mean, std, mean - half, mean + half)


def tabulate_outcomes(
    sweep_id: str, outcomes: list[Outcome], values: dict[int, dict[str, str]], receipts: dict[int, Receipt]
) -> Sweep:
    """By the number of each setting, `values` has its swept values, and `receipts` one finished trial."""
    splits = {number: _validation_split(receipt) for number, receipt in receipts.items()}
    settings = [_setting(number, swept, outcomes, splits.get(number)) for number, swept in values.items()]
    notes = _notes(settings)
    if len(settings) > 1 and None in splits.values():
        notes.append("not ranked, as the test split never selects: add dataset.validation=0.1")
    elif len(set(splits.values())) > 1:
        notes.append("not ranked, as the settings have different validation splits")
    else:
        settings = _ranked(settings)
    return Sweep(sweep_id, outcomes, settings, notes)


def _notes(settings: list[Setting]) -> list[str]:
    notes = [
        f"setting {each.number} lacks seeds {', '.join(map(str, each.missing_seeds))}"
        for each in settings
        if each.missing_seeds
    ]
    if len({guarantee for each in settings for guarantee in each.guarantees}) > 1:
        native = ", ".join(str(each.number) for each in settings if {*each.guarantees} - {"portable"})
        notes.append(f"guarantees are mixed: native trials are in settings {native}; the rest are portable")
    return notes


def _ranked(settings: list[Setting]) -> list[Setting]:
    means = {each.number: each.validation_accuracy.mean for each in settings if each.validation_accuracy}
    ranks = {number: 1 + sum(other > mean for other in means.values()) for number, mean in means.items()}
    return [replace(each, rank=ranks.get(each.number)) for each in settings]


def create_outcome(setting: int, seed: int, reused: bool, receipt: Receipt) -> Outcome:
    epoch = receipt.epochs[-1]
    if receipt.config["trainer"]["patience"]:  # early stopping ends some epochs after the one it is for
        epoch = receipt.best_epoch or epoch
    facts = (receipt.run_id, receipt.fingerprint, receipt.guarantee)
    scores = (epoch.get("validation_accuracy"), epoch.get("test_accuracy"))
    return Outcome(setting, seed, "finished", reused, None, *facts, *scores)


def _validation_split(receipt: Receipt) -> str | None:
    data, size = receipt.config["dataset"], receipt.dataset.sizes.get("validation")
    if data.get("folds"):  # which differ in size
        return digest([data["source"], data["split_seed"], "folds", data["folds"]])
    return digest([data["source"], data["split_seed"], size]) if size else None


def _setting(number: int, values: dict[str, str], outcomes: list[Outcome], split: str | None) -> Setting:
    own = [outcome for outcome in outcomes if outcome.setting == number]
    return Setting(
        number,
        values,
        seeds=[each.seed for each in own if each.status == "finished"],
        missing_seeds=[each.seed for each in own if each.status != "finished"],
        guarantees=sorted({each.guarantee for each in own if each.guarantee}),
        validation_split=split,
        validation_accuracy=spread([each.validation_accuracy for each in own]),
        test_accuracy=spread([each.test_accuracy for each in own]),
    )

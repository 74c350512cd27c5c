"""Recomputing a bundled sweep's table from its trials' receipts, and comparing it with the summary."""

import csv
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml
from omegaconf import OmegaConf

from mnistlab.config.groups import option_files
from mnistlab.config.tree import flatten
from mnistlab.errors import InputError
from mnistlab.records.folder import RunName
from mnistlab.records.receipt import Receipt
from mnistlab.records.sweep_summary import (
    Outcome,
    Sweep,
    compute_sweep_id,
    create_outcome,
    read_summary,
    tabulate_outcomes,
    write_settings_csv,
)
from mnistlab.repro.causes import settings
from mnistlab.repro.divergence import Divergence
from mnistlab.repro.judge import Verification
from mnistlab.repro.locate import locate
from mnistlab.tracking.destination import TRIAL_TAG


def check_summary(result: Verification, directory: Path, trials: Sequence[RunName]) -> Verification:
    """Extend `result`, the check of `trials`, to the summary of the unpacked sweep in `directory`."""
    receipts = {}
    for trial in trials:
        with suppress(InputError), locate(trial) as run:  # an unreadable trial has its verdict already
            receipts[run.receipt.run_id] = run.receipt
    try:
        stored = read_summary(directory / "summary.json")
        recomputed, problems = _recompute_table(stored, receipts)
        problems += _compare_tables(stored, recomputed, directory / "summary.csv")
    except (InputError, OSError, LookupError, TypeError) as error:
        recomputed, problems = None, [f"summary.json does not describe a sweep: {error}".partition("\n")[0]]
    if not problems or len(receipts) < len(trials):
        compared = ["each trial", "the summary, with the table from their receipts"] * (not problems)
        return replace(result, sweep=recomputed, compared=compared)
    divergence = Divergence(None, "summary", problems[0])
    message = f"{result.message}, but the sweep differs {divergence}"
    return replace(
        result,
        verdict="diverged",
        message=message,
        first_divergence=divergence,
        causes=problems,
        sweep=recomputed,
    )


def _recompute_table(stored: Sweep, receipts: dict[str | None, Receipt]) -> tuple[Sweep, list[str]]:
    """Return the table that `receipts` give, and where the list of trials in `stored` contradicts them."""
    values = {setting.number: setting.values for setting in stored.settings}
    outcomes, examples, problems = list[Outcome](), dict[int, Receipt](), list[str]()
    unlisted = dict(receipts)
    for claimed in stored.trials:
        label = f"setting {claimed.setting}, {claimed.repetition}"
        if not (receipt := unlisted.pop(claimed.run_id, None)):
            problems += [f"the trial of {label} is missing"] * (claimed.status == "finished")
            outcomes.append(Outcome(claimed.setting, claimed.seed, "unfinished", False, fold=claimed.fold))
            continue
        data = receipt.config["dataset"]
        outcome = create_outcome(claimed.setting, receipt.config["seed"], claimed.reused, receipt)
        outcomes.append(outcome := replace(outcome, fold=data.get("fold") if data.get("folds") else None))
        problems += [f"summary.json has {text} for {label}" for text in _list_differences(claimed, outcome)]
        problems += [
            f"{label} was not trained with {text}" for text in _check_values(values[claimed.setting], receipt)
        ]
        if _get_setting(examples.setdefault(claimed.setting, receipt)) != _get_setting(receipt):
            problems.append(f"{label} has another config than the other trials of its setting")
    problems += [f"summary.json does not list the trial {run_id}" for run_id in unlisted]
    problems += _check_grid(stored, examples)
    return tabulate_outcomes(stored.sweep_id, outcomes, values, examples), problems


def _get_setting(receipt: Receipt) -> dict[str, Any]:
    return settings(receipt) | {"seed": None, "dataset.fold": None}


def _check_values(values: dict[str, str], receipt: Receipt) -> Iterator[str]:
    """Yield each swept value that the receipt contradicts. A path is skipped, as it may be anonymized."""
    config = flatten(receipt.config)
    for key, text in values.items():
        if f"{key}.name" in config and text in _list_builtin_names(key):
            key = f"{key}.name"
        claimed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))["value"]  # type: ignore[call-overload, index]
        is_plain = not isinstance(claimed, str | dict) or (text.isidentifier() and text != "anonymous")
        if key in config and is_plain and config[key] not in (claimed, text):
            yield f"{key}={text}"


def _list_builtin_names(group: str) -> list[str]:
    return [yaml.safe_load(file.read_bytes()).get("name") for file in option_files(group)]


def _check_grid(stored: Sweep, examples: dict[int, Receipt]) -> Iterator[str]:
    """A sweep is a full grid, and its id is a digest of its settings, which the trials' tags name."""
    repetitions = defaultdict[int, list[str]](list)
    for trial in stored.trials:
        repetitions[trial.setting].append(trial.repetition)
    expected = {repetition for listed in repetitions.values() for repetition in listed}
    for number in range(1, max(setting.number for setting in stored.settings) + 1):
        if missing := sorted(expected - set(repetitions[number])):
            yield f"setting {number} has no entry for {missing[0]}"
    tags = [receipt.config["run"]["tags"].get(TRIAL_TAG) for receipt in examples.values()]
    is_known = len(tags) == len(stored.settings) and all(tags)
    if is_known and compute_sweep_id(tag.partition("-")[0] for tag in tags) != stored.sweep_id:
        yield f"these are not all the settings of {stored.sweep_id}"


def _compare_tables(stored: Sweep, recomputed: Sweep, csv_path: Path) -> Iterator[str]:
    for claimed, actual in zip(stored.settings, recomputed.settings, strict=False):
        for text in _list_differences(claimed, replace(actual, validation_split=claimed.validation_split)):
            yield f"summary.json has {text} for setting {claimed.number}"
    with TemporaryDirectory() as directory:
        write_settings_csv(stored, expected_path := Path(directory, "summary.csv"))
        if csv_path.is_file() and _read_rows(csv_path) != _read_rows(expected_path):
            yield "summary.csv differs from summary.json"


def _read_rows(path: Path) -> list[list[str]]:
    return [row for row in csv.reader(path.read_text("utf-8-sig", "replace").splitlines()) if row]


def _list_differences(claimed: Any, actual: Any) -> Iterator[str]:
    """Compare two dataclasses. An interval's last digits depend on SciPy's version."""
    left, right = flatten(asdict(claimed)), flatten(asdict(actual))
    for key in left | right:
        a, b = left.get(key), right.get(key)
        if a != b and not (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b)):
            yield f"{key} {a}, not {b},"

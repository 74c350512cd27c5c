"""Summarizing the trials of a sweep that has run."""

from dataclasses import replace
from pathlib import Path

from mnistlab.records.receipt import Receipt
from mnistlab.records.sweep_summary import Outcome, Sweep, create_outcome, tabulate_outcomes
from mnistlab.sweep.plan import Trial


def summarise(
    sweep_id: str, trials: list[Trial], finished: dict[str, Path], tried: dict[str, str | None]
) -> Sweep:
    """`tried` has the trials that this command ran, with their errors."""
    values = {trial.setting: trial.values for trial in trials}
    numbers = {setting: number for number, setting in enumerate(values, 1)}
    outcomes, receipts = [], {}
    for trial in trials:
        number, error = numbers[trial.setting], tried.get(trial.id)
        if trial.id in finished:
            receipts[number] = Receipt.read(finished[trial.id] / "receipt.json")
            outcome = create_outcome(number, trial.seed, trial.id not in tried, receipts[number])
        else:
            outcome = Outcome(number, trial.seed, "failed" if error else "unfinished", False, error)
        outcomes.append(replace(outcome, fold=trial.fold))
    return tabulate_outcomes(sweep_id, outcomes, {n: values[key] for key, n in numbers.items()}, receipts)

"""Whether the other records in a run's folder say what its receipt says. A replay checks only the receipt."""

import math
from collections.abc import Callable
from contextlib import suppress

import yaml

from mnistlab.errors import InputError
from mnistlab.records.folder import RunFolder
from mnistlab.records.receipt import TIMINGS, Receipt, Setup
from mnistlab.records.script import is_timing

NOT_IN_RECEIPTS = ("step", "time", "lr", *TIMINGS)

Point = tuple[str, float, float]  # metric, step and value


def points(entries: list[dict[str, float]], receipt: Receipt) -> set[Point]:
    """Return the points of `entries` whose kind of metric `receipt` covers."""
    return {
        (k, each["step"], v)
        for each in entries
        for k, v in each.items()
        if k not in NOT_IN_RECEIPTS and not k.startswith("batch_") and math.isfinite(v)
        if not is_timing(k, receipt.has_script_context)
    }


def disagreeing(folder: RunFolder, receipt: Receipt) -> list[str]:
    def setup() -> bool:
        stored = Setup.read(folder / "setup.json")
        checked = ("config", "dataset", "numerics_version", "parent")
        return all(getattr(stored, name) == getattr(receipt, name) for name in checked)

    def config() -> bool:
        return bool(yaml.safe_load((folder / "config.yaml").read_bytes()) == receipt.config)

    def metrics() -> bool:  # a run that continues another has logged only its own epochs
        logged = points(list(folder.metrics().read()), receipt)
        return points(receipt.epochs[-1:], receipt) <= logged <= points(receipt.epochs, receipt)

    checks = {"setup.json": setup, "config.yaml": config, "metrics.jsonl": metrics}
    return [name for name, check in checks.items() if not _holds(check)]


def _holds(check: Callable[[], bool]) -> bool:
    with suppress(InputError, OSError, yaml.YAMLError, LookupError, TypeError):
        return check()
    return False

"""Whether two settings differ by more than their seeds do."""

import math
from dataclasses import dataclass

from mnistlab.errors import InputError
from mnistlab.records.sweep_summary import Setting, Spread, margin, read_sweep


@dataclass(frozen=True)
class Difference:
    """The second's mean less the first's, with Welch's 95 % interval."""

    settings: tuple[str, str]
    metric: str
    means: tuple[float, float]
    difference: float
    low: float
    high: float
    exceeds_noise: bool


def compare_settings(*names: str) -> list[Difference]:
    """Each setting, named as SWEEP:NUMBER, against the first. Validation is used where both share a split."""
    if len(names) < 2:
        raise InputError("compare needs at least two settings, each as SWEEP:NUMBER")
    base, differences = _find(names[0]), []
    for name in names[1:]:
        other = _find(name)
        shared = base.validation_split and base.validation_split == other.validation_split
        metric = "validation_accuracy" if shared else "test_accuracy"
        a, b = getattr(base, metric), getattr(other, metric)
        if not (a and b):
            raise InputError(f"{names[0]} and {name} share no scored split\nSweep with dataset.validation")
        gap, half = b.mean - a.mean, _welch_margin([(a, len(base.seeds)), (b, len(other.seeds))])
        differences.append(
            Difference(
                (names[0], name), metric, (a.mean, b.mean), gap, gap - half, gap + half, abs(gap) > half
            )
        )
    return differences


def _welch_margin(samples: list[tuple[Spread, int]]) -> float:
    parts = [((spread.std or 0) ** 2 / count, count) for spread, count in samples]
    if not (total := sum(variance for variance, _ in parts)):
        return 0.0
    return margin(math.sqrt(total), total**2 / sum(variance**2 / (count - 1) for variance, count in parts))


def _find(name: str) -> Setting:
    sweep_id, _, number = name.partition(":")
    settings = {str(each.number): each for each in read_sweep(sweep_id).settings}
    if number not in settings:
        raise InputError(f"{name} is not a setting\nName one of {sweep_id}:1 to {sweep_id}:{len(settings)}")
    if len(settings[number].seeds) < 2:
        raise InputError(f"{name} has fewer than two finished seeds, so its noise is unknown\nAdd seed=0,1,2")
    return settings[number]

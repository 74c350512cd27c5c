"""From Hydra's sweep grammar to one request for each combination of values."""

import itertools
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString, Transformer
from hydra.errors import HydraException

from mnistlab.config.flags import Request
from mnistlab.errors import InputError

MOST_TRIALS = 1000  # also the most that a Slurm array holds by default


class Choice(NamedTuple):
    override: str
    key: str = ""
    shown: str = ""  # the value, without the grammar's quotes


def combinations(request: Request) -> list[tuple[Request, dict[str, str]]]:
    """Each combination, with the values of the swept keys other than the seed and the fold."""
    request = _names_as_overrides(request)
    axes = [_choices(text) for text in request.overrides]
    points = list(itertools.islice(itertools.product(*axes), MOST_TRIALS + 1))
    if not 0 < len(points) <= MOST_TRIALS:
        raise InputError(
            f"a sweep has 1 to {MOST_TRIALS:,} trials, and this one has {'more' if points else 0}"
        )
    swept = {axis[0].key for axis in axes if len(axis) > 1} - {"seed", "dataset.fold"}
    return [
        (
            replace(request, overrides=[choice.override for choice in point]),
            {choice.key: choice.shown for choice in point if choice.key in swept},
        )
        for point in points
    ]


def _names_as_overrides(request: Request) -> Request:
    """MODEL and DATASET may be lists too. Their names are not written in the grammar, so they are quoted."""
    for group in ("model", "dataset"):
        if isinstance(names := getattr(request, group), str) and "," in names and not Path(names).exists():
            quoted = ",".join(QuotedString(name, Quote.single).with_quotes() for name in names.split(","))
            changes: dict[str, Any] = {group: None, "overrides": [f"{group}={quoted}", *request.overrides]}
            request = replace(request, **changes)
    return request


def _choices(text: str) -> list[Choice]:
    try:
        override = OverridesParser.create().parse_overrides([text])[0]
    except HydraException:
        return [Choice(text)]  # composing says what is wrong with it
    if not override.is_sweep_override():
        return [Choice(text)]
    advice = "Write KEY=A,B or KEY=range(START,STOP)"
    if not (override.is_choice_sweep() or override.is_range_sweep()):
        raise InputError(f"{text} is not a list of values\n{advice}")
    try:
        values = list(itertools.islice(override.sweep_iterator(), MOST_TRIALS + 1))
    except ValueError as error:  # Hydra makes a range only now
        raise InputError(f"{text} is not a list of values: {error}\n{advice}") from None
    key = override.get_key_element()
    return [Choice(f"{key}={Transformer.str(value)}", key.lstrip("+"), _shown(value)) for value in values]


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return value.text if isinstance(value, QuotedString) else Transformer.str(value)

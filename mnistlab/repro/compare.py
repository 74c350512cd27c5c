"""Comparing recorded runs with each other."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass

from mnistlab.api.notebook import Shown
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError
from mnistlab.records.folder import RunName
from mnistlab.records.stored_run import StoredRun
from mnistlab.repro.causes import causes
from mnistlab.repro.divergence import Divergence, between_receipts
from mnistlab.repro.explain import Side, explain
from mnistlab.repro.locate import locate
from mnistlab.repro.replay import Options, job_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Comparison(Shown):
    runs: tuple[str, str]
    identical: bool
    first_divergence: Divergence | None
    causes: list[str]  # what differs, likeliest cause first
    test_accuracies: tuple[float | None, float | None]


def compare(
    *runs: RunName,
    replay: bool = True,
    trust_code: bool = False,
    progress: Progress | None = None,
) -> list[Comparison]:
    """Each run against the first. With `replay`, the step that differs is taken again on both sides."""
    if len(runs) < 2:
        raise InputError("compare needs at least two runs")
    (first, *others), comparisons = runs, []
    with ExitStack() as stack:
        a = _side(stack.enter_context(locate(first)), replay, trust_code)
        for name in others:
            b = _side(stack.enter_context(locate(name)), replay, trust_code)
            found = between_receipts(a.receipt, b.receipt)
            found, reasons = (
                explain(found, a, b, progress) if found else (None, causes(a.receipt, b.receipt, None))
            )
            accuracies = (a.receipt.test_accuracy, b.receipt.test_accuracy)
            comparisons.append(Comparison((str(first), str(name)), found is None, found, reasons, accuracies))
    return comparisons


def _side(run: StoredRun, replay: bool, trust_code: bool) -> Side:
    is_replayed = replay and not run.setup.script  # a script's digests tell its stage
    try:
        return Side(run.receipt, job_for(run, Options(trust_code=trust_code)) if is_replayed else None)
    except InputError as error:  # the receipts alone still tell the step and the causes
        log.info("the layer will not be looked for: %s", error)
        return Side(run.receipt, None)

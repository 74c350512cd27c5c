"""Narrowing a difference down to a stage and a layer, by taking the step again on both sides."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from mnistlab.data.progress import Progress
from mnistlab.errors import MnistlabError
from mnistlab.records.receipt import Receipt
from mnistlab.records.trust import needs_code
from mnistlab.repro.causes import HARMLESS, causes, made_by, same_inputs
from mnistlab.repro.divergence import Divergence, between_traces
from mnistlab.repro.judge import Verification
from mnistlab.repro.replay import Job, Replay, fresh_process, replay

log = logging.getLogger(__name__)

UNCONTROLLED = "something that the seed does not control, such as the clock, a file or a generator of its own"
UNREPEATABLE = f"code: two replays of one config differ from each other, so the model uses {UNCONTROLLED}"
TIMED = "metrics: if that one measures time, end its name with _s, and it is no longer compared"
EDITED = (
    "record: a built-in model gives the same bits for this config and data everywhere, "
    "so a record was probably edited or damaged"
)


class Side(NamedTuple):
    receipt: Receipt
    job: Job | None  # None if it cannot be replayed here


def explained(result: Verification, record: Side, again: Side, progress: Progress | None) -> Verification:
    """The result, with any difference narrowed down and its causes listed."""
    if not (found := result.first_divergence):
        return result
    closer, causes = explain(found, record, again, progress)
    message = result.message.replace(str(found), str(closer))
    return replace(result, first_divergence=closer, causes=causes, message=message)


def explain(found: Divergence, a: Side, b: Side, progress: Progress | None) -> tuple[Divergence, list[str]]:
    closer, unrepeatable = _narrowed(found, a, b, progress)
    reasons = causes(a.receipt, b.receipt, closer.stage)
    first = [UNREPEATABLE] if unrepeatable else []
    if same_inputs(a.receipt, b.receipt):
        first += _released_faults(a.receipt, b.receipt)
    if not first and all(text.endswith(HARMLESS) for text in reasons):
        if needs_code(a.receipt) or needs_code(b.receipt):
            first = [f"code: the {'script' if a.receipt.script else 'model'} may use {UNCONTROLLED}"]
            first += [TIMED] * bool(a.receipt.script and closer.stage == "metrics")
        elif closer.layer is None and b.receipt.guarantee == "portable":
            first = [EDITED]
    return closer, first + reasons


def _released_faults(record: Receipt, again: Receipt) -> list[str]:
    """What an earlier release got wrong that would explain it."""
    for old, new in zip(record.lineage(), again.lineage(), strict=False):
        advice = "Train it again; CHANGELOG.md lists the runs that were wrong"
        if old.legacy and old.guarantee == "portable" and new.native_because and needs_code(old):
            return [
                f"{made_by(old)} trained this model wrongly: it mishandled {new.native_because}. {advice}"
            ]
        if old.legacy and needs_code(old):
            habits = (
                "a clone, a frozen layer, a counter across a resume, or Python's or NumPy's random numbers"
            )
            return [
                f"{made_by(old)} probably trained this model wrongly, as it did some with {habits}. {advice}"
            ]
        if made_by(old) == "mnistlab 0.1.0":
            return [f"mnistlab 0.1.0 could run one kernel in place of another, and train wrongly. {advice}"]
    return []


def _narrowed(found: Divergence, a: Side, b: Side, progress: Progress | None) -> tuple[Divergence, bool]:
    """A trace stands for a side only if it gives that side's digest. Else it can only show randomness."""
    step = found.step
    if step is None or found.stage not in (None, "data", "initial weights") or not (a.job and b.job):
        return found, False
    # Code of the user's own may keep state in a process, or depend on which one it is in.
    apart = needs_code(a.receipt) or needs_code(b.receipt)
    process = nullcontext(partial(replay, progress=progress)) if apart else fresh_process(progress)
    with TemporaryDirectory() as scratch, process as run:
        paths = Path(scratch, "a"), Path(scratch, "b")
        try:
            first, second = _trace(a, step, paths[0], run), _trace(b, step, paths[1], run)
            closer = between_traces(step, *paths)
        except MnistlabError as error:
            log.info("the layer cannot be found: %s", error)
            return found, False
    if closer and _agrees(a.receipt, first, step) and _agrees(b.receipt, second, step):
        return closer, False
    return (closer, True) if closer and not causes(first, second, None) else (found, False)


def _trace(side: Side, step: int, path: Path, run: Replay) -> Receipt:
    job, parent = side.job, side.receipt.parent
    assert job
    if job.parent and parent and parent.relation == "continued" and step <= len(parent.receipt.digests):
        return _trace(Side(parent.receipt, job.parent[1]), step, path, run)
    return run(replace(job, steps=max(step, 1), trace=path, expected=None)).receipt


def _agrees(receipt: Receipt, again: Receipt, step: int) -> bool:
    return receipt.digests[:step] == again.digests[:step] if step else receipt.origin.start == again.start

"""Finding where two receipts, or two traces of one step, first part."""

import json
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from mnistlab.records.receipt import Receipt
from mnistlab.records.script import changed_inputs, first_part_that_differs
from mnistlab.repro.causes import settings
from mnistlab.training.tensors import read_tensors


@dataclass(frozen=True)
class Divergence:
    step: int | None  # from 1; 0 is the start; None if every step agrees
    stage: str | None
    detail: str
    layer: str | None = None
    size: float | None = None  # the largest absolute difference

    def __str__(self) -> str:
        where = {None: "", 0: "before the first step"}.get(self.step, f"at step {self.step}")
        place = ", ".join(
            filter(None, [where, self.stage and f"in the {self.stage}", self.layer and f"at {self.layer}"])
        )
        return f"{place}: {self.detail}"


def is_overclaimed(record: Receipt, replayed: Receipt) -> bool:
    """Return whether `record` says `portable` because its release did not observe NumPy or CPU counts."""
    is_host_dependent = replayed.guarantee == "same-setup" and not replayed.is_native
    return record.format < 3 and record.guarantee == "portable" and is_host_dependent


def from_record(record: Receipt, again: Receipt, complete: bool = True) -> Divergence | None:
    """A record answers for more than its results: also for its ancestors, its start and its guarantee."""
    if record.parent and again.parent:
        if earlier := from_record(record.parent.receipt, again.parent.receipt):
            return Divergence(0, "parent run", f"it differs {earlier}")
        if record.parent.relation == "continued" and not _continues(again, again.parent.receipt):
            return Divergence(0, "ancestry", "the run does not go on with its parent's data and settings")
        if record.parent.relation == "continued" and len(record.digests) <= len(again.parent.receipt.digests):
            return Divergence(0, "ancestry", "the run takes no step beyond its parent's")
        if record.start != again.start:
            return Divergence(0, "initial weights", "the runs start from different states")
    if found := between_receipts(record, again, complete):
        return found
    if complete and record.guarantee != again.guarantee and not is_overclaimed(record, again):
        return Divergence(None, "guarantee", f"the record says {record.guarantee}, not {again.guarantee}")
    return None


def _continues(child: Receipt, parent: Receipt) -> bool:
    """Or else the child's config would describe steps that were taken under another."""
    length = dict.fromkeys(("trainer.max_epochs", "trainer.max_steps", "trainer.patience"))
    return (child.dataset.digest, settings(child) | length) == (
        parent.dataset.digest,
        settings(parent) | length,
    )


def between_receipts(a: Receipt, b: Receipt, complete: bool = True) -> Divergence | None:
    """Where the results part. Unless `complete`, b covers only the first steps of a."""
    steps = zip_longest(a.digests, b.digests) if complete else zip(a.digests, b.digests, strict=False)
    step = next((n for n, (left, right) in enumerate(steps, 1) if left != right), None)
    if a.origin.start != b.origin.start:
        return Divergence(0, "initial weights", "the runs start from different states")
    if not complete and len(b.digests) > len(a.digests):
        step = step or len(a.digests) + 1
    if step and step > (shorter := min(len(a.digests), len(b.digests))):
        return Divergence(step, "length", f"one run ends after {shorter} steps, and the other goes on")
    if step and a.script and b.script:
        return Divergence(step, *first_part_that_differs(a.digests[step - 1], b.digests[step - 1]))
    if step:
        return Divergence(
            step, "data" if a.dataset.digest != b.dataset.digest else None, "the state after it differs"
        )
    if changed := [name for name in changed_inputs(a.inputs, b.inputs) if name not in a.outputs]:
        return Divergence(None, "data", f"every step agrees, but {changed[0]} does not")
    # A script may read some files only at times, as when it has downloaded them, or keep a table of results.
    by_digest = a.inputs == b.inputs and not a.inputs.keys() & {*a.outputs, *b.outputs}
    if by_digest and (a.dataset.digest, a.dataset.classes) != (b.dataset.digest, b.dataset.classes):
        return Divergence(None, "data", "every step agrees, but the dataset's content or class names do not")
    compares_results = complete and a.has_script_context and b.has_script_context
    if compares_results and (divergence := _compare_evaluations(a, b)):
        return divergence
    missing: dict[str, float] = {}
    for left, right in zip_longest(
        a.epochs[: None if complete else len(b.epochs)], b.epochs, fillvalue=missing
    ):
        for key in left | right:
            if left.get(key) != right.get(key):
                epoch = left or right
                name = key if a.script else f"{key} of epoch {epoch.get('epoch')}"
                detail = f"{name} is {left.get(key)} against {right.get(key)}"
                return Divergence(int(epoch.get("step", 0)), "metrics", detail)
    for name in (*["dataset"] * by_digest, *(("fingerprint", "weights", "best_weights") if complete else ())):
        if _claim(a, name) != _claim(b, name):
            step, stage = (None, "data") if name == "dataset" else (len(b.digests), "final state")
            return Divergence(step, stage, f"every step agrees, but the receipts' '{name}' entries do not")
    # A file's name may hold a date, so only its tensors count.
    digests = set(b.tensor_files.values())
    if compares_results and (names := [name for name, x in a.tensor_files.items() if x not in digests]):
        return Divergence(None, "saved tensors", f"every step agrees, but the tensors in {names[0]} do not")
    return None


def _compare_evaluations(a: Receipt, b: Receipt) -> Divergence | None:
    """An edit moves the call sites, so they only locate a difference in the sum of the digests."""
    if len({sum(int(each.digest, 16) for each in side.evaluations) % (1 << 64) for side in (a, b)}) == 1:
        return None
    unmatched = [
        evaluation
        for side, other in ((b, a), (a, b))
        for evaluation in side.evaluations
        if evaluation.digest not in {each.digest for each in other.evaluations}
    ] or [*b.evaluations, *a.evaluations]
    detail = f"every step agrees, but the model's outputs in {unmatched[0].call_site} do not"
    return Divergence(None, "evaluation", detail)


def _claim(receipt: Receipt, name: str) -> object:
    return receipt.dataset.model_dump(exclude={"codecs"}) if name == "dataset" else getattr(receipt, name)


def between_traces(step: int, first: Path, second: Path) -> Divergence | None:
    (a, metadata), (b, _) = read_tensors(first), read_tensors(second)
    order = json.loads(metadata["order"])
    if step == 0:
        order = [name for name in order if name.startswith("initial weights:")]
    for name in order:
        stage, _, layer = name.partition(":")
        if name not in b:  # renamed or removed; what it computed shows further on
            continue
        left, right = a[name], b[name]
        if left.shape != right.shape:
            return Divergence(step, stage, f"shape {list(left.shape)} against {list(right.shape)}", layer)
        if left.tobytes() != right.tobytes():
            gaps = np.abs(left.astype(np.float64) - right)
            size = float(np.nan_to_num(gaps).max())
            detail = f"{np.count_nonzero(gaps):,} of {gaps.size:,} values differ, by up to {size:.3g}"
            return Divergence(step, stage, detail, layer, size)
    return None

"""Judging a replay against a record."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from mnistlab.api.notebook import Shown
from mnistlab.data.dataset import overlap_text
from mnistlab.data.names import some_of
from mnistlab.records.receipt import Receipt
from mnistlab.records.script import PARTS, inputs_beyond
from mnistlab.records.sweep_summary import Sweep
from mnistlab.records.trust import needs_code
from mnistlab.repro.causes import edited_code, made_by, same_inputs
from mnistlab.repro.divergence import Divergence, from_record, is_overclaimed
from mnistlab.repro.replay import Replayed

Verdict = Literal["reproduced", "self-consistent", "prefix-matches", "cannot-check", "diverged"]
BEST_TO_WORST = get_args(Verdict)


@dataclass
class Verification(Shown):
    subject: str
    verdict: Verdict
    message: str
    first_divergence: Divergence | None = None
    causes: list[str] = field(default_factory=list)  # likeliest first
    steps_checked: int = 0
    guarantee: str | None = None
    fingerprint: str | None = None  # recomputed
    claimed_accuracy: float | None = None
    recomputed_accuracy: float | None = None
    test_images_in_train: int | None = None  # recomputed
    recorded_threads: int | None = None
    replay_threads: int | None = None
    dataset_digest: str | None = None  # recomputed
    run_id: str | None = None
    claimed_fingerprint: str | None = None
    notes: list[str] = field(default_factory=list)  # what the verdict does not cover
    compared: list[str] = field(default_factory=list)  # for a script or a sweep that is reproduced
    not_compared: list[str] = field(default_factory=list)
    tensor_files: dict[str, str] = field(default_factory=dict)  # the digests that a script's replay matched
    unmet: list[str] = field(default_factory=list)  # expectations
    duplicates: list[str] = field(default_factory=list)  # other subjects that claim the same final state
    checks: list[Verification] = field(default_factory=list)  # one for each subject, if there were several
    sweep: Sweep | None = None  # a bundled sweep's table, recomputed from its trials' receipts
    reproduced: bool = field(init=False)
    passed: bool = field(init=False)  # reproduced, with every expectation met

    def __post_init__(self) -> None:
        self.reproduced = self.verdict in ("reproduced", "self-consistent")
        self.passed = self.reproduced and not self.unmet

    @property
    def exit_status(self) -> int:
        return 1 if self.unmet else {"diverged": 1, "cannot-check": 2}.get(self.verdict, 0)


def claims(record: Receipt) -> dict[str, Any]:
    return {
        "run_id": record.run_id,
        "claimed_fingerprint": record.fingerprint,
        "claimed_accuracy": record.test_accuracy,
        "recorded_threads": record.environment.threads,
    }


def combine(checks: list[Verification]) -> Verification:
    """Several checks are as good as the worst of them."""
    worst = max(checks, key=lambda check: BEST_TO_WORST.index(check.verdict))
    message = f"{sum(check.reproduced for check in checks)} of {len(checks)} reproduced"
    unmet = [f"{check.subject}: {text}" for check in checks for text in check.unmet]
    if unmet:
        message += f", and {sum(check.passed for check in checks)} of those met the expectations"
    return Verification("all", worst.verdict, message, worst.first_divergence, unmet=unmet, checks=checks)


def judge(subject: str, record: Receipt, replayed: Replayed) -> Verification:
    verdict: Verdict
    again, complete = replayed.receipt, replayed.complete
    steps, threads = len(again.digests), (record.environment.threads, again.environment.threads)
    found, caveats = from_record(record, again, complete), list(replayed.caveats)
    if is_overclaimed(record, again):
        caveats.append(f"it is not portable, because of {again.native_because}")
    if not found and replayed.failure:
        found = Divergence(steps + 1, None, replayed.failure)

    if not found and complete:
        verdict = "reproduced"
        results = " and the recorded results" if record.script else ", the metrics and the final state"
        message = f"all {steps:,} steps{results} match bit for bit"
    elif not found:
        verdict = "prefix-matches"
        message = f"the first {steps:,} of {len(record.digests):,} steps match; the rest was not checked"
    elif excuse := _excuse(record, again, found) or _excuse_script(record, replayed, found):
        verdict, message = "cannot-check", f"{excuse} it differs {found}"
    else:
        verdict, message = "diverged", f"the replay differs {found}"
    if not found and threads[0] != threads[1]:
        message += f" (threads: {threads[0]} recorded, {threads[1]} in the replay)"
    return Verification(
        subject,
        verdict,
        message,
        found,
        steps_checked=steps,
        guarantee=("same-setup" if replayed.overclaims else again.guarantee) if complete else None,
        fingerprint=again.fingerprint if complete else None,
        recomputed_accuracy=again.test_accuracy if complete else None,
        test_images_in_train=replayed.also_in_train.get("test"),
        replay_threads=threads[1],
        dataset_digest=again.dataset.digest,
        notes=[
            *filter(None, [overlap_text(replayed.also_in_train, again.dataset.sizes)]),
            *_notes(record, again),
            *(f"{made_by(record)} let this through: {text}" for text in caveats),
        ],
        **claims(record),
    )


def _excuse(record: Receipt, again: Receipt, found: Divergence) -> str | None:
    """Why an honest record may differ from its replay."""
    if record.guarantee == again.guarantee == "none" and same_inputs(record, again):
        return "the run has no guarantee, and"
    parting = _where_they_part(record, again, found)
    if _setup_may_explain(*parting):
        return "a native run repeats only on the same setup, and here"
    if versions := _versions_that_may_explain(*parting):
        return f"it ran on other versions ({', '.join(versions)}), and here"
    return None


def _excuse_script(record: Receipt, replayed: Replayed, divergence: Divergence) -> str | None:
    """The replay's own observations decide, so a record cannot excuse itself."""
    details, is_in_step = replayed.script, divergence.stage in PARTS and divergence.step is not None
    if details and details.may_hash_other_paths and is_in_step and same_inputs(record, replayed.receipt):
        return "the order of a set of absolute paths depends on the directory, which is another here, and"
    return None


def _may_be_arithmetic(record: Receipt, found: Divergence) -> bool:
    """A script computes its batches too."""
    return found.stage not in ("ancestry", "final state", *["data"] * (not record.script))


def _where_they_part(
    record: Receipt, again: Receipt, found: Divergence
) -> tuple[Receipt, Receipt, Divergence]:
    """These runs, or the ancestors that differ first."""
    while found.stage == "parent run" and record.parent and again.parent:
        record, again = record.parent.receipt, again.parent.receipt
        found = from_record(record, again) or found
    return record, again, found


def _setup_may_explain(record: Receipt, again: Receipt, found: Divergence) -> bool:
    """The replay must be native too: a record cannot excuse itself by saying that it was."""
    native = record.guarantee == again.guarantee == "same-setup"
    arithmetic = _may_be_arithmetic(record, found)
    then, now = ([each.environment.native_setup for each in side.lineage()] for side in (record, again))
    numpy_setups = {record.environment.numpy_setup, again.environment.numpy_setup} - {None}
    has_other_numpy = needs_code(again) and len(numpy_setups) > 1
    return native and arithmetic and same_inputs(record, again) and (then != now or has_other_numpy)


def _versions_that_may_explain(record: Receipt, again: Receipt, found: Divergence) -> list[str]:
    """The replay says whether torch counts: a record cannot excuse itself by naming an engine."""
    if record.legacy or not _may_be_arithmetic(record, found) or not same_inputs(record, again):
        return []
    if not (needs_code(again) or again.pretrained or again.engine == "general"):
        return []
    return record.environment.changes_in_model(again.environment, again.engine != "fast" or found.step == 0)


def _notes(record: Receipt, again: Receipt) -> list[str]:
    notes = []
    if extra := inputs_beyond(again.inputs, record.inputs):
        notes.append(f"the replay read what the record does not name: {some_of(extra, 3)}")
    for old, new in zip(record.lineage(), again.lineage(), strict=False):
        if edited := edited_code(old, new):
            notes.append(f"the replay's copy of {', '.join(edited)} is not the one that the record hashed")
        if new.pretrained:
            notes.append(f"it starts from the pretrained weights {new.pretrained:.100}")
        if new.parent and new.parent.relation == "weights":
            data = new.parent.receipt.dataset.digest
            notes.append(f"it starts from the weights of another run, trained on dataset {data[:12]}")
    return notes

"""The forms of `verify-repro`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from mnistlab.api.notebook import ProgressBar
from mnistlab.config.compose import plain_overrides
from mnistlab.config.flags import Request
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError, MnistlabError
from mnistlab.files import require_writable
from mnistlab.records.folder import ROOT, RunName, all_runs
from mnistlab.records.receipt import Receipt
from mnistlab.records.stored_run import ADJUSTABLE, StoredRun
from mnistlab.repro.bundle.readme import check_command
from mnistlab.repro.check import check_named, write_csv
from mnistlab.repro.expect import Expectations
from mnistlab.repro.explain import Side, explained
from mnistlab.repro.fresh import against_baseline, self_consistency, update_baseline
from mnistlab.repro.judge import Verification, combine, judge
from mnistlab.repro.limits import Limits
from mnistlab.repro.locate import SUFFIXES, is_run_folder
from mnistlab.repro.replay import Options, fresh_process, job_for
from mnistlab.repro.script_check import require_tensor_file

log = logging.getLogger(__name__)

REFERENCE = Path(__file__).with_name("reference")
Place = str | PathLike[str]


def verify(
    model: str | None = None,
    dataset: Place | None = None,
    *overrides: str,
    run: RunName | Sequence[RunName] = (),
    runs: int | None = None,
    against: Place | None = None,
    update: bool = False,
    reference: bool = False,
    steps: int | None = None,
    data: Place | None = None,
    trust_code: bool = False,
    expect: Place | None = None,
    csv: Place | None = None,
    jobs: int | None = None,
    time_limit: float | None = None,
    memory_limit: float | None = None,
    no_limits: bool = False,
    checkpoint: Place | None = None,
    allow_side_effects: bool = False,
    config_dir: Place | None = None,
    progress: Progress | None = None,
    **flags: Any,
) -> Verification:
    """Train again in a fresh process, and compare bit for bit. The keywords are the command's options.

    With `model` and `dataset`, fresh runs are compared with each other, or one with the baseline `against`.
    A script and its arguments may stand in their place.
    With `run`, those runs, receipts, bundles or folders of them are replayed. With `reference`, the receipts
    that ship with mnistlab are. With none of these, the latest finished run is.
    """
    if model and not dataset and _is_record(model):
        raise InputError(f"{model} is not a model\nTo check it: {check_command(model)}")
    names = [run] if isinstance(run, str | PathLike) else list(run)
    request = Request(model, dataset, overrides, flags, config_dir)
    fresh = bool(model or dataset or any(text.startswith("experiment=") for text in overrides))
    if against and not (fresh or update or names or reference) and Path(against).is_file():
        fresh = bool(Receipt.read(Path(against)).script)  # which names its own command
    limits = {name: x for name, x in (("seconds", time_limit), ("gib", memory_limit)) if x is not None}
    mistakes = {
        "give only one of MODEL DATASET, --run and --reference": fresh + bool(names) + reference > 1,
        "--runs and --against need MODEL and DATASET": (runs or against) and not fresh,
        "--data and --expect are for recorded runs, given with --run": (data or expect)
        and (fresh or reference),
        "--checkpoint is for the whole of a recorded run": checkpoint and (fresh or reference or steps),
        "--update needs --against FILE, and a whole run without --steps": update and (steps or not against),
        "give only one of --runs and --against": runs and against and not update,
        "--runs must be at least 2": runs is not None and runs < 2,
        "--steps, --jobs and the limits must be above 0": any(
            x is not None and not 0 < x < float("inf") for x in (steps, jobs, *limits.values())
        ),
        "give either --no-limits or a limit": no_limits and limits,
    }
    for message, made in mistakes.items():
        if made:
            raise InputError(message)
    if csv:
        require_writable(Path(csv))
    if checkpoint:
        require_tensor_file(Path(checkpoint))
    options = Options(
        steps,
        trust_code,
        changes={} if fresh else _changes(request, data),
        limits=None if no_limits else Limits.model_validate(limits),
        expect=Expectations.read(Path(expect), trust_code) if expect else None,
        roots=request.roots(),
        progress=progress or ProgressBar(),
        allow_side_effects=allow_side_effects,
        checkpoint=Path(checkpoint) if checkpoint else None,
    )
    if against and update:
        result = update_baseline(request, Path(against), runs or 2, options)
    elif against:
        result = against_baseline(request, Path(against), options)
    elif fresh:
        result, _ = self_consistency(request, runs or 2, options)
    elif reference:
        result = _reference(options)
    elif names := names or _latest_finished():
        result = check_named(names, options, jobs)
    elif data or expect or checkpoint:
        raise InputError("there is no finished run yet\nName what to check with --run")
    else:
        log.info("there is no finished run yet, so cnn is trained on mnist-mini twice")
        result, _ = self_consistency(replace(request, model="cnn", dataset="mnist-mini"), 2, options)
    if csv:
        write_csv(result, Path(csv))
    return result


def _is_record(word: str) -> bool:
    is_run = word == "latest" or is_run_folder(Path(word)) or is_run_folder(ROOT / word)
    return is_run or Path(word).suffix.lower() in SUFFIXES


def _changes(request: Request, data: Place | None) -> dict[str, Any]:
    flags = [f"{key}={value}" for key, value in request.settings().items()]
    changes = plain_overrides([*request.overrides, *flags], ADJUSTABLE)
    # As an absolute path, a folder named mnist is not taken for the built-in dataset.
    return changes | ({"dataset.source": str(Path(data).expanduser().absolute())} if data else {})


def _latest_finished() -> list[RunName]:
    if not (runs := all_runs()):
        return []
    newest = runs[0][1]
    for folder, summary in runs:
        if summary.status == "finished":
            if summary is not newest:
                log.warning(
                    "the newer run %s is unfinished (%s); checking %s", newest.id, newest.status, summary.id
                )
            return [folder.path]
    raise InputError(f"no run has finished: {newest.id} is {newest.status}\n{newest.way_on}")


def _reference(options: Options) -> Verification:
    if not (paths := sorted(REFERENCE.glob("*.json"))):
        raise MnistlabError(f"the reference receipts are missing from {REFERENCE}\nInstall mnistlab again")
    checks = []
    with fresh_process(options.progress) as run:
        for path in paths:
            record = Receipt.read(path)
            job = replace(job_for(StoredRun(record), options), expected=record.digests, avoid_threads=None)
            replayed = run(job)
            result = judge(path.stem, record, replayed)
            checks.append(explained(result, Side(record, None), Side(replayed.receipt, job), None))
    return combine(checks)

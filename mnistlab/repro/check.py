"""Checking records, one or many at once: replay each, judge, and explain any difference."""

import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import asdict, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import loky

from mnistlab.config.tree import flatten
from mnistlab.data.catalog import BUILTINS
from mnistlab.data.progress import silent
from mnistlab.errors import InputError, Interrupted, MnistlabError, OutOfMemory, advice_on_memory
from mnistlab.records import trust, verdicts
from mnistlab.records.consistency import disagreeing
from mnistlab.records.folder import RunFolder, RunName, now
from mnistlab.records.receipt import Receipt
from mnistlab.records.stored_run import StoredRun
from mnistlab.repro.bundle.archive import TRIALS, unpack_trials
from mnistlab.repro.causes import same_inputs
from mnistlab.repro.divergence import Divergence
from mnistlab.repro.explain import Side, explained
from mnistlab.repro.judge import Verification, claims, combine
from mnistlab.repro.locate import SUFFIXES, is_run_folder, locate
from mnistlab.repro.replay import Job, Options, job_for, replay, script_job
from mnistlab.repro.script_check import judge_replay, match_checkpoint
from mnistlab.repro.sweep_check import check_summary
from mnistlab.sheets import write_sheet
from mnistlab.tracking.tracker import Tracker
from mnistlab.training.tensors import content_digest, read_tensors

log = logging.getLogger(__name__)

MOST_DEFAULT_JOBS = 8  # each holds its own copy of torch
COLUMNS = (
    *("subject", "passed", "verdict", "claimed_accuracy", "recomputed_accuracy", "duplicates", "unmet"),
    *("message", "notes", "run_id", "dataset_digest", "fingerprint", "test_images_in_train"),
)


def check_run(name: RunName, options: Options, in_batch: bool = False) -> Verification:
    """Whatever prevents the check is a verdict too."""
    label, run = str(name), None
    try:
        with advice_on_memory(), locate(name) as run, Tracker() as tracker:
            if folder := _keeps_the_verdict(run, in_batch):
                label = folder.path.name
                tracker.start(flatten(run.receipt.config).get("run.track") is not False)
                files = verdicts.snapshot(folder.path)
            result = _check(label, run, options)
            if folder:
                _keep(folder, result, _facts(run.receipt, options), files)
                tracker.follow(folder)
    except Interrupted:
        raise
    except Exception as error:  # a stranger's files may be wrong in any way, and others are waiting
        if isinstance(error, OutOfMemory) and not in_batch:
            raise
        message = str(error) if isinstance(error, MnistlabError) else f"it cannot be read: {error!r:.200}"
        if not run:
            return Verification(label, "cannot-check", message)
        notes = _absent_code(run, options)
        return Verification(label, "cannot-check", message, notes=notes, **claims(run.receipt))
    if options.checkpoint and result.reproduced:  # after the verdict is stored, which is about the run alone
        result = match_checkpoint(result, run.receipt, options.checkpoint)
    if options.expect:
        unmet = options.expect.unmet(run.receipt, result.recomputed_accuracy, result.dataset_digest)
        return replace(result, unmet=unmet)
    return result


def _keeps_the_verdict(run: StoredRun, in_batch: bool) -> RunFolder | None:
    """A run in ./runs does, unless it is someone's submission."""
    submitted = in_batch and not run.own
    return run.folder if run.is_folder and run.folder.is_here and not submitted else None


def _absent_code(run: StoredRun, options: Options) -> list[str]:
    sources = run.receipt.sources
    absent = [name for name in sources if not any((root / name).is_file() for root in options.roots)]
    if run.home or not absent:
        return []
    return [f"a receipt holds no code: put {', '.join(absent)} in the working folder, or ask for a bundle"]


def _check(name: str, run: StoredRun, options: Options) -> Verification:
    record, job = run.receipt, (script_job if run.receipt.script else job_for)(run, options)
    # A native run goes on to its end whatever happens, to show how far the metrics move on another setup.
    job = replace(job, expected=record.digests if record.guarantee == "portable" else None)
    replayed = replay(job, options.progress)
    result, again = judge_replay(name, record, replayed, job, options.progress), replayed.receipt
    if run.own and (edited := run.edited_in_working_copy()):
        result.notes.append(f"{', '.join(edited)} has changed since; the replay used the run's saved copy")
    if run.is_folder and (others := disagreeing(run.folder, record)):
        result.notes.append(f"the verdict is for the receipt alone: {', '.join(others)} says otherwise")
    if not isinstance(job, Job):
        return explained(result, Side(record, None), Side(again, None), None)
    if run.home and not result.first_divergence:
        return _with_weights_checked(result, run.home, record)
    # A built-in model in portable numerics would only take the same step once more.
    may_vary = again.guarantee != "portable" or trust.needs_code(record)
    as_recorded = replace(job, spec=job.spec.changed({"device.threads": record.environment.threads}))
    side = Side(record, as_recorded if may_vary and same_inputs(record, again) else None)
    return explained(result, side, Side(again, job), options.progress)


def _with_weights_checked(result: Verification, home: Path, record: Receipt) -> Verification:
    for name, digest in (("weights.safetensors", record.weights), ("best.safetensors", record.best_weights)):
        if not (home / name).is_file():
            result.notes += [f"{name} is missing, so only the receipt was checked"] if digest else []
        elif _digest(home / name) != digest:
            found = Divergence(None, "weights file", f"{name} is not the one that the receipt describes")
            return replace(
                result, verdict="diverged", first_divergence=found, message=f"the run differs {found}"
            )
    return result


def _digest(path: Path) -> str:
    try:
        return content_digest(read_tensors(path)[0])
    except InputError:
        return "unreadable"


def _facts(record: Receipt, options: Options) -> dict[str, Any]:
    """To stand beside the verdict. Data that was given in its place cannot pass for a built-in dataset."""
    try:
        facts = verdicts.facts(dict(record))
    except LookupError, TypeError, AttributeError:  # a forged receipt, which has its verdict all the same
        return {"test_accuracy": None}
    given, builtin = options.changes.get("dataset.source"), BUILTINS.get(facts["dataset"])
    if given and builtin and builtin.digest != record.dataset.digest:
        facts["dataset"] = Path(str(given)).name
    return facts


def _keep(folder: RunFolder, result: Verification, facts: dict[str, Any], files: dict[str, Any]) -> None:
    try:
        verdicts.keep(folder.path, {"time": now(), **asdict(result)}, facts, files)
    except OSError as error:
        log.warning("the verdict could not be saved with the run: %s", error)


def _submissions(name: RunName) -> list[RunName]:
    """What a folder of submissions holds. Any other name stands for itself."""
    if not Path(name).is_dir() or is_run_folder(Path(name)):
        return [name]
    found: list[RunName] = []
    for path in _visible(Path(name)):
        found += (inside := list(_search(path)))
        if not inside:
            log.warning("%s is skipped: it holds no receipt, bundle or run", path)
    return found or [name]


def _search(path: Path) -> Iterator[Path]:
    if is_run_folder(path) or (path.is_file() and path.suffix.lower() in SUFFIXES):
        yield path
    elif path.is_dir() and not path.is_symlink():
        for inner in _visible(path):
            yield from _search(inner)


def _visible(folder: Path) -> list[Path]:
    """Without an unpacked sweep's summary and README, or what macOS adds to a zip file."""
    unchecked = ("summary.", "README.md") if (folder / TRIALS).is_dir() else ()
    return sorted(
        path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", *unchecked))
    )


def check_named(names: Sequence[RunName], options: Options, jobs: int | None) -> Verification:
    """One run on its own, or all that the names hold. A sweep's bundle is opened only if given alone."""
    found = [each for name in names for each in _submissions(name)]
    if found != names[:1]:
        result = _check_all(found, options, jobs)
        is_sweep = len(names) == 1 and all(Path(names[0], x).exists() for x in (TRIALS, "summary.json"))
        return check_summary(result, Path(names[0]), found) if is_sweep else result
    with TemporaryDirectory() as scratch:
        if not (trials := unpack_trials(Path(names[0]), Path(scratch))):
            return check_run(names[0], options)
        result = check_summary(_check_all(trials, options, jobs), trials[0].parents[1], trials)
    for check in result.checks:
        check.subject = Path(check.subject).name
        check.duplicates = [Path(twin).name for twin in check.duplicates]
    return result


def _check_all(names: Sequence[RunName], options: Options, jobs: int | None) -> Verification:
    """Each thread here only waits for a replay in a process of its own."""
    jobs = min(len(names), jobs or min(loky.cpu_count(), MOST_DEFAULT_JOBS))
    progress, stopping = options.progress or silent, threading.Event()

    def stop_if_asked(*_: object) -> None:
        if stopping.is_set():
            raise Interrupted(signal.SIGINT, "the check was stopped")

    pool, each = ThreadPoolExecutor(jobs), replace(options, at_once=jobs, progress=stop_if_asked)
    try:
        futures = [pool.submit(check_run, name, each, in_batch=True) for name in names]
        progress("checking", 0, len(names))
        for done, _ in enumerate(as_completed(futures), 1):
            progress("checking", done, len(names))
    finally:
        stopping.set()
        pool.shutdown(cancel_futures=True)
    checks = [future.result() for future in futures]
    for check in checks:
        twins = [other for other in checks if other.claimed_fingerprint == check.claimed_fingerprint]
        check.duplicates = [twin.subject for twin in twins if twin is not check and twin.claimed_fingerprint]
    return combine(checks)


def write_csv(result: Verification, path: Path) -> None:
    rows = [[getattr(check, name) for name in COLUMNS] for check in result.checks or [result]]
    write_sheet(path, [COLUMNS, *rows])

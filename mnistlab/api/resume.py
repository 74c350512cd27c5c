"""Continuing a run: an interrupted one in place, a finished one as a child."""

import logging
from contextlib import ExitStack
from dataclasses import replace

import yaml

from mnistlab.api.active_run import ActiveRun, load_data, open_run
from mnistlab.api.data_parallel import follow_leader
from mnistlab.api.fit import Result, fit_and_record, record_setup
from mnistlab.api.model_lock import model_lock
from mnistlab.api.notebook import ProgressBar
from mnistlab.config.compose import RunSpec, plain_overrides
from mnistlab.config.tree import flatten, updated
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError
from mnistlab.files import remove_drafts
from mnistlab.records.folder import RunFolder, RunName, all_runs, find_run
from mnistlab.records.stored_run import ADJUSTABLE, StoredRun
from mnistlab.tracking.tracker import Tracker
from mnistlab.training.events import Observer
from mnistlab.training.ranks import from_leader, is_follower, joined

log = logging.getLogger(__name__)


def resume(
    run: RunName | None = None,
    *overrides: str,
    max_epoch: int | None = None,
    trust_code: bool = False,
    observer: Observer | None = None,
    progress: Progress | None = None,
) -> Result:
    """Continue `run`, by default the latest unfinished one. `max_epoch` extends a finished run as a child."""
    extends, bar = max_epoch is not None, ProgressBar()
    observer, progress = observer or bar.observe, progress or bar
    with model_lock(), joined():
        if is_follower():
            return follow_leader()
        folder = find_run(run) if run else _latest(finished=extends)
        if (summary := folder.summary()).is_script:
            raise InputError(f"run {summary.id} is that of the script {summary.model}\n{summary.way_on}")
        changes = plain_overrides(overrides, ADJUSTABLE)
        with Tracker() as tracker, ExitStack() as stack:
            if not extends:
                stack.enter_context(folder.writing())
                if folder.summary().status == "finished":
                    raise InputError(f"run {folder.path.name} has finished\nTrain it further with -m EPOCHS")
            old = StoredRun.open(folder.path, trust_code, finished=extends)
            _require_unchanged(old)
            spec = (old.spec if max_epoch is None else _extended(old, max_epoch)).changed(changes)
            old.require_data(data := load_data(spec.config, progress))
            if threads := old.native_threads:
                spec = spec.changed({"device.threads": threads} | changes)
            tracker.start(spec.config.run.track)
            active, setup = stack.enter_context(open_run(spec, data)), old.setup
            _restore(active, old)
            if extends:
                stack.enter_context((folder := RunFolder.create()).writing())
                setup = record_setup(folder, active, old, "continued")
            remove_drafts(folder.path)
            tracker.follow(folder)
            result = fit_and_record(folder, active, setup, observer)
        return from_leader(replace(result, mlflow_run_id=tracker.mlflow_run_id))


def _latest(finished: bool) -> RunFolder:
    wanted = ("finished",) if finished else ("killed", "failed")
    runs = all_runs()
    if found := [run for run in runs if run[1].status in wanted]:
        return min(found, key=lambda run: (run[1].is_script, wanted.index(run[1].status)))[0]
    raise InputError(
        f"there is no {'finished' if finished else 'interrupted'} run to resume\nSee: mnistlab runs"
    )


def _extended(old: StoredRun, epochs: int) -> RunSpec:
    if epochs <= (done := old.receipt.epochs[-1]["epoch"]):
        raise InputError(f"run {old.setup.run_id} has reached epoch {done}, so -m must be more than that")
    stored = old.setup.config
    # A patience that cannot run out, not none: it may be what holds out the validation split.
    patience = stored["trainer"]["patience"] and epochs
    for key, value in (("max_epochs", epochs), ("max_steps", None), ("patience", patience)):
        stored = updated(stored, f"trainer.{key}", value)
    return replace(old.spec, stored=stored)


def _require_unchanged(old: StoredRun) -> None:
    old.require_numerics()
    saved, in_working_copy = old.folder / "source", old.edited_in_working_copy()
    unsaved = [name for name in in_working_copy if not (saved / name).is_file()]
    if edited := old.edited_sources([saved]) or unsaved:
        raise InputError(
            f"the model's source has changed since run {old.setup.run_id}: {', '.join(edited)}\n"
            f"Restore it from {saved}, or start a new run"
        )
    if in_working_copy:
        log.warning("%s has changed since; the run goes on with its saved copy", ", ".join(in_working_copy))
    try:
        now = flatten(yaml.safe_load((old.folder / "config.yaml").read_bytes()))
    except (OSError, yaml.YAMLError, AttributeError) as error:
        raise InputError(f"{old.folder / 'config.yaml'} cannot be read: {error}") from None
    then = flatten(old.setup.config)
    if keys := [key for key in now | then if now.get(key) != then.get(key)]:
        raise InputError(
            f"the config has changed since run {old.setup.run_id}: {', '.join(keys)}\nStart a new run"
        )


def _restore(run: ActiveRun, old: StoredRun) -> None:
    trainer, setup, checkpoint = run.trainer, old.setup, old.checkpoint
    if checkpoint:
        if checkpoint.extras["run_id"] != setup.run_id:
            raise InputError(f"the newest checkpoint in {old.folder.path} belongs to another run")
        trainer.restore(checkpoint)
    expected = getattr(setup, "fingerprint", None if checkpoint else setup.start)
    if expected not in (None, trainer.state.fingerprint()):
        raise InputError(f"run {setup.run_id} has no whole checkpoint to continue from")
    if not checkpoint:
        log.warning("run %s has no whole checkpoint, so it starts again from step 0", setup.run_id)
    now, then = run.setup().environment, setup.environment
    has_other_numpy = trainer.engine.host_dependences and then.numpy_setup not in (None, now.numpy_setup)
    if has_other_numpy or (trainer.engine.native_because and now.native_setup != then.native_setup):
        raise InputError(
            f"run {setup.run_id} is native, so it can only continue with the same hardware, libraries "
            f"and thread count ({then.threads})"
        )
    if checkpoint and (versions := then.changes_in_model(now, trainer.engine.name == "general")):
        raise InputError(
            f"run {setup.run_id} began on other versions ({', '.join(versions)})\n"
            "Install those, or start a new run"
        )

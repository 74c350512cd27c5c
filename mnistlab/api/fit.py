"""What train and resume share: filling a run's folder, fitting it, and every way in which that can end."""

import logging
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mnistlab.api.active_run import ActiveRun
from mnistlab.api.data_parallel import brief_followers
from mnistlab.api.model_lock import call_observer
from mnistlab.api.notebook import Shown
from mnistlab.config.tree import as_yaml
from mnistlab.data.dataset import SPLITS
from mnistlab.errors import Interrupted, MnistlabError
from mnistlab.files import write_text
from mnistlab.processes import deferred_signals
from mnistlab.records import trust
from mnistlab.records.folder import RunFolder, Summary, now
from mnistlab.records.receipt import Parent, Receipt, Relation, Setup
from mnistlab.records.recorder import Recorder, logging_to
from mnistlab.records.stored_run import StoredRun
from mnistlab.records.verdicts import labels
from mnistlab.training.events import Event, Metrics, Observer, Stopped
from mnistlab.training.ranks import RankLost, is_joined

log = logging.getLogger(__name__)


@dataclass
class Result(Shown):
    run_id: str
    run_dir: Path
    fingerprint: str
    guarantee: str
    native_because: str | None
    dataset_digest: str
    epochs: list[Metrics]
    best_epoch: Metrics | None  # by the validation metric that `trainer.select` names
    parent_id: str | None
    threads: int
    seconds_by_operation: dict[str, float] = field(default_factory=dict)
    mlflow_run_id: str | None = None
    also_in_train: dict[str, int] = field(default_factory=dict)  # how many images of each scored split
    sizes: dict[str, int] = field(default_factory=dict)


def record_setup(folder: RunFolder, run: ActiveRun, parent: StoredRun | None, relation: Relation) -> Setup:
    """Fill a new folder. It counts as a run once run.json, written last, is there."""
    setup = run.setup(folder.path.name, Parent(relation=relation, receipt=parent.receipt) if parent else None)
    setup.write(folder / "setup.json")
    write_text(folder / "config.yaml", as_yaml(setup.config))
    run.sources.save(folder / "source")
    if parent:
        # The seed cannot give this start again.
        Recorder(folder, setup.run_id, keep_checkpoints=1).save(run.trainer.checkpoint())
        for name in ("source", "parent"):
            if (parent.folder / name).is_dir():
                shutil.copytree(parent.folder / name, folder / "parent" / name, symlinks=True)
        if run.trainer.best_weights:
            for file in parent.folder.path.glob("best.*safetensors"):
                shutil.copyfile(file, folder / file.name)
    summary = Summary(
        id=folder.path.name,
        **labels(setup.config),
        source_roots=[str(root) for root in run.sources.roots],
        seal=trust.seal(setup),
    )
    folder.write(summary)
    return setup


def fit_and_record(folder: RunFolder, run: ActiveRun, setup: Setup, observer: Observer | None) -> Result:
    trainer, engine, splits = run.trainer, run.trainer.engine, run.trainer.batches.splits
    recorder = Recorder(folder, setup.run_id, trainer.config.run.keep_checkpoints)
    advice = f"Continue it with: mnistlab resume {setup.run_id}"

    stops: list[BaseException] = []  # an observer stops a run by raising, as a search prunes a trial

    def emit(event: Event) -> None:
        recorder(event)
        try:
            if observer:
                call_observer(observer, event)
        except Exception as error:
            stops.append(error)
            raise

    with logging_to(folder), deferred_signals() as signals:
        try:
            folder.update(status="running", error=None, ended=None, guarantee=engine.guarantee)
            sizes = {name: len(splits[name].rows) for name in SPLITS if name in splits}
            log.info("%s", trainer.dataset.summary(sizes))
            for note in trainer.dataset.notes:
                log.info("  %s", note.shown())
            if is_joined():
                brief_followers(run)
            try:
                trainer.fit(emit, signals=signals)
            except Stopped as stop:
                raise Interrupted(signals[0], f"run {setup.run_id} {stop}\n{advice}") from None
            receipt = _finish(folder, run, setup)
        except BaseException as error:
            killed = isinstance(error, Interrupted | KeyboardInterrupt) or error in stops
            log.debug("the run stopped: %s", error, exc_info=not killed)
            with suppress(OSError):  # on a full disk; the free lock still shows that the run is over
                folder.update(
                    status="killed" if killed else "failed",
                    error=(str(error) or repr(error)).split("\n")[0],
                    ended=now(),
                )
            if isinstance(error, OSError):
                raise MnistlabError(f"run {setup.run_id} cannot be written: {error}\n{advice}") from error
            if isinstance(error, RankLost):
                raise RankLost(f"{error}\n{advice}") from error
            raise
    if setup.legacy and not trainer.built.is_builtin:
        log.warning(
            "releases before 0.3 trained or saved some models wrongly: check this run with verify-repro"
        )
    return Result(
        run_id=str(setup.run_id),
        run_dir=folder.path,
        fingerprint=receipt.fingerprint,
        guarantee=receipt.guarantee,
        native_because=receipt.native_because,
        dataset_digest=receipt.dataset.digest,
        epochs=trainer.history.epochs,
        best_epoch=trainer.history.best,
        parent_id=setup.parent.receipt.run_id if setup.parent else None,
        threads=engine.threads,
        seconds_by_operation=dict(engine.profile.seconds.most_common()) if engine.profile else {},
        also_in_train=trainer.dataset.also_in_train,
        sizes=receipt.dataset.sizes,
    )


def _finish(folder: RunFolder, run: ActiveRun, setup: Setup) -> Receipt:
    receipt = run.receipt(setup)
    run.trainer.weights().save(folder / "weights.safetensors")
    receipt.write(folder / "receipt.json")
    log.debug("finished with fingerprint %s (%s)", receipt.fingerprint, receipt.native_because or "portable")
    results = {
        "fingerprint": receipt.fingerprint,
        "guarantee": receipt.guarantee,
        "test_accuracy": receipt.test_accuracy,
    }
    folder.update(status="finished", ended=now(), epochs=receipt.epochs[-1]["epoch"], **results)
    return receipt

"""Using a finished run's model: loading it, and scoring it on a split."""

import logging
import math
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mnistlab.api.active_run import load_data, open_run
from mnistlab.api.model_lock import model_lock
from mnistlab.api.other_data import LAYOUT_KEYS, load_other, settings_for
from mnistlab.api.scores import Predictions, Scores, answers
from mnistlab.config.compose import plain_overrides
from mnistlab.data.images.drawings import Redraw
from mnistlab.data.load import image_names
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError, MnistlabError
from mnistlab.files import require_writable
from mnistlab.records.folder import RunName
from mnistlab.records.sources import find_sources
from mnistlab.records.stored_run import ADJUSTABLE, StoredRun
from mnistlab.sheets import write_sheet

if TYPE_CHECKING:
    from torch import nn

    from mnistlab.training.trainer import Trainer

log = logging.getLogger(__name__)

MOST_SCORES = 20_000_000  # images times classes, up to which AUC and top-k accuracy are given


# Quoted, so that `inspect.signature` works though torch is imported late.
def load_model(run: RunName = "latest", *, best: bool = False, trust_code: bool = False) -> "nn.Module":  # noqa: UP037
    """The plain torch model with the run's final or best weights, in evaluation mode."""
    return plain_model(StoredRun.open(run, trust_code), best)


@model_lock()
def plain_model(stored: StoredRun, best: bool = False) -> nn.Module:
    import torch

    from mnistlab.training.attributes import Attributes
    from mnistlab.training.components import Code, build, generators_restored

    spec, facts = stored.spec, stored.setup.dataset
    tensors, buffers, snapshot = stored.weights(best)
    sources = find_sources(spec.config.model_dump(by_alias=True), spec.roots)
    with sources.importable(), generators_restored():
        code = Code(sources.packages, sources.libraries, spec.legacy)
        built = build(spec.config, tuple(facts.image_shape), len(facts.classes), code)
        if snapshot:
            attributes = Attributes(built, torch.device("cpu"))
            built.model.eval()
            attributes.restore(snapshot)
        built.load_weights(buffers | tensors)
        return built.model if snapshot else built.model.eval()


def evaluate(
    run: RunName = "latest",
    *overrides: str,
    dataset: str | PathLike[str] | None = None,
    split: str = "test",
    best: bool = False,
    redraw: Redraw = "auto",
    top_k: int = 5,
    predictions: str | PathLike[str] | None = None,
    trust_code: bool = False,
    progress: Progress | None = None,
) -> Scores:
    """Score a run's final or best weights on a split of its own dataset, or of another with its classes.

    Another dataset's images are redrawn as `predict` redraws them, and its `split` may be "all".
    `predictions` names a CSV file, which gets a row for each image.
    """
    if not (isinstance(top_k, int) and top_k >= 1):
        raise InputError(f"top-k accuracy needs a k of at least 1, not {top_k!r}")
    if predictions is not None:
        require_writable(Path(predictions))
    stored = StoredRun.open(run, trust_code)
    changes = plain_overrides(overrides, ADJUSTABLE if dataset is None else (*ADJUSTABLE, *LAYOUT_KEYS))
    found = predict_split(stored, split, best, dataset, changes, progress, MOST_SCORES, redraw)
    if predictions is not None:
        write_sheet(Path(predictions), found.rows())
    return replace(found.scores(), **found.metrics(top_k))


@model_lock()
def predict_split(
    run: StoredRun,
    split: str = "test",
    best: bool = False,
    dataset: str | PathLike[str] | None = None,
    changes: dict[str, Any] | None = None,
    progress: Progress | None = None,
    most_scores: float = math.inf,
    redraw: Redraw = "auto",
) -> Predictions:
    import torch

    facts, weights = run.setup.dataset, run.weights(best)
    fixed: dict[str, Any] = {"dataset.mean": facts.mean, "dataset.std": facts.std}
    if (
        getattr(torch.accelerator.current_accelerator(True), "type", None)
        != run.setup.config["device"]["name"]
    ):
        fixed |= {"device.name": "cpu", "device.id": 0}
    scored = split
    if dataset is not None:
        fixed |= settings_for(fspath(dataset), facts, run.spec.config.dataset.crops)
        if split == "all":
            fixed["dataset.test"], scored = 0, "train"
    spec = run.spec.changed(fixed | (changes or {}))
    if dataset is None:
        run.require_data(data := load_data(spec.config, progress))
    else:
        data = load_other(run, spec.config, redraw, progress)
    with open_run(spec, data) as active:
        trainer = active.trainer
        if run.receipt.engine == "general":
            trainer.engine.go_general()
        trainer.load_weights(weights, run.receipt.guarantee, run.receipt.is_native)
        splits = trainer.batches.splits
        if scored not in splits:
            raise InputError(f"{data.name} has no split '{split}'\nChoose from: {', '.join(splits)}")
        keep_logits = len(splits[scored].rows) * len(facts.classes) <= most_scores
        loss, accuracy, batches = trainer.evaluate(splits[scored], lambda each: answers(each, keep_logits))
        was_scored = dataset is None and split != "train"
        if was_scored:
            _require_recorded_scores(run, best, split, trainer, loss, accuracy)
    if not (was_scored or trainer.built.is_builtin):
        _check_on_own_data(run, best, changes if dataset is None else None, progress)
    if seen := data.also_in_train.get(scored):
        log.warning(
            "%s of the %s scored images were trained on", f"{seen:,}", f"{len(splits[scored].rows):,}"
        )
    whole = map(np.concatenate, zip(*batches, strict=True))
    names = partial(image_names, spec.config.dataset, scored if scored in data.splits else "train")
    return Predictions(run.receipt, data.name, split, splits[scored], names, loss, *whole)


def _require_recorded_scores(
    run: StoredRun, best: bool, split: str, trainer: Trainer, loss: float, accuracy: float
) -> None:
    """The weights' digest does not cover what a model reads from a file, or what could not be saved."""
    epoch, config = run.epoch(best), run.receipt.config
    then = epoch[f"{split}_loss"], epoch[f"{split}_accuracy"]
    if run.receipt.guarantee == "portable" and trainer.engine.name == "fast":
        margin = slip = 0.0
    else:  # other versions and threads round otherwise, and 16 bits or a GPU far more so
        margin = 1e-3 if (config["precision"], config["device"]["name"]) == ("float32", "cpu") else 0.05
        slip = margin + 1 / len(trainer.batches.splits[split].rows)
    same_loss = math.isclose(loss, then[0], rel_tol=margin, abs_tol=margin / 10)
    if not same_loss and run.setup.legacy and list(trainer.built.loss.parameters()):
        log.warning(
            "run %s did not keep its loss's parameters, so only its accuracy is right", run.setup.run_id
        )
        same_loss = True
    if not (same_loss and abs(accuracy - then[1]) <= slip):
        raise MnistlabError(
            f"the model, built again, is not the one that run {run.setup.run_id} trained: "
            f"its {split} accuracy is {accuracy:.4f} and its loss {loss:.6g}, "
            f"where the run recorded {then[1]:.4f} and {then[0]:.6g}\n"
            "It may read a file that has changed, or use the clock or a generator of its own. "
            "Keep such values in a buffer, and train again"
        )


def _check_on_own_data(
    run: StoredRun, best: bool, changes: dict[str, Any] | None, progress: Progress | None
) -> None:
    if not (scored := [split for split in ("test", "validation") if split in run.setup.dataset.sizes]):
        return
    try:
        predict_split(run, scored[0], best, changes=changes, progress=progress, most_scores=0)
    except InputError as error:
        log.warning("the model could not be held against its recorded score: %s", str(error).splitlines()[0])

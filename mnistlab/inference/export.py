"""Turning a finished run into one ONNX file, which is kept only if it predicts as the run does."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

import numpy as np

from mnistlab.api.active_run import load_data
from mnistlab.api.evaluate import plain_model, predict_split
from mnistlab.api.model_lock import model_lock
from mnistlab.api.scores import Predictions
from mnistlab.config.compose import plain_overrides
from mnistlab.data.batches import training_sample
from mnistlab.data.dataset import Images, Integers
from mnistlab.data.images.drawings import Style
from mnistlab.data.pixels import resize
from mnistlab.data.progress import Progress, silent
from mnistlab.errors import InputError, MnistlabError
from mnistlab.files import replacing, require_writable
from mnistlab.inference import require_extra
from mnistlab.inference.card import Card
from mnistlab.inference.runner import Runner
from mnistlab.records.folder import RunName
from mnistlab.records.stored_run import ADJUSTABLE, StoredRun

TOLERANCE = 1e-3  # of the largest logit; adding in another order moves them by about 1e-6
TIMED_BATCHES = 7
# The file computes in float32 wherever the run was trained, so that is what it is held against.
REFERENCE = {"precision": "float32", "device.name": "cpu", "device.id": 0}


@dataclass(frozen=True)
class Variant:
    precision: str
    accuracy: float
    bytes: int
    images_per_s: float  # on this machine's CPU


@dataclass(frozen=True)
class Exported:
    path: Path
    run_id: str
    fingerprint: str
    input: str
    output: str
    checked_images: int
    largest_difference: float  # between the run's logits and those of the float32 graph
    variants: list[Variant]  # the last is the one in the file
    split: str  # that was checked: train if the run has no test split
    model_uri: str | None = None


@model_lock()
def export(
    run: RunName = "latest",
    output: str | PathLike[str] | None = None,
    *overrides: str,
    int8: bool = False,
    max_accuracy_loss: float = 0.5,
    best: bool = False,
    mlflow: bool = False,
    trust_code: bool = False,
    progress: Progress = silent,
) -> Exported:
    """Write the run's model as ONNX. With `mlflow`, also log the file as an MLflow model.

    `max_accuracy_loss` is how many points of test accuracy `int8` may cost.
    """
    stored = StoredRun.open(run, trust_code)
    path = Path(output or f"{stored.folder.path.name}{'-best' * best}{'-int8' * int8}.onnx")
    _check_destination(path)
    require_extra("onnxruntime", "onnx", "onnxscript")
    from mnistlab.inference.graph import stamped, to_onnx
    from mnistlab.inference.quantise import quantise

    changes = REFERENCE | plain_overrides(overrides, ADJUSTABLE)
    split = "test" if "test" in stored.setup.dataset.sizes else "train"
    expected = predict_split(stored, split, best, changes=changes, progress=progress)
    if not np.isfinite(expected.logits).all():
        raise InputError(
            f"run {stored.setup.run_id} predicts NaN or infinity\nTrain with a lower learning rate"
        )
    sample = training_sample(load_data(stored.spec.changed(changes).config, progress).train.images)
    card = _card(stored, best, sample)

    with replacing(path) as draft:
        progress("converting to ONNX", 0, 1)
        model = plain_model(stored, best)
        draft.write_bytes(stamped(to_onnx(model, card), card))
        progress("converting to ONNX", 1, 1)
        with Runner(draft) as runner:
            logits, floating = _measure(runner, draft, card, expected)
            difference, variants = _check(runner, card, logits, expected), [floating]
        if int8:
            card = replace(card, precision="int8")
            draft.write_bytes(stamped(quantise(draft, _batches(sample, np.arange(len(sample)), card)), card))
            with Runner(draft) as runner:
                variants.append(_measure(runner, draft, card, expected)[1])
            _check_loss(floating, variants[1], max_accuracy_loss)

    ports = str(runner.inputs[0]), str(runner.outputs[0])
    exported = Exported(path, card.run_id, card.fingerprint, *ports, len(logits), difference, variants, split)
    if not mlflow:
        return exported
    from mnistlab.inference.logged_model import log_model

    return replace(exported, model_uri=log_model(path, runner, card, stored.folder))


def _check_destination(path: Path) -> None:
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path} is not the name of an .onnx file\nWrite it as -o model.onnx")
    require_writable(path)


def _card(run: StoredRun, best: bool, sample: Images) -> Card:
    return Card(
        run_id=str(run.receipt.run_id),
        fingerprint=run.receipt.fingerprint,
        weights="best" if best else "final",
        precision="float32",
        drawing_style=Style.of(sample),
        crop=run.spec.config.dataset.crops,
        pixel_range=run.receipt.dataset.pixel_range,
        **run.receipt.dataset.model_dump(include={"classes", "image_shape", "input_size", "mean", "std"}),
    )


def _batches(images: Images, rows: Integers, card: Card) -> Iterator[Images]:
    for first in range(0, len(rows), card.batch_size):
        yield resize(images[rows[first : first + card.batch_size]], card.size)


def _measure(runner: Runner, file: Path, card: Card, expected: Predictions) -> tuple[np.ndarray, Variant]:
    images, labels, rows = expected.subset
    logits = np.concatenate([runner.run(batch) for batch in _batches(images, rows, card)])
    accuracy = float(np.mean(logits.argmax(axis=1) == labels[rows]))
    batch, seconds = next(_batches(images, rows, card)), []
    for _ in range(TIMED_BATCHES):
        began = time.perf_counter()
        runner.run(batch)
        seconds.append(time.perf_counter() - began)
    return logits, Variant(
        card.precision, accuracy, file.stat().st_size, len(batch) / statistics.median(seconds)
    )


def _check(runner: Runner, card: Card, logits: np.ndarray, expected: Predictions) -> float:
    """The largest difference from the run's own logits, in batches and for an image alone."""
    alone = runner.run(next(_batches(expected.subset.images, expected.subset.rows[:1], card)))
    difference = float(np.abs(np.concatenate([logits - expected.logits, alone - expected.logits[:1]])).max())
    if not difference <= TOLERANCE * max(1, np.abs(expected.logits).max()):
        raise MnistlabError(
            f"the file differs from run {card.run_id} by {difference:.3g} in a logit, so it was not kept\n"
            "In evaluation, forward must not be random, keep state or mix the images of a batch"
        )
    return difference


def _check_loss(floating: Variant, quantised: Variant, limit: float) -> None:
    if not (loss := round(100 * (floating.accuracy - quantised.accuracy), 6)) <= limit:
        raise MnistlabError(
            f"int8 loses {loss:.2f} points of test accuracy "
            f"({floating.accuracy:.4f} to {quantised.accuracy:.4f}), "
            f"past the limit of {limit:g}, so it was not kept\nLeave out --int8, or raise --max-accuracy-loss"
        )

"""Classifying images with an exported model, or with a run."""

import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import loky
import numpy as np

from mnistlab import __version__
from mnistlab.data.cache import entry_path
from mnistlab.data.contents import Part
from mnistlab.data.dataset import Images
from mnistlab.data.images.drawings import Redraw, Redrawing
from mnistlab.data.images.walk import IMAGE_SUFFIXES
from mnistlab.data.pixels import conform, resize, to_channels
from mnistlab.data.progress import Progress, silent
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError
from mnistlab.inference.card import Card
from mnistlab.inference.inputs import Failure, Given, decoded, find_images
from mnistlab.inference.runner import Runner
from mnistlab.probabilities import probabilities

log = logging.getLogger(__name__)

BATCH_BYTES = 1 << 25  # of decoded files, before they are shrunk
BATCHES_AHEAD = 4


@dataclass(frozen=True)
class Prediction:
    path: str
    classes: list[str]  # the likeliest first
    probabilities: list[float]
    redrawn: bool


@dataclass(frozen=True)
class Classified:
    run_id: str
    device: str
    predictions: list[Prediction]
    failures: list[Failure]


class Pending(NamedTuple):
    paths: list[str]
    redrawn: list[bool]
    logits: Future[np.ndarray]


def predict(
    model: str | os.PathLike[str],
    *images: Given,
    top: int = 3,
    redraw: Redraw = "auto",
    devices: Sequence[str] = ("cpu",),
    trust_code: bool = False,
    progress: Progress = silent,
    **keys: Any,
) -> Classified:
    """The `top` classes of each image, in order. `model` is a file or a run.

    `images` are image files, folders of them, tables, array files or arrays. `keys` are the `dataset.` keys
    that say how to read those.

    If the model was trained on marks on a plain backdrop, `redraw="auto"` restyles the images that look
    unlike those. Files that cannot be read are listed in `failures`.
    """
    if top < 1:
        raise InputError(f"top is {top}\nUse 1 or more")
    if os.fspath(model).lower().endswith(IMAGE_SUFFIXES):
        raise InputError(
            f"{model} is an image, not a model\nName the model first, as in: mnistlab predict latest IMAGE"
        )
    failures: list[Failure] = []
    if keys:
        from mnistlab.config.schema import parse_data_keys

        keys = parse_data_keys(keys)
    reading = Reading.of(keys, progress)
    is_file = Path(model).suffix.lower() == ".onnx" or Path(model).is_file()
    file = Path(model) if is_file else _exported(model, trust_code, progress)

    predictions: list[Prediction] = []
    # Two batches side by side waste less than one whose threads wait on a core that is busy decoding.
    threads = max(1, loky.cpu_count() // 2)
    with Runner(file, devices, workers=2, queue_size=BATCHES_AHEAD, threads=threads) as runner:
        card = Card.read(runner.metadata, file)
        redrawing = Redrawing.of(card.drawing_style, redraw, model)
        parts = find_images(images, card.image_shape, reading, failures)
        # This thread decodes the next batch while the runner's works on the last.
        pending: deque[Pending] = deque()
        for named in _in_batches(parts, card, reading, failures):
            pixels, redrawn = _prepared([image for _, image in named], card, redrawing)
            pending.append(Pending([path for path, _ in named], redrawn, runner.run_async(pixels)))
            if len(pending) == BATCHES_AHEAD:
                predictions += _ranked(pending.popleft(), card, top)
        for batch in pending:
            predictions += _ranked(batch, card, top)
    return Classified(card.run_id, runner.device, predictions, failures)


def _exported(run: str | os.PathLike[str], trust_code: bool, progress: Progress) -> Path:
    """Kept in the private cache: a file in a run's folder could be anyone's."""
    from mnistlab.records.folder import find_run

    folder = find_run(run).finished()
    file = Path(f"{entry_path('model', (folder / 'receipt.json').read_bytes(), __version__)}.onnx")
    if not file.exists():
        log.info("exporting run %s, which is needed only once", folder.path.name)
        from mnistlab.inference.export import export

        export(folder.path, file, trust_code=trust_code, progress=progress)
    return file


def _in_batches(
    parts: list[Part], card: Card, reading: Reading, failures: list[Failure]
) -> Iterator[list[tuple[str, Images]]]:
    batch, held, most = [], 0, card.batch_size
    total = sum(len(part.images) for part in parts)
    for done, found in enumerate(decoded(parts, reading.pixel_range or card.pixel_range), 1):
        if isinstance(found, Failure):
            failures.append(found)
        else:
            name, image = found
            # Grey first, as `conform` would: redrawing then need not convert a large photo again.
            batch.append((name, to_channels(image[None], 1)[0] if card.image_shape[2] == 1 else image))
            held += image.size
        if len(batch) == most or held > BATCH_BYTES or done == total:
            if total > most:
                reading.progress("classifying images", done, total)
            if batch:
                yield batch
            batch, held = [], 0


def _prepared(images: list[Images], card: Card, redrawing: Redrawing | None) -> tuple[Images, list[bool]]:
    """The model's input, made in the steps that training took, and which images were redrawn."""
    height, width, channels = card.image_shape
    pixels = np.concatenate([conform(image[None], (height, width), channels, card.crop) for image in images])
    pixels, redrawn = redrawing.apply(images, pixels) if redrawing else (pixels, [False] * len(images))
    return resize(pixels, card.size), redrawn


def _ranked(batch: Pending, card: Card, top: int) -> list[Prediction]:
    logits = batch.logits.result()
    # A user's model may have more outputs than the data has classes.
    order = np.argsort(-logits[:, : len(card.classes)], axis=1, kind="stable")[:, :top]
    names, shares = (
        np.array(card.classes, object)[order],
        np.take_along_axis(probabilities(logits), order, axis=1),
    )
    return list(map(Prediction, batch.paths, names.tolist(), shares.tolist(), batch.redrawn, strict=True))

"""A dataset that a run was not trained on, made ready for its model as `predict` would."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from mnistlab.config.schema import Config
from mnistlab.data.dataset import Dataset, Split, count_also_in
from mnistlab.data.images.drawings import Redraw, Redrawing, Style
from mnistlab.data.load import load_configured
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError, MnistlabError
from mnistlab.records.receipt import DataFacts
from mnistlab.records.stored_run import StoredRun

log = logging.getLogger(__name__)

# These describe a source's files, so the run's do not carry over.
LAYOUT = (
    "image_root",
    "test",
    "labels",
    "image_column",
    "label_column",
    "encoding",
    "channel_order",
    "transposed",
)
LAYOUT_KEYS = tuple(f"dataset.{key}" for key in (*LAYOUT, "rules"))


def settings_for(source: str, facts: DataFacts, crops: bool) -> dict[str, Any]:
    """The changes to a run's config that point it at `source`."""
    height, width, channels = facts.image_shape
    keys = dict.fromkeys(LAYOUT) | {"source": source, "validation": 0, "pixel_range": facts.pixel_range}
    keys |= {
        "size": [height, width],
        "fit": "crop" if crops else None,
        "channels": channels,
        "folds": None,
        "fold": 0,
    }
    return {f"dataset.{key}": value for key, value in keys.items()} | {"trainer.patience": None}


def load_other(run: StoredRun, config: Config, redraw: Redraw, progress: Progress | None) -> Dataset:
    """Its `also_in_train` counts the images that the run was trained on."""
    from mnistlab.data.batches import training_sample  # brings in Numba

    own = _own_data(run, progress)
    style = Style.of(training_sample(own.train.images)) if own and redraw != "never" else None
    data = load_configured(config.dataset, progress, redrawing=Redrawing.of(style, redraw, run.setup.run_id))
    for note in data.notes:
        log.info("%s", note.shown())
    overlap = count_also_in(own.train.images, data.splits) if own else {}
    return replace(_relabelled(data, run.setup.dataset.classes), also_in_train=overlap)


def _own_data(run: StoredRun, progress: Progress | None) -> Dataset | None:
    try:
        run.require_data(data := load_configured(run.spec.config.dataset, progress))
    except MnistlabError as error:
        cause = str(error).splitlines()[0]
        log.warning("without the run's own data, no image is redrawn or known as trained on: %s", cause)
        return None
    return data


def _relabelled(data: Dataset, classes: list[str]) -> Dataset:
    """Classes are matched by name, as another dataset may lack some or order them otherwise."""
    known = {name: number for number, name in enumerate(classes)}
    if strangers := [name for name in data.classes if name not in known]:
        raise InputError(f"{data.name} has classes that the model does not know: {', '.join(strangers[:10])}")
    numbers = np.array([known[name] for name in data.classes])
    splits: dict[str, Any] = {
        name: Split(split.images, numbers[split.labels]) for name, split in data.splits.items()
    }
    return replace(data, classes=tuple(classes), **splits)

"""What the page shows of one run."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mnistlab.api.evaluate import plain_model, predict_split
from mnistlab.api.model_lock import model_lock
from mnistlab.api.scores import Predictions, Scores
from mnistlab.config.tree import flatten
from mnistlab.errors import MnistlabError, OutOfMemory
from mnistlab.records.consistency import NOT_IN_RECEIPTS
from mnistlab.records.folder import RunFolder, Summary
from mnistlab.records.receipt import Receipt, Setup
from mnistlab.records.stored_run import StoredRun, require_model
from mnistlab.records.verdicts import facts

if TYPE_CHECKING:
    from mnistlab.report.graph import GraphNode

log = logging.getLogger(__name__)

MISTAKES = 24


class Mistake(NamedTuple):
    image: np.ndarray
    row: int  # in the test split
    true: str
    predicted: str
    confidence: float


@dataclass
class ReportedRun:
    summary: Summary
    setup: Setup
    settings: dict[str, Any]
    metrics: list[dict[str, Any]]
    layers: dict[str, dict[str, list[float]]]  # by tensor and statistic, over time
    graph: list[GraphNode] = field(default_factory=list)
    scores: Scores | None = None
    mistakes: list[Mistake] = field(default_factory=list)

    @property
    def receipt(self) -> Receipt | None:
        return self.setup if isinstance(self.setup, Receipt) else None

    @property
    def title(self) -> str:
        return self.summary.name or f"{self.summary.model} on {self.summary.dataset}"

    def curve(self, key: str) -> tuple[list[int], list[float]]:
        records = [record for record in self.metrics if key in record]
        return [record["step"] for record in records], [record[key] for record in records]


@model_lock()
def gather(folder: RunFolder, trust_code: bool) -> ReportedRun:
    """What needs the model or the data is left out, with a warning, where they are not to be had."""
    summary = require_model(folder).summary()
    finished = summary.status == "finished"
    setup = (run := StoredRun.read(folder, finished)).setup
    settings = {key: _without_folders(value) for key, value in flatten(setup.config).items()}
    metrics = list(folder.metrics().read())
    if isinstance(setup, Receipt):  # which is what a reader can check
        summary = summary if summary.verdict else replace(summary, **facts(dict(setup)))
        metrics = _as_in_receipt(metrics, setup)
    shown = ReportedRun(summary, setup, settings, metrics, _layer_series(folder))
    if finished:
        from mnistlab.report.graph import trace  # brings in torch

        try:
            run.admit(trust_code)
            shown.graph = trace(plain_model(run), setup.dataset.image_shape[2], setup.dataset.input_size)
            predictions = predict_split(run, most_scores=0)
            shown.scores, shown.mistakes = predictions.scores(), _mistakes(predictions)
        except OutOfMemory:
            raise
        except MnistlabError as error:
            log.warning("the report leaves out the predictions of run %s: %s", summary.id, error)
    return shown


def _as_in_receipt(logged: list[dict[str, Any]], receipt: Receipt) -> list[dict[str, Any]]:
    parent = receipt.parent
    first = len(parent.receipt.digests) if parent and parent.relation == "continued" else 0
    batches = [entry for entry in logged if set(entry) <= set(NOT_IN_RECEIPTS)]
    return batches + [epoch for epoch in receipt.epochs if epoch["step"] > first]


def _without_folders(value: Any) -> Any:
    """The page gets passed on, and an absolute path tells who made it."""
    for path in (PurePosixPath(value), PureWindowsPath(value)) if isinstance(value, str) else ():
        if path.is_absolute():
            return f"…/{path.name}"
    return [_without_folders(item) for item in value] if isinstance(value, list) else value


def _layer_series(folder: RunFolder) -> dict[str, dict[str, list[float]]]:
    series: dict[str, dict[str, list[float]]] = {}
    for record in folder.layers().read():
        for name, statistics in record.get("layers", {}).items():
            for statistic, value in statistics.items():
                series.setdefault(name, {}).setdefault(statistic, []).append(value)
    return series


def _mistakes(predictions: Predictions) -> list[Mistake]:
    images, labels, rows = predictions.subset
    chosen, confidence = predictions.chosen, predictions.confidence
    names = predictions.receipt.dataset.classes
    names = [*names, *(f"output {i}" for i in range(len(names), predictions.logits.shape[1]))]
    wrong = np.flatnonzero(chosen != labels[rows])
    return [
        Mistake(images[rows[i]], int(rows[i]), names[labels[rows[i]]], names[chosen[i]], float(confidence[i]))
        for i in wrong[np.argsort(-confidence[wrong], kind="stable")[:MISTAKES]]
    ]

"""A model's predictions on a split, and how they score."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mnistlab.probabilities import probabilities
from mnistlab.records.receipt import Receipt

if TYPE_CHECKING:
    from mnistlab.data.batches import Subset

MOST_IN_MATRIX = 2000


@dataclass(frozen=True)
class Scores:
    run_id: str
    dataset: str
    split: str
    count: int
    loss: float
    accuracy: float
    classes: list[dict[str, Any]]  # name, count, recall, precision
    confusion: list[list[int]] | None  # [true][predicted], up to MOST_IN_MATRIX classes
    confusion_cells: list[tuple[int, int, int]]  # true, predicted and count, of each cell that is not 0
    balanced_accuracy: float | None = None
    macro_f1: float | None = None
    auc: float | None = None
    top_k: int | None = None
    top_k_accuracy: float | None = None


def answers(logits: np.ndarray, keep_logits: bool) -> tuple[np.ndarray, ...]:
    """The last three fields of Predictions, for one batch."""
    confidence = probabilities(logits).max(axis=1)
    return logits.argmax(axis=1), confidence, logits if keep_logits else logits[:0].copy()


@dataclass(frozen=True)
class Predictions:
    receipt: Receipt
    dataset: str
    split: str
    subset: Subset
    names: Callable[[], list[str]]  # of the images that the subset's rows count
    loss: float
    chosen: np.ndarray
    confidence: np.ndarray
    logits: np.ndarray  # without rows unless they were asked for: they take images times classes

    def metrics(self, top_k: int) -> dict[str, Any]:
        """The last fields of Scores."""
        from mnistlab.training import metrics

        labels = self.subset.labels[self.subset.rows]
        found: dict[str, Any] = {"top_k": top_k, "macro_f1": metrics.macro_f1(labels, self.chosen)}
        found["balanced_accuracy"] = metrics.balanced_accuracy(labels, self.chosen)
        if len(self.logits) and not np.isnan(self.logits).any():
            found["auc"] = metrics.auc(labels, self.logits)
            found["top_k_accuracy"] = metrics.top_k_accuracy(labels, self.logits, top_k)
        return found

    def rows(self) -> Iterator[list[object]]:
        """A header, and a row for each image. Each class's probability is there if the scores were kept."""
        classes, names = self.receipt.dataset.classes, self.names()
        shares = (
            probabilities(self.logits)[:, : len(classes)]
            if len(self.logits)
            else np.empty((len(self.chosen), 0))
        )
        yield [
            "image",
            "label",
            "predicted",
            "confidence",
            *(f"p({name})" for name in classes[: shares.shape[1]]),
        ]
        for row, chosen, confidence, each in zip(
            self.subset.rows, self.chosen, self.confidence, shares, strict=True
        ):
            predicted = classes[chosen] if chosen < len(classes) else str(chosen)
            figures = [float(f"{share:.6g}") for share in (confidence, *each)]
            yield [names[row], classes[self.subset.labels[row]], predicted, *figures]

    def scores(self) -> Scores:
        names, labels = self.receipt.dataset.classes, self.subset.labels[self.subset.rows]
        right = labels[labels == self.chosen]
        tallies = (np.bincount(each, minlength=len(names)).tolist() for each in (right, labels, self.chosen))
        classes = [
            {"name": name, "count": count, "recall": _share(hits, count), "precision": _share(hits, chosen)}
            for name, hits, count, chosen in zip(names, *tallies, strict=False)
        ]
        pairs = Counter(zip(labels.tolist(), self.chosen.tolist(), strict=True))
        cells = [(*pair, count) for pair, count in sorted(pairs.items()) if pair[1] < len(names)]
        matrix = tallied(cells, len(names)).tolist() if len(names) <= MOST_IN_MATRIX else None
        facts = (str(self.receipt.run_id), self.dataset, self.split, len(labels), self.loss)
        return Scores(*facts, len(right) / len(labels), classes, matrix, cells)


def tallied(cells: list[tuple[int, int, int]], classes: int, merged: int = 1) -> np.ndarray:
    """The confusion matrix, with `merged` classes to a row and a column."""
    matrix = np.zeros([-(-classes // merged)] * 2, np.int64)
    for true, predicted, count in cells:
        matrix[true // merged, predicted // merged] += count
    return matrix


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None

"""Metrics beyond accuracy, from scikit-learn. Means are over the classes that the split has."""

import statistics

import numpy as np

from mnistlab.data.dataset import Integers
from mnistlab.numerics.kernels import rows
from mnistlab.numerics.kernels.strided import in_rows
from mnistlab.numerics.runtime.buffers import Array
from mnistlab.probabilities import are_probabilities

DIGITS = 10  # they go into receipts, and NumPy does not promise the order of its sums


def balanced_accuracy(labels: Integers, chosen: Integers) -> float:
    from sklearn.metrics import recall_score

    return round(float(recall_score(labels, chosen, labels=np.unique(labels), average="macro")), DIGITS)


def macro_f1(labels: Integers, chosen: Integers) -> float:
    from sklearn.metrics import f1_score

    return round(float(f1_score(labels, chosen, labels=np.unique(labels), average="macro")), DIGITS)


def auc(labels: Integers, scores: Array) -> float | None:
    """Of each class against the rest, ranked by portable log-probabilities. One class alone has none."""
    from sklearn.metrics import roc_auc_score

    if len(present := np.unique(labels)) < 2:
        return None
    if not are_probabilities(scores):
        scores = rows.softmax(in_rows(scores), scores.shape[1], logarithm=True).reshape(scores.shape)
    scores = np.maximum(scores, np.finfo(np.float32).min)  # a class that is ruled out
    return round(statistics.fmean(roc_auc_score(labels == each, scores[:, each]) for each in present), DIGITS)


def top_k_accuracy(labels: Integers, scores: Array, k: int) -> float:
    from sklearn.metrics import top_k_accuracy_score

    if k >= scores.shape[1]:
        return 1.0
    if k == 1:  # for two classes scikit-learn wants one column
        return float(np.mean(scores.argmax(axis=1) == labels))
    scores = np.maximum(scores, np.finfo(np.float32).min)
    return round(float(top_k_accuracy_score(labels, scores, k=k, labels=np.arange(scores.shape[1]))), DIGITS)


def measure(name: str, labels: Integers, scores: Array) -> float:
    """One that `trainer.select` may name."""
    if name == "auc":
        return 0.5 if (area := auc(labels, scores)) is None else area
    if name == "top_5_accuracy":
        return top_k_accuracy(labels, scores, 5)
    return {"balanced_accuracy": balanced_accuracy, "macro_f1": macro_f1}[name](labels, scores.argmax(axis=1))

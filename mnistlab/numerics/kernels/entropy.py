"""Cross-entropy and its gradient in one pass, in float64 from the logits on."""

import numpy as np

from mnistlab.numerics.kernels.elementary import exp, log
from mnistlab.numerics.runtime.buffers import Array, allocate
from mnistlab.numerics.runtime.jit import Floats, Ints
from mnistlab.numerics.runtime.threads import Kernel, require

SPAN = 4096  # logits in a task


@Kernel
def _cross_entropy(
    task: int, each: int, logits: Floats, labels: Ints, smoothing: float, losses: Floats, slopes: Floats
) -> None:
    classes = len(logits) // len(labels)
    first, end = task * each, min((task + 1) * each, len(labels))
    for i in range(first, end):
        row, shifted = logits[i * classes : (i + 1) * classes], slopes[i * classes : (i + 1) * classes]
        top = row[0]
        for c in range(classes):
            top = row[c] if row[c] > top else top
        for c in range(classes):
            shifted[c] = row[c] - top
        level = 0.0
        if smoothing:
            for c in range(classes):
                level += shifted[c]
        losses[i] = -(1 - smoothing) * shifted[labels[i]] - smoothing * level / classes
    for at in range(np.uint64(first * classes), np.uint64(end * classes)):  # one long loop vectorises
        slopes[at] = exp(np.float64(slopes[at]))
    for i in range(first, end):
        row, total = slopes[i * classes : (i + 1) * classes], 0.0
        for c in range(classes):
            total += row[c]
        losses[i] += log(total)
        for c in range(classes):
            row[c] = row[c] * (1 / total) - (smoothing / classes + (1 - smoothing) * (c == labels[i]))


def cross_entropy(logits: Array, labels: Ints, smoothing: float) -> tuple[Array, Array]:
    """Each sample's loss, and its slope by each logit."""
    classes = len(logits) // len(labels)
    require(len(logits) == classes * len(labels), "cross-entropy")
    if np.maximum.reduce(labels.view(np.uint64)) >= classes:
        raise ValueError(f"a label lies outside the model's {classes} outputs")
    losses, slopes, each = allocate(len(labels)), allocate(len(logits)), max(1, SPAN // classes)
    _cross_entropy(-(-len(labels) // each), each, logits, labels, smoothing, losses, slopes)
    return losses, slopes

"""What a forward pass gives, on any engine."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mnistlab.errors import InputError
from mnistlab.numerics.fast.tape import Node
from mnistlab.numerics.runtime.buffers import Array
from mnistlab.training.events import Metrics


class Output:
    """Its numbers may still be on their way, and are waited for when they are asked for."""

    def __init__(
        self,
        scores: Node | Tensor,
        loss: Node | Tensor,
        labels: NDArray[np.int64],
        metrics: Metrics | None = None,
    ) -> None:
        if len(scores.shape) != 2 or scores.shape[0] != len(labels):
            raise InputError(f"the model gave scores of shape {list(scores.shape)}, not [batch, classes]")
        if loss.shape:
            raise InputError(f"the loss has shape {list(loss.shape)}; it must be the mean over the batch")
        self.raw_scores, self.raw_loss, self.labels = scores, loss, labels
        self.metrics = metrics or {}  # those that a step of the user's own returned

    @cached_property
    def scores(self) -> Array:
        raw = self.raw_scores
        return raw.value.copy() if isinstance(raw, Node) else raw.detach().float().cpu().numpy()

    @cached_property
    def loss(self) -> float:
        return (self.raw_loss.value if isinstance(self.raw_loss, Node) else self.raw_loss).item()

    @property
    def correct(self) -> int:
        return int(np.count_nonzero(self.scores.argmax(axis=1) == self.labels))

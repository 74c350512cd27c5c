"""What a pass computes: the loss of the model's scores, or whatever a training step of one's own returns."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor

from mnistlab.data.batches import Batch
from mnistlab.errors import InputError
from mnistlab.training.components import Built
from mnistlab.training.events import Metrics

Send = Callable[[Any], Tensor]  # from NumPy to the model's device


class TrainingBatch:
    """A batch as a training step sees it."""

    def __init__(self, built: Built, batch: Batch, images: Tensor, labels: Tensor, send: Send) -> None:
        self.images, self.labels = images, labels
        self._loss, self._batch, self._send = built.loss, batch, send

    @cached_property
    def pixels(self) -> Tensor:
        """The images as bytes."""
        return self._send(self._batch.pixels()).permute(0, 3, 1, 2).contiguous()

    def normalise(self, pixels: Tensor) -> Tensor:
        """From bytes to what the model takes."""
        channels = len(self._batch.prepare.mean)
        scale, shift = (
            self._send(each[:channels]).view(-1, 1, 1) for each in self._batch.prepare.scale_and_shift
        )
        return pixels.float() * scale + shift

    def loss(self, scores: Tensor) -> Tensor:
        """The configured one, with each image's second label if images were mixed."""
        loss, (partners, share) = self._loss(scores, self.labels), self._batch.mixture
        return (
            loss
            if partners is None
            else loss * share + self._loss(scores, self._send(partners)) * (1 - share)
        )


Objective = Callable[[TrainingBatch], tuple[Tensor, Tensor, Metrics]]


@contextmanager
def objective_of(built: Built, learn: bool, number: int) -> Iterator[Objective]:
    """A function from the batch to its scores, its loss and any further metrics."""

    def usual(batch: TrainingBatch) -> tuple[Tensor, Tensor, Metrics]:
        return (scores := require_tensor(built.model(batch.images))), batch.loss(scores), {}

    def own(batch: TrainingBatch) -> tuple[Tensor, Tensor, Metrics]:
        assert built.step
        loss, metrics = _unpacked(built.step(built.model, batch, number))
        if not outputs:
            raise InputError("the step never called model(...), whose scores give the training accuracy")
        return require_tensor(outputs[0])[: len(batch.labels)], loss, metrics

    if built.step is None or not learn:
        yield usual
        return
    outputs: list[Any] = []
    with built.model.register_forward_hook(lambda _model, _inputs, output: outputs.append(output)):
        yield own


def _unpacked(result: Any) -> tuple[Tensor, Metrics]:
    match result:
        case Tensor():
            return result, {}
        case (Tensor() as loss, dict(metrics)):
            for name in metrics:
                if not re.fullmatch(r"[A-Za-z]\w{0,99}", str(name)) or name in ("loss", "accuracy"):
                    raise InputError(
                        f"the step's metric {name!r:.60} needs another name: a word, not loss or accuracy"
                    )
            return loss, {
                name: float(x.detach() if isinstance(x, Tensor) else x) for name, x in metrics.items()
            }
    raise InputError(
        f"the step returned a {type(result).__name__}, not the loss, or the loss and a dict of metrics"
    )


def require_tensor(scores: object) -> Tensor:
    if not isinstance(scores, Tensor):
        raise InputError(f"the model returned a {type(scores).__name__}, not one tensor of scores")
    return scores

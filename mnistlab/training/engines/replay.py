"""Taking a small step again by launching the kernels that it launched before, without the model's Python."""

from dataclasses import dataclass, field

import numpy as np

from mnistlab.data.batches import Batch
from mnistlab.numerics.fast.tape import Node, Recipe
from mnistlab.numerics.runtime.buffers import Array, empty
from mnistlab.numerics.runtime.jit import Ints
from mnistlab.numerics.runtime.threads import Launches
from mnistlab.training.engines.output import Output


@dataclass
class Replay:
    """Of a model that keeps nothing but its state. Each batch goes into the same memory."""

    images: Array
    labels: Ints
    forward: Launches = field(default_factory=Launches)
    backward: Launches = field(default_factory=Launches)
    results: tuple[Array, Recipe] | None = None  # the scores and the loss

    @classmethod
    def like(cls, batch: Batch) -> Replay:
        return cls(empty(batch.shape), np.empty_like(batch.labels))

    def take(self, batch: Batch) -> None:
        batch.write_images(self.images)
        self.labels[:] = batch.labels

    @property
    def is_sound(self) -> bool:
        """Whether kernels did all the work."""
        return bool(self.results) and self.forward.is_whole and self.backward.is_whole

    def again(self, batch: Batch) -> Output | None:
        """The forward pass, unless a label needs the usual error."""
        assert self.results
        scores, loss = self.results
        if np.maximum.reduce(batch.labels.view(np.uint64)) >= scores.shape[1]:
            return None
        self.take(batch)
        self.forward.again()
        return Output(Node(scores), Node(loss), batch.labels)

"""What the trainer tells its observers, which may stop it by raising, and the history that it keeps."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mnistlab.training.checkpoints import Checkpoint, Weights

Metrics = dict[str, float]


class Started(NamedTuple):
    step: int
    total_steps: int
    steps_per_epoch: int
    epochs: list[Metrics]  # those that are done already


class Step(NamedTuple):
    number: int  # from 1
    loss: float
    correct: int
    samples: int
    lr: float
    digest: int
    metrics: Metrics = {}  # noqa: RUF012 - those that a step of the user's own returned


class Logged(NamedTuple):
    """Means since the last such event."""

    step: int
    metrics: Metrics


class Sampled(NamedTuple):
    step: int
    layers: dict[str, Metrics]  # statistics of each parameter and its gradient


class Checkpointed(NamedTuple):
    """It is time to save. The arrays in an event are live, and change with the next step."""

    checkpoint: Checkpoint


class EpochFinished(NamedTuple):
    metrics: Metrics
    best: Weights | None  # if no earlier epoch was as good
    checkpoint: Checkpoint | None


Event = Started | Step | Logged | Sampled | Checkpointed | EpochFinished
Observer = Callable[[Event], None]


class Stopped(Exception):
    """At a signal. The message says whether the run is saved."""


@dataclass
class Tally:
    """Means over samples, so that a short batch counts for what it holds."""

    loss: float = 0.0
    correct: int = 0
    count: int = 0
    seconds: float = 0.0
    others: dict[str, list[float]] = field(default_factory=dict)  # each one's sum, and its samples

    def means(self, prefix: str) -> Metrics:
        sums = {"loss": [self.loss, self.count], "accuracy": [float(self.correct), self.count]} | self.others
        return {f"{prefix}_{name}": total / count for name, (total, count) in sums.items()}


@dataclass
class History:
    """How far a run has come, and what it has measured. With the state, this is all that resuming needs."""

    digests: array[int] = field(default_factory=lambda: array("Q"))
    epochs: list[Metrics] = field(default_factory=list)
    epoch: Tally = field(default_factory=Tally)  # the epoch under way
    recent: Tally = field(default_factory=Tally)  # since the last logged step
    loss_scale: float = 65536.0
    steps_at_scale: int = 0
    select: str = "accuracy"

    def add(self, step: Step, seconds: float) -> None:
        self.digests.append(step.digest)
        for tally in (self.epoch, self.recent):
            tally.loss += step.loss * step.samples
            tally.correct += step.correct
            tally.count += step.samples
            tally.seconds += seconds
            for name, value in step.metrics.items():
                total, count = tally.others.get(name, (0, 0))
                tally.others[name] = [total + value * step.samples, count + step.samples]

    @property
    def step(self) -> int:
        return len(self.digests)

    @property
    def best(self) -> Metrics | None:
        """The first epoch with the best of the validation metric that selects. The test split never does."""
        key, choose = f"validation_{self.select}", min if self.select == "loss" else max
        return choose(
            [epoch for epoch in self.epochs if key in epoch], key=lambda epoch: epoch[key], default=None
        )

    def out_of_patience(self, patience: int | None) -> bool:
        return bool(patience and (best := self.best) and self.epochs[-1]["epoch"] - best["epoch"] >= patience)

    def adapt_loss_scale(self, finite: bool) -> bool:
        """Halve the float16 loss scale after an overflow, and double it after 2,000 steps without one."""
        self.steps_at_scale = (self.steps_at_scale + 1) % 2000 if finite else 0
        if not self.steps_at_scale:
            self.loss_scale *= 2 if finite else 0.5
        return finite

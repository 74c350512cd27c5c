"""The trainer: a step, the loop round it, and scoring a split."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from time import monotonic, perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from mnistlab.config.schema import Config
from mnistlab.data.batches import Batch, Batches, Subset
from mnistlab.data.dataset import Dataset
from mnistlab.errors import MnistlabError
from mnistlab.numerics import dispatch_key
from mnistlab.numerics.numpy_monitor import monitor_numpy
from mnistlab.numerics.runtime.buffers import Array
from mnistlab.training import components, exchange
from mnistlab.training.checkpoints import Checkpoint, Snapshot, Weights
from mnistlab.training.engines import AutoEngine
from mnistlab.training.events import (
    Checkpointed,
    EpochFinished,
    History,
    Logged,
    Metrics,
    Observer,
    Sampled,
    Started,
    Step,
    Stopped,
    Tally,
)
from mnistlab.training.metrics import measure
from mnistlab.training.optimizers import Optimizer
from mnistlab.training.state import State
from mnistlab.training.tensors import content_digest

STEPS_AHEAD = 50  # how many a GPU is given before the first is waited for
LAYER_SAMPLES = 20  # times in a run that each layer's statistics are taken
# A checkpoint holds a digest of every step so far. To save a long run of short epochs after each would
# make it slower and slower, so it is saved once it has grown by this share.
LEAST_GROWTH = 0.01


class Evaluation(NamedTuple):
    loss: float
    accuracy: float
    kept: tuple[Any, ...]  # of each batch


@contextmanager
def open_trainer(config: Config, dataset: Dataset, code: components.Code) -> Iterator[Trainer]:
    """Threads, torch's settings and the global random numbers are as before once the block ends."""
    with ExitStack() as stack:
        stack.enter_context(components.generators_restored())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch._C._ExcludeDispatchKeyGuard(dispatch_key.BOTH))  # within `portable()`
        if config.device.name == "cuda":
            stack.enter_context(torch.cuda.device(config.device.id))
        host_dependences = list[str]()
        if code.own:
            stack.enter_context(monitor_numpy(code.is_own_frame, host_dependences.append))
        built = components.build(config, dataset.train.images.shape[1:], len(dataset.classes), code)
        yield Trainer(config, dataset, AutoEngine(built, config, stack, host_dependences))


class Trainer:
    def __init__(self, config: Config, dataset: Dataset, engine: AutoEngine) -> None:
        self.config, self.dataset, self.engine, self.built = config, dataset, engine, engine.built
        smallest_batch = 2 * config.parts if self.built.has_batch_norm else 1
        self.batches = Batches(dataset, config, self.built.input_size, smallest_batch)
        self.total_steps = config.trainer.total_steps(self.batches.steps_per_epoch)
        self.optimizer = Optimizer(config, self.state, self.total_steps, self.batches.steps_per_epoch)
        self.exchange = exchange.for_config(config, engine, self.total_steps, self.batches.steps_per_epoch)
        self.history = History(select=config.trainer.select)
        if self.built.balances_classes:
            self.built.loss.get_buffer("weight").copy_(torch.tensor(self.batches.class_weights()))
        self.best_weights: str | None = None  # their digest
        self._saved_at, self._saved_epoch = monotonic(), 0.0

    @property
    def state(self) -> State:
        return self.engine.state

    def step(self, batch: Batch, done: int) -> Callable[[], Step]:
        """Take the step after `done` others. A GPU may still be at work until the result is asked for."""
        engine, optimizer, lr = self.engine, self.optimizer, self.optimizer.rate(done)
        engine.set_mode(learn=True)
        for share, draw in self.exchange.split(batch, done):  # the whole batch, unless there are ranks
            output = engine.forward(share, draw)
            learned = engine.backward(output, optimizer.loss_scale(self.history))
            if (learned_by_all := self.exchange.reduce(output, learned)) is not None:
                scale = optimizer.clip(self.state, self.history)
                with engine.timing("update"):
                    digest = optimizer.update(self.state, learned_by_all, scale, lr, done + 1)
                self.exchange.updated(digest)
        return self.exchange.result(done + 1, len(batch.labels), lr)

    def fit(self, emit: Observer, until: int | None = None, signals: Sequence[int] = ()) -> None:
        """Train from wherever the history stands, to the run's end or to step `until`.

        Once `signals` has an entry, the run is saved at the next chance, and `Stopped` is raised.
        """
        history, per_epoch = self.history, self.batches.steps_per_epoch
        last = self.total_steps if until is None else min(until, self.total_steps)
        ahead = STEPS_AHEAD if self.optimizer.never_waits else 1
        emit(Started(history.step, self.total_steps, per_epoch, history.epochs))
        while True:
            if signals and self.exchange.ranks_agree:
                self._stop(emit)
            if history.epoch.count and (history.step % per_epoch == 0 or history.step == self.total_steps):
                emit(self._finish_epoch())
                continue
            if history.step >= last or history.out_of_patience(self.config.trainer.patience):
                return
            batches = zip(self.batches.training(history.step), range(history.step, last), strict=False)
            while not (signals and self.exchange.ranks_agree):
                began, results = perf_counter(), []
                for batch, done in islice(batches, ahead):
                    results.append(self.step(batch, done))
                if not (steps := [result() for result in results]):
                    break
                seconds = (perf_counter() - began) / len(steps)
                for step in steps:
                    self._report(step, seconds, step is steps[-1], emit)

    def _report(self, step: Step, seconds: float, is_latest: bool, emit: Observer) -> None:
        history, settings = self.history, self.config.run
        _require_finite(step.loss, f"the loss at step {step.number}")
        for name, value in step.metrics.items():
            _require_finite(value, f"the metric {name} at step {step.number}")
        history.add(step, seconds)
        if step.number % settings.log_every == 0:
            emit(Logged(step.number, history.recent.means("batch") | {"lr": step.lr}))
            history.recent = Tally()
        if step.number % -(-self.total_steps // LAYER_SAMPLES) == 0:
            emit(Sampled(step.number, self.state.statistics()))
        due = monotonic() - self._saved_at >= settings.checkpoint_seconds
        if due and is_latest and self.exchange.ranks_agree and (checkpoint := self._whole_checkpoint()):
            emit(Checkpointed(checkpoint))
        emit(step)

    def _finish_epoch(self) -> EpochFinished:
        history, start = self.history, perf_counter()
        tally, epoch = history.epoch, -(-history.step // self.batches.steps_per_epoch)
        metrics: Metrics = {"epoch": epoch, "step": history.step, **tally.means("train")}
        with self.state.as_kept():
            for name in [name for name in ("validation", "test") if name in self.batches.splits]:
                metrics |= {f"{name}_{key}": value for key, value in self._scored(name).items()}
        metrics["elapsed_s"] = tally.seconds + perf_counter() - start
        metrics["images_per_s"] = tally.count / tally.seconds
        history.epochs.append(metrics)
        history.epoch, best, checkpoint = Tally(), None, None
        if history.best is metrics:
            best = self.weights()
            self.best_weights = content_digest(best.tensors)
        is_last = history.step == self.total_steps or history.out_of_patience(self.config.trainer.patience)
        if is_last or epoch >= self._saved_epoch * (1 + LEAST_GROWTH):
            checkpoint, self._saved_epoch = self._whole_checkpoint(), epoch
        return EpochFinished(metrics, best, checkpoint)

    def _scored(self, split: str) -> Metrics:
        subset, select = self.batches.splits[split], self.config.trainer.select
        needs_scores = select not in ("loss", "accuracy")
        loss, accuracy, scores = self.evaluate(subset, lambda each: each if needs_scores else None)
        _require_finite(loss, f"the {split} loss after step {self.history.step}")
        if not needs_scores:
            return {"loss": loss, "accuracy": accuracy}
        return {
            "loss": loss,
            "accuracy": accuracy,
            select: measure(select, subset.labels[subset.rows], np.concatenate(scores)),
        }

    def _stop(self, emit: Observer) -> None:
        if checkpoint := self._whole_checkpoint():
            emit(Checkpointed(checkpoint))
        fate = "is saved" if checkpoint else "could not be saved"
        raise Stopped(f"{fate} at step {self.history.step}")

    def evaluate(self, subset: Subset, keep: Callable[[Array], Any] = lambda _: None) -> Evaluation:
        """`keep` takes what is wanted from each batch's scores. Those of a split may not fit in memory."""

        def score(batch: Batch, number: int) -> tuple[float, int, Any]:
            output = self.engine.forward(batch, number)
            return output.loss * len(batch.labels), output.correct, keep(output.scores)

        self.engine.set_mode(learn=False)
        losses, correct, kept = zip(
            *self.exchange.map(score, lambda: self.batches.evaluation(subset)), strict=True
        )
        count = len(subset.rows)
        return Evaluation(exchange.total(losses) / count, sum(correct) / count, kept)

    def weights(self) -> Weights:
        """A model of one's own may need more than its state dict to score as it does now."""
        attributes = None if self.built.is_builtin else self.engine.snapshot()
        return Weights(self.state.weights(), self.state.other_buffers(), attributes)

    def load_weights(self, weights: Weights, guarantee: str, is_native: bool) -> None:
        """`guarantee` and `is_native` are those of the run that trained them."""
        if is_native:
            self.engine.go_native("starting from a native run's weights")
        elif guarantee != "portable":
            self.engine.host_dependences.append("starting from the weights of a run that is not portable")
        if weights.attributes:
            self.engine.set_mode(learn=False)
            self.engine.restore(weights.attributes)
        self.built.load_weights(weights.buffers | weights.tensors)

    def checkpoint(self, attributes: Snapshot | None = None) -> Checkpoint:
        arrays, extras = (attributes or self.engine.snapshot()).stored()
        extras |= {
            "engine": self.engine.name,
            "native_because": self.engine.native_because,
            "host_dependences": self.engine.host_dependences[:1],
            "best_weights": self.best_weights,
            "learning": self.engine.learning,
            "plain_layout": list(self.engine.plain_layout),
        }
        return Checkpoint(self.state.tensors() | arrays, self.history, extras)

    def _whole_checkpoint(self) -> Checkpoint | None:
        """One that lacked part of the model would resume to other bits."""
        self._saved_at, attributes = monotonic(), self.engine.snapshot()
        return None if self.history.step and attributes.unsaved else self.checkpoint(attributes)

    def restore(self, checkpoint: Checkpoint) -> None:
        tensors, self.history, extras = checkpoint
        self.best_weights = extras["best_weights"]
        self.engine.plain_layout = list(extras.get("plain_layout", ()))
        self.engine.host_dependences[:0] = extras.get("host_dependences", ())
        if extras["native_because"]:
            self.engine.go_native(extras["native_because"])
        elif extras.get("engine") == "general":
            self.engine.go_general()
        if extras.get("learning") is not None:  # first, as a model's train() may change what is restored next
            self.engine.set_mode(extras["learning"])
        attributes, state = Snapshot.split_off(tensors, extras)
        self.engine.restore(attributes)
        self.state.load(state)


def _require_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise MnistlabError(f"{what} is {value}, so training stopped\nTry a lower learning rate (-l)")

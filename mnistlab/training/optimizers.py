"""The learning rate, clipping, and applying an optimizer's rule to the state."""

import math
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnistlab.config import schema
from mnistlab.numerics.kernels import update as rules
from mnistlab.numerics.kernels.elementary import cos, power
from mnistlab.numerics.kernels.reduction import column_squares
from mnistlab.numerics.runtime import buffers
from mnistlab.numerics.runtime.jit import Table
from mnistlab.training.events import History
from mnistlab.training.parameters import rates_and_decays
from mnistlab.training.state import ALIGNMENT, State

Spans = list[tuple[str, slice]]  # each tensor's name, and its place in the state


class Optimizer:
    def __init__(self, config: schema.Config, state: State, total_steps: int, steps_per_epoch: int) -> None:
        self._config, self._total_steps, self._steps_per_epoch = config, total_steps, steps_per_epoch
        self.settings = config.optimizer
        self._groups = _grouped(state, config)
        self._scales = config.precision == "float16"
        # Scaling a float16 loss takes a look at every step's gradient, and so do ranks.
        self.never_waits = config.device.is_accelerator and not self._scales and config.parts == 1

    def rate(self, done: int) -> float:
        """For the step after `done` others."""
        schedule, factor = self._config.schedule, 1.0
        warmup = int(schedule.warmup * self._total_steps)
        if done < warmup:
            factor = (done + 1) / warmup
        elif schedule.name == "step":
            factor = power(schedule.factor, done // self._steps_per_epoch // schedule.every)
        elif schedule.name != "constant":
            share = (done - warmup) / (self._total_steps - warmup)
            factor = (1 + cos(math.pi * share)) / 2 if schedule.name == "cosine" else 1 - share
        return self.settings.lr * factor

    def loss_scale(self, history: History) -> float:
        return history.loss_scale if self._scales else 1.0

    def clip(self, state: State, history: History) -> float | Tensor | None:
        """What to multiply the gradient by. None if it has overflowed, so that the step is to be skipped."""
        most, scale = self._config.trainer.clip_norm, 1 / self.loss_scale(history)
        if not (most or self._scales):
            return scale
        if most and self.never_waits:
            return (most / (state.gradient.norm() + 1e-6)).clamp(max=1)
        norm = _gradient_norm(state) * scale
        if self._scales and not history.adapt_loss_scale(math.isfinite(norm)):
            return None
        return scale * min(1, (most or math.inf) / (norm + 1e-6))

    def update(
        self, state: State, learned: set[str], scale: float | Tensor | None, lr: float, step: int
    ) -> int | Tensor:
        """Update the parameters named in `learned`, and return the digest of the whole state."""
        if scale is None:
            learned, scale = set(), 0.0
        digest, on_cpu = 0, not self._config.device.is_accelerator
        for settings, share, spans in self._groups:
            update = prescribe(settings, lr * share, step)
            layout = tuple([(span.start, span.stop, name in learned) for name, span in spans])
            if on_cpu:
                values = [float(scale), update.decay, *update.coefficients]
                digest += rules.update(
                    update.rule, _tasks(layout), state.memory, state.gradient_memory, values
                )
            else:
                _update_tensors(state, layout, update, scale, settings.slots)
        if decay_of_average := self._config.trainer.ema:
            # Its memory starts short, so that the first weights soon fade.
            state.move_average(1 if step == 1 else 1 - min(decay_of_average, (1 + step) / (10 + step)))
        if on_cpu:
            return digest
        return ((state.block.view(torch.int32).long() & 0xFFFFFFFF) * state.digest_keys).sum()


def _grouped(state: State, config: schema.Config) -> list[tuple[schema.OptimizerConfig, float, Spans]]:
    """Settings, a share of the rate, and tensors. Buffers are in one of them, for the digest."""
    chosen = rates_and_decays({name: tensor.ndim for name, tensor, _ in state.parameters}, config)
    groups = defaultdict(list)
    for name, _, span in state.entries:
        groups[chosen.get(name, (1.0, config.optimizer.weight_decay))].append((name, span))
    return [
        (config.optimizer.model_copy(update={"weight_decay": decay}), share, spans)
        for (share, decay), spans in groups.items()
    ]


class Update(NamedTuple):
    rule: rules.Rule
    decay: float
    coefficients: list[float]


def prescribe(o: schema.OptimizerConfig, lr: float, step: int) -> Update:
    """The update of `step`, counted from 1."""
    match o:
        case schema.Sgd():
            return Update(getattr(rules, o.name), o.weight_decay, [lr, o.momentum])
        case schema.Adagrad():
            return Update(rules.adagrad, o.weight_decay, [lr, o.eps])
        case schema.Adadelta():
            return Update(rules.adadelta, o.weight_decay, [lr, o.rho, 1 - o.rho, o.eps])
        case schema.RmsProp():
            return Update(rules.rmsprop, o.weight_decay, [lr, o.alpha, 1 - o.alpha, o.eps])
        case schema.RmsPropGraves():
            return Update(rules.rmsprop_graves, o.weight_decay, [lr, o.alpha, 1 - o.alpha, o.momentum, o.eps])
        case schema.Adam(betas=(first, second)):
            decay, shrink = (0.0, 1 - lr * o.weight_decay) if o.name == "adamw" else (o.weight_decay, 1.0)
            step_size, correction = lr / (1 - power(first, step)), 1 / math.sqrt(1 - power(second, step))
            moments = [first, 1 - first, second, 1 - second]
            return Update(rules.adam, decay, [step_size, *moments, correction, o.eps, shrink])
    raise AssertionError(o)


# Each tensor's or run's first and end position, and whether it has a gradient.
Layout = tuple[tuple[int, int, bool], ...]


def _runs(layout: Layout) -> list[tuple[int, int, bool]]:
    """Neighbours that are treated alike, joined."""
    runs: list[tuple[int, int, bool]] = []
    for first, end, learned in layout:
        if runs and runs[-1][1:] == (first, learned):
            first = runs.pop()[0]
        runs.append((first, end + -end % ALIGNMENT, learned))
    return runs


def _update_tensors(state: State, layout: Layout, update: Update, scale: float | Tensor, slots: int) -> None:
    """On a GPU, where the rule works on whole tensors."""
    for span in [slice(first, end) for first, end, on in _runs(layout) if on]:
        weights, *kept = rows = state.block[: 1 + slots, span]
        gradient = state.gradient[span] * scale + update.decay * weights
        weights, kept = update.rule(weights, gradient, kept, update.coefficients)
        rows[:] = torch.stack([weights, *kept])


@lru_cache(maxsize=1024)
def _tasks(layout: Layout) -> Table:
    size = rules.SPAN
    return np.array(
        [(i, min(i + size, end), on) for first, end, on in _runs(layout) for i in range(first, end, size)]
    )


def _gradient_norm(state: State) -> float:
    if not state.gradient.is_cpu:
        return state.gradient.norm().item()
    squares = column_squares(state.gradient_memory, buffers.zeros(ALIGNMENT), buffers.allocate(ALIGNMENT))
    return math.sqrt(math.fsum(squares.tolist()))

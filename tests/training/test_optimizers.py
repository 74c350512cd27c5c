import copy
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, optim

from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.config.groups import options
from mnistlab.config.schema import Device
from mnistlab.training.components import Code
from mnistlab.training.optimizers import Optimizer
from mnistlab.training.state import State

LR, DECAY = 0.02, 0.1


class Formula:
    """Chainer's two rules that torch lacks, as its documentation gives them."""

    def __init__(self, parameters, graves):
        self.state, self.graves = {p: [0, 0, 0] for p in parameters}, graves

    @torch.no_grad()
    def step(self):
        for p, (n, u, d) in self.state.items():
            g = p.grad + DECAY * p
            n, u = 0.95 * n + 0.05 * g * g, 0.95 * u + 0.05 * g
            d = 0.9 * d - LR * g / ((n - u * u + 1e-4).sqrt() if self.graves else 1)
            self.state[p] = [n, u, d]
            p += d


REFERENCES = {
    "sgd": lambda p: optim.SGD(p, LR, 0.9, weight_decay=DECAY),
    "nesterov": lambda p: optim.SGD(p, LR, 0.9, weight_decay=DECAY, nesterov=True),
    "adagrad": lambda p: optim.Adagrad(p, LR, weight_decay=DECAY),
    "adadelta": lambda p: optim.Adadelta(p, LR, weight_decay=DECAY),
    "rmsprop": lambda p: optim.RMSprop(p, LR, weight_decay=DECAY),
    "adam": lambda p: optim.Adam(p, LR, weight_decay=DECAY),
    "adamw": lambda p: optim.AdamW(p, LR, weight_decay=DECAY),
    "momentum": lambda p: Formula(p, graves=False),
    "rmsprop_graves": lambda p: Formula(p, graves=True),
}


def new_optimizer(*overrides):
    """A model, its state, and an optimizer for 8 steps in 4 epochs."""
    config = compose(Request("mlp", "mnist", overrides)).config
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Linear(150, 130), nn.BatchNorm1d(7))
    built = SimpleNamespace(model=model, loss=nn.Identity(), code=Code(), is_builtin=True)
    state = State(built, config, torch.device("cpu"), channels_last=True)
    return model, state, Optimizer(config, state, total_steps=8, steps_per_epoch=2)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("name", options("optimizer"))
def test_rules_match_their_reference(name, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(Device, "is_accelerator", as_on_a_gpu)
    model, state, chosen = new_optimizer(f"optimizer={name}", f"optimizer.weight_decay={DECAY}")
    twin = copy.deepcopy(model).double()
    reference = REFERENCES[name](list(twin[:2].parameters()))  # the batch norm gets no gradient
    for step in range(1, 21):
        for entry, parameter in zip(state.parameters, twin[:2].parameters(), strict=False):
            parameter.grad = state.view(state.gradient, entry).normal_().double() / 2
        reference.step()
        chosen.update(state, {entry.name for entry in state.parameters[:4]}, 0.5, LR, step)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        np.testing.assert_allclose(ours.detach(), theirs.detach(), atol=2e-5)


def test_the_digest_sees_every_part_of_the_state_and_its_position(monkeypatch):
    _, state, adam = new_optimizer("optimizer=adam")

    def digest(learned=frozenset()):
        return int(adam.update(state, learned, 1, LR, 1)) % 2**64

    state.gradient.normal_()
    first = digest({entry.name for entry in state.parameters})
    digests = [digest()]
    assert first == digests[0]
    for row, position in [(0, 0), (0, state.entries[-1].span.start), (1, 17_000), (2, 17_000)]:
        state.block.view(torch.int32)[row, position] ^= 1
        digests.append(digest())
    state.block[0, :2] = state.block[0, :2].flip(0)
    digests.append(digest())
    assert len(set(digests)) == 6
    monkeypatch.setattr(Device, "is_accelerator", True)
    assert digest() == digests[-1]


def test_idle_momentum_reaches_zero_without_passing_through_denormals():
    _, state, sgd = new_optimizer("optimizer.weight_decay=0")
    state.block[1] = 2e-38
    for _ in range(6):
        sgd.update(state, {entry.name for entry in state.entries}, 1, LR, 1)
    assert not state.block[1].any()


def factors(name, warmup=0.0, *overrides):
    *_, schedule = new_optimizer(
        f"schedule={name}", f"schedule.warmup={warmup}", "optimizer.lr=1", *overrides
    )
    return [schedule.rate(done) for done in range(8)]


def test_schedules():
    assert factors("constant", 0.5) == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]
    assert factors("step", 0, "schedule.every=2", "schedule.factor=0.5") == [1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5]
    assert factors("one_cycle", 0.5) == [0.25, 0.5, 0.75, 1, 1, 0.75, 0.5, 0.25]
    assert factors("cosine") == pytest.approx([(1 + math.cos(math.pi * step / 8)) / 2 for step in range(8)])

"""Things that people's models do. Each habit is a layer from [batch, WIDTH] to the same shape.

`engine` is the one that it runs on.
"""

import random
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8
HABITS = {}


class Net(nn.Module):
    def __init__(self, num_classes, habits=()):
        super().__init__()
        self.hidden = nn.Linear(16, WIDTH)
        self.habits = nn.Sequential(*(HABITS[name]() for name in habits))
        self.head = nn.Linear(WIDTH, num_classes)

    def forward(self, x):
        h = self.hidden(x.flatten(1))
        for habit in self.habits:
            h = (h + habit(h * 1)).tanh()  # so that no habit stops the others from learning
        return self.head(h)


class Habit(nn.Module):
    engine = "fast"
    draws = False  # from a generator that plain torch would not have seeded alike

    def __init_subclass__(cls):
        HABITS[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, momentum=0.5)
        self.setup()

    def setup(self):
        pass


# Gradients


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        return h.view_as(h)

    @staticmethod
    def backward(context, gradient):
        return -3 * gradient


class OwnGradient(Habit):
    engine = "general"

    def forward(self, h):
        return Reversed.apply(h)


class OwnGradientOfAWeight(Habit):
    engine = "general"

    def forward(self, h):
        return F.linear(h, Reversed.apply(self.layer.weight))


class OwnGradientThatNothingNeeds(Habit):
    def forward(self, h):
        return self.layer(Reversed.apply(h.detach()))


class ReentrantCheckpoint(Habit):
    engine = "general"

    def forward(self, h):
        return checkpoint(self.layer, h, use_reentrant=True) if self.training else self.layer(h)


class Checkpoint(Habit):
    engine = "fast" if torch.__version__ >= "2.12" else "general"  # where it makes a tensor of its own

    def forward(self, h):
        return checkpoint(self.layer, h, use_reentrant=False)


class NormInACheckpoint(Habit):
    engine = "general"

    def forward(self, h):
        return checkpoint(self.norm, h, use_reentrant=False)


class RoundedActivations(Habit):
    engine = "general"

    def forward(self, h):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach() * 3, lambda t: t):
            return self.layer(h)


class BackwardHook(Habit):
    engine = "general"

    def setup(self):
        self.layer.register_full_backward_hook(lambda module, into, out: (into[0] * 5,))

    def forward(self, h):
        return self.layer(h)


class BackwardPreHook(BackwardHook):
    def setup(self):
        self.layer.register_full_backward_pre_hook(lambda module, out: (out[0] * 5,))


class TensorHook(Habit):
    engine = "general"

    def forward(self, h):
        if h.requires_grad:
            h.register_hook(lambda gradient: gradient * 5)
        return h


class HookFromTrain(Habit):
    engine = "general"
    hooked = False

    def train(self, mode=True):
        if not self.hooked:
            self.hooked = bool(self.layer.weight.register_hook(lambda gradient: gradient * 5))
        return super().train(mode)

    def forward(self, h):
        return self.layer(h)


class ForwardHook(Habit):
    def setup(self):
        self.layer.register_forward_hook(lambda module, into, out: out * 2)

    def forward(self, h):
        return self.layer(h)


class AsksRequiresGrad(Habit):
    def forward(self, h):
        constant = torch.ones(len(h), WIDTH)
        answers = [h.requires_grad, h.detach().requires_grad, constant.requires_grad]
        answers.append(constant.mul_(h).requires_grad)
        return h * sum(answer * 0.3 * place for place, answer in enumerate(answers, 1))


class AsksAboutAViewWithoutGrad(Habit):
    engine = "general"

    def forward(self, h):
        with torch.no_grad():
            view = h.view(-1)
        return h * (1 + view.requires_grad)


class AsksGradMode(Habit):
    def forward(self, h):
        return h * (1 + torch.is_grad_enabled())


class SetsGradMode(Habit):
    def forward(self, h):
        with torch.set_grad_enabled(True):
            h = self.layer(h)
        with torch.inference_mode():
            scale = h.abs().mean().item()
        return h * scale


class InPlaceWithoutGrad(Habit):
    engine = "general"

    def forward(self, h):
        with torch.no_grad():
            h.clamp_(-0.1, 0.1)
        return h


# Copies and views


class ClonesAParameter(Habit):
    first = None

    def forward(self, h):
        if self.first is None:
            self.first = self.layer.bias.detach().clone()
        return self.layer(h) + 30 * (self.layer.bias - self.first)


class FlipsAParameter(ClonesAParameter):
    def forward(self, h):
        if self.first is None:
            self.first = self.layer.bias.detach().flip(0)
        return self.layer(h) + 30 * self.first


class KeepsAView(Habit):
    engine = "general"
    turned = None

    def forward(self, h):
        if self.turned is None:
            self.turned = self.layer.weight.t()
        return h @ self.turned


class ChangesAContiguousCopy(Habit):
    engine = "general"

    def forward(self, h):
        turned = h.t()
        return (turned.contiguous().mul_(3) + turned).t()


class MakesContiguous(Habit):
    def forward(self, h):
        return h.t().contiguous().mul_(3).t()


class CopiesWithTo(Habit):
    engine = "general"

    def forward(self, h):
        return h.to(torch.float32, copy=True).mul_(3) + h


class AssignsData(Habit):
    engine = "general"

    def forward(self, h):
        self.layer.weight.data = self.layer.weight.data.clamp(-0.3, 0.3)
        return self.layer(h)


class AssignsDataInTrain(Habit):
    def train(self, mode=True):
        self.layer.weight.data = self.layer.weight.data * 0.75
        return super().train(mode)

    def forward(self, h):
        return self.layer(h)


class SpectralNorm(Habit):
    engine = "general"

    def setup(self):
        self.layer = nn.utils.spectral_norm(self.layer)

    def forward(self, h):
        return self.layer(h)


# Batch norm


class ReadsStatistics(Habit):
    def forward(self, h):
        mean, variance = self.norm.running_mean, self.norm.running_var
        before = [
            mean + variance,
            mean.clone(),
            mean.view(1, -1).relu(),
            F.linear(h, self.layer.weight, mean),
        ]
        return self.norm(h) + sum(before) + mean[None]


class ReadsOneStatistic(Habit):
    engine = "general"

    def forward(self, h):
        first = self.norm.running_mean[0]
        return self.norm(h) + 5 * first


class FrozenNorm(Habit):
    def setup(self):
        self.norm.requires_grad_(False)

    def forward(self, h):
        return self.norm(h)


class FreezesInTrain(Habit):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval().bias.requires_grad = False
        return self

    def forward(self, h):
        return self.norm(h)


class SlicedStatistics(Habit):
    def forward(self, h):
        half = F.batch_norm(
            h[:, :4], self.norm.running_mean[:4], self.norm.running_var[:4], training=self.training
        )
        return torch.cat([half, h[:, 4:]], 1)


class StridedStatistics(Habit):
    engine = "general"

    def forward(self, h):
        mean, variance = self.norm.running_mean[::2], self.norm.running_var[::2]
        return torch.cat([F.batch_norm(h[:, :4], mean, variance, training=True) + mean, h[:, 4:]], 1)


class ThrowawayStatistics(Habit):
    def forward(self, h):
        return F.batch_norm(h, torch.zeros(WIDTH), torch.ones(WIDTH), training=True)


class StatisticsInAttributes(Habit):
    engine = "general"

    def setup(self):
        self.mean, self.variance = torch.zeros(WIDTH), torch.ones(WIDTH)

    def forward(self, h):
        return F.batch_norm(h, self.mean, self.variance, training=self.training, momentum=0.5)


class ReplacesABuffer(Habit):
    engine = "general"

    def setup(self):
        self.register_buffer("average", torch.zeros(WIDTH))

    def forward(self, h):
        self.average = 0.5 * self.average + h.detach().mean(0)
        return h - self.average


# Arguments


class IgnoresLabels(Habit):
    engine = "general"

    def forward(self, h):
        labels = torch.tensor([-1, 2] * len(h))[: len(h)]
        return h * F.nll_loss(h, labels, ignore_index=-1)


class IgnoresTheDefaultLabel(Habit):
    engine = "general"

    def forward(self, h):
        return h * F.cross_entropy(h, torch.tensor([-100, 2] * len(h))[: len(h)])


class SumsOverNoAxes(Habit):
    def forward(self, h):
        return h * (0.01 * h.sum(dim=()) + h.mean(dim=[]))


class OnesLikeAMask(Habit):
    def forward(self, h):
        mask = h > 0
        return h * (torch.ones_like(mask) + mask).float()


class Autocast(Habit):
    engine = "native"

    def forward(self, h):
        with torch.autocast("cpu", torch.bfloat16):
            coarse = F.linear(torch.full((1, WIDTH), 1.003), torch.ones(WIDTH, WIDTH))
        return h * (1 + 50 * (coarse.float() - WIDTH))


def swish(h):
    return h * torch.sigmoid(h)


def doubled(h):
    return h.mul_(2)


class Scripted(Habit):
    engine = "general"
    function = staticmethod(torch.jit._script.script(swish))

    def forward(self, h):
        return self.function(h)


class ScriptedInPlace(Habit):
    engine = "general"
    function = staticmethod(torch.jit._script.script(doubled))

    def forward(self, h):
        copy = h.detach() + 1
        self.function(copy)
        return h * copy


class ScriptedOnABuffer(Scripted):
    def forward(self, h):
        return h * self.function(self.norm.running_var)


class CatsOntoNothing(Habit):
    engine = "general"

    def forward(self, h):
        return torch.cat([torch.tensor([]), h], 1)


class CatchesErrors(Habit):
    engine = "general"

    def forward(self, h):
        try:
            return h.sin()
        except Exception:
            return h * 0


class SeedsDropout(Habit):
    engine, draws = "general", True

    def forward(self, h):
        with torch.random.fork_rng([]):
            torch.manual_seed(4)
            return F.dropout(h, 0.5)


class SeedsItsWeights(Habit):
    draws = True

    def setup(self):
        torch.manual_seed(0)
        self.projection = torch.randn(WIDTH, WIDTH)

    def forward(self, h):
        return h @ self.projection


# Tensors that torch computes

RAMP, STEPS = torch.linspace(0.3, 1.7, WIDTH), torch.arange(WIDTH).float().flip(0) / 4
UNUSED = nn.Linear(3, 3)(torch.randn(2, 3))
HALF_RAMP = RAMP[None] / 2


class ComputedAtImport(Habit):
    def forward(self, h):
        return h * HALF_RAMP


class BufferFromImport(Habit):
    def setup(self):
        self.register_buffer("ramp", RAMP.clone())

    def forward(self, h):
        return h * self.ramp


class ExactAtImport(Habit):
    def forward(self, h):
        return h * STEPS


class ComputedInTrain(Habit):
    def train(self, mode=True):
        self.gain = self.layer.bias.detach().exp()
        return super().train(mode)

    def forward(self, h):
        return self.layer(h) * self.gain


# Memory outside parameters and buffers


class Counts(Habit):
    calls = 0

    def forward(self, h):
        self.calls += self.training
        return h * (0.2 + self.calls / 5)


class CountsAndChangesEngines(Habit):
    engine = "general"

    def setup(self):
        self.seen, self.average = [], 0

    def forward(self, h):
        self.seen.append(len(h))
        self.average = self.average + h.detach().mean(0)
        h = self.norm(h) + self.average
        return h.cos() if len(self.seen) > 2 else h * len(self.seen)


class CountsEpochs(Habit):
    epoch = 0

    def train(self, mode=True):
        self.epoch += mode
        return super().train(mode)

    def forward(self, h):
        return h * self.epoch


class Clock:
    def __init__(self):
        self.ticks, self.recent = np.zeros(2, np.int64), deque(maxlen=2)


CALLS = 0


class CountsElsewhere(Habit):
    total = 0

    def setup(self):
        self.clock, self.counts = Clock(), {"calls": torch.tensor(0)}
        self.same_clock = self.clock

    def forward(self, h):
        global CALLS
        CALLS += 1
        type(self).total += 1
        self.counts["calls"] += 1
        self.clock.ticks += 1
        self.clock.recent.append(np.float32(CALLS))
        ticks = int(self.same_clock.ticks[0]) + float(sum(self.same_clock.recent))
        return h * (CALLS + self.total + ticks + self.counts["calls"].item()) / 20


class SwitchesLayers(Habit):
    def setup(self):
        self.choices = [F.relu, torch.tanh, self.layer]
        self.norm.eps = 1.0

    def forward(self, h):
        self.choices.append(self.choices.pop(0))
        self.norm.eps /= 2
        return self.norm(self.choices[0](h))


class KeepsAnAverage(Habit):
    engine, average = "general", None

    def forward(self, h):
        if self.average is None:
            self.average = torch.zeros(WIDTH)
        self.average.mul_(0.5).add_(h.detach().mean(0))
        self.features, self.device = h, h.device
        return h - self.average

    def train(self, mode=True):
        if self.average is not None:
            self.average.mul_(0.25)
        return super().train(mode)


class KeepsATensor(Habit):
    average = 0

    def forward(self, h):
        self.average = self.average / 2 + h.detach().mean(0)
        return h - self.average


class TurnsNative(Habit):
    engine, calls = "native", 0

    def forward(self, h):
        self.calls += 1
        return (h.abs() + 2).lgamma() if self.calls > 2 else h.sin()


class OwnGenerators(Habit):
    def setup(self):
        self.python, self.numpy = random.Random(1), np.random.default_rng(1)

    def forward(self, h):
        return h * (self.python.random() + self.numpy.random())


DRAWN_AT_IMPORT = random.random() + np.random.rand()


class GlobalGenerators(Habit):
    draws = True

    def setup(self):
        self.gain = DRAWN_AT_IMPORT + random.random() + np.random.rand()

    def forward(self, h):
        return h * (self.gain + random.random() + np.random.rand())

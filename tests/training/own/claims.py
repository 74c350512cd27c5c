"""Models and losses whose results are easily misreported."""

import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn


class Plain(nn.Module):
    def __init__(self, num_classes, outputs=None):
        super().__init__()
        self.head = nn.Linear(784, outputs or num_classes)

    def forward(self, x):
        return self.head(x.flatten(1))


class EndsInSoftmax(Plain):
    def forward(self, x):
        return super().forward(x).softmax(1)


class EndsInLogSoftmax(Plain):
    def forward(self, x):
        return super().forward(x).log_softmax(1)


class WarmsUp(Plain):
    calls = 0

    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.register_buffer("seen", torch.tensor(0), persistent=False)

    def forward(self, x):
        self.calls += self.training
        self.seen.add_(int(self.training))
        return super().forward(x) * (self.calls + int(self.seen)) / 40


class ReadsAFile(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.gain = float(Path("gain.txt").read_text())

    def forward(self, x):
        return super().forward(x) * self.gain


class CountsWithAnIterator(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.counter = itertools.count(1)

    def forward(self, x):
        return super().forward(x) * next(self.counter) / 10


class AliasesAParameter(Plain):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        self.offsets = self.head.bias.data

    def forward(self, x):
        return super().forward(x) + self.offsets


class KeepsAGradient(Plain):
    last = 0

    def forward(self, x):
        self.last = self.last / 2 + super().forward(x).mean(0)
        return super().forward(x) + self.last


class SeedsItself(Plain):
    def __init__(self, num_classes):
        torch.manual_seed(0)
        super().__init__(num_classes)


class LearnedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = nn.Parameter(torch.ones(1))

    def forward(self, scores, labels):
        return F.cross_entropy(scores * self.sharpness, labels)

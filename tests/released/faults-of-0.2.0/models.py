"""Models that 0.2.0 trained wrongly, and some near them that it trained correctly."""

import random

import torch
from torch import nn

RAMP = torch.linspace(0.3, 1.7, 8)
random.seed(5)


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.hidden, self.head = nn.Linear(256, 8), nn.Linear(8, num_classes)

    def forward(self, x):
        return self.head(self.between(self.hidden(x.flatten(1)).tanh()))

    def between(self, h):
        return h


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(context, h):
        return h / 2

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


class OwnGradient(Net):
    def between(self, h):
        return Halved.apply(h)


class ClonesAParameter(Net):
    first = None

    def between(self, h):
        if self.first is None:
            self.first = self.hidden.bias.detach().clone()
        return h + self.first


class ComputedAtImport(Net):
    def between(self, h):
        return h * (RAMP * 4).clamp(2, 2)  # so that the test does not depend on the CPU


class WideHead(Net):
    def __init__(self):
        super().__init__(12)


class SeedsItself(Net):
    def __init__(self, num_classes):
        torch.manual_seed(1)
        super().__init__(num_classes)


class SeedsPython(Net):
    def between(self, h):
        return h * random.random()


class KeepsAnAverage(Net):
    average = 0

    def between(self, h):
        self.average, self.features = self.average / 2 + h.detach().mean(0), h
        return h.t().contiguous().t() - self.average


class LearnedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharpness = nn.Parameter(torch.ones(1))

    def forward(self, scores, labels):
        return nn.functional.cross_entropy(scores * self.sharpness, labels)

"""Models whose meaning does or does not depend on how their images are stored."""

import torch
from torch import nn


class Masks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        gradient.reshape(-1)[::2] = 0
        return gradient


def usual(net, x):
    x += x.mean((2, 3), keepdim=True).sigmoid()
    return x.relu_().permute(0, 2, 3, 1).tanh().permute(0, 3, 1, 2).contiguous()


def views(net, x):
    return x.view(len(x), -1).view_as(x)


def writes_through_reshape(net, x):
    x.reshape(len(x), -1)[:, ::3] *= 2
    return x


def writes_to_a_copy(net, x):
    x.permute(0, 2, 3, 1).contiguous().mul_(3)
    return x


def writes_under_an_alias(net, x):
    alias = x.contiguous()
    x += 1
    return alias


def strides(net, x):
    return x.as_strided(x.shape, (x[0].numel(), x[0, 0].numel(), 1, x.shape[3]))


def own_backward(net, x):
    return Masks.apply(x)


def hook(net, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.view(-1).flip(0).view_as(gradient))
    return x


def moves_a_weight_first(net, x):
    if net.training:
        with torch.no_grad():
            net.head.bias.add_(0.1 * torch.arange(3))
    return views(net, x)


def only_later(net, x):
    return views(net, x) if net.calls == 3 else x


def catches(net, x):
    try:
        return writes_through_reshape(net, x)
    except Exception:
        return x


HABITS = [usual, views, writes_through_reshape, writes_to_a_copy, writes_under_an_alias, strides]
HABITS += [own_backward, hook, moves_a_weight_first, only_later, catches]


class Net(nn.Module):
    def __init__(self, num_classes, habits):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(1, 5, 3, padding=1, bias=False), nn.BatchNorm2d(5)
        self.head, self.habit, self.calls = nn.Linear(80, num_classes), habits[0], 0

    def forward(self, x):
        self.calls += self.training
        return self.head(globals()[self.habit](self, self.norm(self.conv(x))).flatten(1))

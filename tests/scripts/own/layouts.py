"""Habits that can tell how a convolution's result is stored. It prints what they compute."""

import contextlib
import hashlib
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mnistlab


def through_a_view(x):
    x.view(len(x), -1)[:, :100] *= 3
    return x


def through_a_reshape(x):
    x.flatten(1).add_(1)
    x.contiguous().mul_(2)
    return x


def through_numpy(x):
    x.detach().numpy().reshape(-1)[:50] = 0
    return x


def by_strides(x):
    assert x.is_contiguous()
    return x.as_strided(x.shape, x.stride()) + x.stride(1)


def with_a_hook(x):
    x.register_hook(lambda g: g.view(-1).clamp(-1e-4, 1e-4).view(g.shape))
    return x


@torch.jit._script.script  # public until torch 2.16
def scripted(x):
    return x.view(-1).abs().view(x.shape)


HABITS = [
    lambda x: x,
    lambda x: torch.cat([x, x * x.mean((2, 3), keepdim=True).sigmoid()], 1)[:, 8:24] + x,
    lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2).contiguous(),
    lambda x: checkpoint(F.silu, x, use_reentrant=False),
    lambda x: F.dropout(F.max_pool2d(x, 3, 1, 1), 0.2),
    *(through_a_view, through_a_reshape, through_numpy, by_strides, with_a_hook, scripted),
]

with mnistlab.portable() if sys.argv[1:] else contextlib.nullcontext():
    torch.manual_seed(0)
    first, norm, last = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.Conv2d(16, 16, 3)
    parameters = [*first.parameters(), *norm.parameters(), *last.parameters()]
    optimizer, was_moved = torch.optim.Adam(parameters, weight_decay=0.01), False
    for habit in HABITS * 2:
        x = norm(first(torch.randn(8, 3, 24, 24)))
        with torch._C.DisableTorchFunction():
            was_moved |= not x.is_contiguous()
        F.relu(last(habit(x))).view(8, -1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in parameters)).hexdigest())
print(was_moved)

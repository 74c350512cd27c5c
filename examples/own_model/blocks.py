from torch import nn


def conv_block(before: int, after: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, 3, padding=1), nn.GroupNorm(4, after), nn.GELU(), nn.MaxPool2d(2)
    )

"""A model that asks for more memory than there is."""

from pathlib import Path

import numpy
import torch

from mnistlab.models.mlp import MLP


class Greedy(MLP):
    def __init__(self, in_channels, num_classes, image_size, **rest):
        if Path("constructor").exists():
            torch.empty(1 << 60, dtype=torch.uint8)
        super().__init__(in_channels, num_classes, image_size, **rest)

    def forward(self, x):
        if Path("forward").exists():
            numpy.empty(1 << 60, numpy.uint8)
        return super().forward(x)

"""RandAugment (Cubuk et al., 2020), as torchvision has it."""

import torch
from torch import nn
from torchvision import transforms


class RandAugment(nn.Module):
    def __init__(self, operations=2, magnitude=9):
        super().__init__()
        self.augment = transforms.RandAugment(operations, magnitude)

    def forward(self, model, batch, number):
        pixels = torch.stack([self.augment(image) for image in batch.pixels])
        return batch.loss(model(batch.normalise(pixels)))

"""A model and a loss in plain torch. Nothing here knows of mnistlab."""

import torch
from blocks import conv_block
from torch import Tensor, nn


class GatedNet(nn.Module):
    """Two blocks whose channels are weighted by a squeeze-and-excitation gate."""

    def __init__(self, in_channels: int, num_classes: int, image_size: tuple[int, int], width: int) -> None:
        super().__init__()
        self.features = nn.Sequential(conv_block(in_channels, width), conv_block(width, 2 * width))
        self.gate = nn.Linear(2 * width, 2 * width)
        self.head = nn.Linear(2 * width * (image_size[0] // 4) * (image_size[1] // 4), num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.features(x)
        x = x * torch.sigmoid(self.gate(x.mean(dim=(2, 3))))[:, :, None, None]
        return self.head(x.flatten(1))


class FocalLoss(nn.Module):
    """Cross-entropy that counts easy images for less."""

    def __init__(self, gamma: int) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        losses = nn.functional.cross_entropy(scores, labels, reduction="none")
        return ((1 - torch.exp(-losses)) ** self.gamma * losses).mean()

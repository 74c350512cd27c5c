import torch
from torch import nn


class Net(nn.Module):
    """Rows of the image as tokens."""

    def __init__(self, num_classes, width=16):
        super().__init__()
        self.embed, self.head = nn.Linear(28, width), nn.Linear(width, num_classes)
        self.positions = nn.Parameter(nn.init.trunc_normal_(torch.empty(7, width), std=0.2))
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.1, batch_first=True)

    def forward(self, x):
        return self.head(self.block(self.embed(x[:, 0, ::4]) + self.positions).mean(1))

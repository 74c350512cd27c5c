import blocklib
from torch import nn


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), blocklib.Linear(784, 10))


class Scaled(Net):
    def forward(self, x):
        return super().forward(x) * blocklib.GAIN

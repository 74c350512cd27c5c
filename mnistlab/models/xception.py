from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d


def separable(before: int, after: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, before, 3, padding=1, groups=before, bias=False),
        nn.Conv2d(before, after, 1, bias=False),
        nn.BatchNorm2d(after),
    )


class Block(nn.Module):
    """Separable convolutions through `widths`. A block that changes the width also halves the map."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.residual = nn.Sequential()
        for before, after in pairwise(widths):
            self.residual.extend([nn.ReLU(), separable(before, after)])
        self.shortcut = nn.Sequential()
        if widths[0] != widths[-1]:
            self.residual.append(nn.MaxPool2d(3, stride=2, padding=1))
            self.shortcut.extend(
                [nn.Conv2d(widths[0], widths[-1], 1, 2, bias=False), nn.BatchNorm2d(widths[-1])]
            )

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x) + self.shortcut(x)


class Xception(nn.Module):
    """Chollet (2017)."""

    smallest_input = 7

    def __init__(self, in_channels: int, num_classes: int) -> None:
        super().__init__()
        self.entry = nn.Sequential(
            *(nn.Conv2d(in_channels, 32, 3, stride=2, bias=False), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU()),
            *(Block(64, 128, 128), Block(128, 256, 256), Block(256, 728, 728)),
        )
        self.middle = nn.Sequential(*(Block(728, 728, 728, 728) for _ in range(8)))
        self.exit = nn.Sequential(
            Block(728, 728, 1024), separable(1024, 1536), nn.ReLU(), separable(1536, 2048), nn.ReLU()
        )
        self.head = nn.Linear(2048, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(adaptive_avg_pool2d(self.exit(self.middle(self.entry(x))), 1).flatten(1))

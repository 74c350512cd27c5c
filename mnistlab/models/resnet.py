from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, max_pool2d

from mnistlab.models.initialisers import initialise

BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3)}


def normed_conv(before: int, after: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after)
    )


class Block(nn.Module):
    """Two 3x3 convolutions, or a bottleneck if it ends wider than `width`."""

    def __init__(self, before: int, width: int, after: int, stride: int) -> None:
        super().__init__()
        if after == width:
            layers = [normed_conv(before, width, 3, stride), nn.ReLU(), normed_conv(width, after, 3)]
        else:
            layers = [normed_conv(before, width, 1), nn.ReLU(), normed_conv(width, width, 3, stride)]
            layers += [nn.ReLU(), normed_conv(width, after, 1)]
        self.residual = nn.Sequential(*layers)
        self.shortcut = (
            nn.Identity() if (before, stride) == (after, 1) else normed_conv(before, after, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.residual(x) + self.shortcut(x)).relu()


class ResNet(nn.Module):
    """The ImageNet ResNets of He et al. (2015)."""

    def __init__(
        self, in_channels: int, num_classes: int, depth: int = 18, width: int = 64, dropout: float = 0.0
    ) -> None:
        super().__init__()
        if depth not in BLOCKS:
            raise ValueError(f"depth must be 18, 34 or 50, not {depth}")
        self.stem = normed_conv(in_channels, width, 7, stride=2)
        self.blocks, channels = nn.Sequential(), width
        for stage, count in enumerate(BLOCKS[depth]):
            for i in range(count):
                after = (4 * width if depth == 50 else width) << stage
                self.blocks.append(Block(channels, width << stage, after, stride=2 if stage and not i else 1))
                channels = after
        initialise(self)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(channels, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = max_pool2d(self.stem(x).relu(), 3, stride=2, padding=1)
        return self.head(self.dropout(adaptive_avg_pool2d(self.blocks(x), 1).flatten(1)))

from collections.abc import Sequence

from torch import Tensor, nn


class VGG(nn.Module):
    """A small net in the style of VGG: stages of 3x3 convolutions with batch norm, each ending in a pool."""

    smallest_input = 16

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        image_size: tuple[int, int],
        stages: Sequence[Sequence[int]] = ((32, 32), (64, 64), (128, 128)),
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.features, channels = nn.Sequential(), in_channels
        for stage in stages:
            for i, filters in enumerate(stage, 1):
                self.features.append(nn.Conv2d(channels, filters, 3, padding=1, bias=False))
                if i == len(stage):
                    self.features.append(nn.MaxPool2d(2))  # first, so that the norm has a quarter of the work
                self.features.extend([nn.BatchNorm2d(filters), nn.ReLU()])
                channels = filters
        height, width = (side >> len(stages) for side in image_size)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(channels * height * width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.dropout(self.features(x).flatten(1)))

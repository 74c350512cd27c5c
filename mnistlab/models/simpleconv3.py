from torch import Tensor, nn


class SimpleConv3(nn.Module):
    """The net of Chainer's image-folder tutorial, with the batch norms that it declares put to use."""

    smallest_input = 15

    def __init__(self, in_channels: int, num_classes: int, image_size: tuple[int, int]) -> None:
        super().__init__()
        self.features = nn.Sequential()
        height, width = image_size
        for before, after in ((in_channels, 12), (12, 24), (24, 48)):
            self.features.extend([nn.Conv2d(before, after, 3, stride=2), nn.BatchNorm2d(after), nn.ReLU()])
            height, width = (height - 1) // 2, (width - 1) // 2
        self.classifier = nn.Sequential(
            nn.Linear(48 * height * width, 1200),
            nn.ReLU(),
            nn.Linear(1200, 128),
            nn.ReLU(),
            nn.Linear(128, num_classes),
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))

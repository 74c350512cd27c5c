from torch import Tensor, nn

from mnistlab.models.initialisers import initialise


class AlexNet(nn.Module):
    """The single-tower AlexNet (Krizhevsky, 2014). Its first linear layer fits the input size."""

    smallest_input = 63

    def __init__(
        self, in_channels: int, num_classes: int, image_size: tuple[int, int], dropout: float = 0.5
    ) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(in_channels, 64, 11, stride=4, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
            *(nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
            *(nn.Conv2d(192, 384, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU()),
            *(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2)),
        )
        height, width = ((side - 31) // 32 for side in image_size)
        self.classifier = nn.Sequential(
            *(nn.Dropout(dropout), nn.Linear(256 * height * width, 4096), nn.ReLU()),
            *(nn.Dropout(dropout), nn.Linear(4096, 4096), nn.ReLU()),
            nn.Linear(4096, num_classes),
        )
        initialise(self.features)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.features(x).flatten(1))

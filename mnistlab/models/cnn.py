from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from mnistlab.models.initialisers import initialise


class CNN(nn.Module):
    """A LeNet, as in Apache SINGA's example."""

    smallest_input = 16

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        image_size: tuple[int, int],
        filters: Sequence[int] = (20, 50),
        kernel_size: int = 5,
        hidden_size: int = 500,
        dropout: float = 0.0,
        init: str = "he",
    ) -> None:
        super().__init__()
        first, second = filters
        height, width = (((side - kernel_size + 1) // 2 - kernel_size + 1) // 2 for side in image_size)
        self.conv1 = nn.Conv2d(in_channels, first, kernel_size)
        self.conv2 = nn.Conv2d(first, second, kernel_size)
        self.hidden = nn.Linear(second * height * width, hidden_size)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden_size, num_classes)
        initialise(self, init)

    def forward(self, x: Tensor) -> Tensor:
        x = max_pool2d(self.conv1(x).relu(), 2)
        x = max_pool2d(self.conv2(x).relu(), 2)
        return self.head(self.dropout(self.hidden(x.flatten(1)).relu()))

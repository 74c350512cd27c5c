import math

from torch import Tensor, nn

from mnistlab.models.initialisers import initialise


class MLP(nn.Module):
    """One hidden layer, as in Apache SINGA's example."""

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        image_size: tuple[int, int],
        hidden_size: int = 100,
        init: str = "he",
    ) -> None:
        super().__init__()
        self.hidden = nn.Linear(in_channels * math.prod(image_size), hidden_size)
        self.head = nn.Linear(hidden_size, num_classes)
        initialise(self, init)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(x.flatten(1)).relu())

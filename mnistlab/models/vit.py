import torch
from torch import Tensor, nn


class ViT(nn.Module):
    """A small vision transformer (Dosovitskiy et al., 2021). It averages its patches, with no class token."""

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        image_size: tuple[int, int],
        patches: int = 4,
        width: int = 64,
        depth: int = 2,
        heads: int = 4,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        high, wide = (-(-side // patches) for side in image_size)
        down, across = -(-image_size[0] // high), -(-image_size[1] // wide)
        self.pad = nn.ZeroPad2d((0, across * wide - image_size[1], 0, down * high - image_size[0]))
        self.embed = nn.Conv2d(in_channels, width, (high, wide), stride=(high, wide))
        self.positions = nn.Parameter(0.2 * torch.randn(down * across, width))
        self.blocks = nn.Sequential()
        for _ in range(depth):
            self.blocks.append(
                nn.TransformerEncoderLayer(
                    width, heads, 2 * width, dropout, "gelu", batch_first=True, norm_first=True
                )
            )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.embed(self.pad(x)).flatten(2).transpose(1, 2) + self.positions
        return self.head(self.norm(self.blocks(tokens)).mean(1))

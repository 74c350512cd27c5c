"""A small transformer that learns to spell out sums, character by character, with AdamW and clipping."""

import argparse
import random

import torch
import torch.nn.functional as F
from torch import nn

CONTEXT, WIDTH = 64, 128


class Model(nn.Module):
    def __init__(self, letters: int) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(letters, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(
            WIDTH, 4, 4 * WIDTH, 0.1, "gelu", batch_first=True, norm_first=True
        )
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.scores = nn.Linear(WIDTH, letters)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        x = self.letters(text) + self.places(torch.arange(text.shape[1]))
        mask = nn.Transformer.generate_square_subsequent_mask(text.shape[1])
        return self.scores(self.layers(x, mask, is_causal=True))


parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--limit", type=int, default=1600, help="passages in an epoch")
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()
random.seed(args.seed)
torch.manual_seed(args.seed)

pairs = [(random.randrange(20), random.randrange(20)) for _ in range(5000)]
corpus = " ".join(f"{a} and {b} make {a + b}." for a, b in pairs)
alphabet = sorted(set(corpus))
data = torch.tensor([alphabet.index(letter) for letter in corpus])
model = Model(len(alphabet))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

for epoch in range(1, args.epochs + 1):
    losses = []
    for starts in torch.randint(len(data) - CONTEXT, (args.limit, 1)).split(32):
        passages = data[starts + torch.arange(CONTEXT + 1)]
        loss = F.cross_entropy(model(passages[:, :-1]).flatten(0, 1), passages[:, 1:].flatten())
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    print(f"epoch {epoch}  loss {sum(losses) / len(losses):.4f}")

model.eval()
with torch.no_grad():
    text = data[None, :1]
    for _ in range(CONTEXT - 1):
        text = torch.cat([text, torch.multinomial(model(text)[:, -1].softmax(-1), 1)], dim=1)
print("".join(alphabet[i] for i in text[0]))
torch.save(model.state_dict(), "language.pt")

"""A variational autoencoder of linear layers, with Adam."""

import digits
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.utils.data import DataLoader

args = digits.arguments(epochs=10, batch_size=128)
torch.manual_seed(args.seed)
train = DataLoader(digits.load(args, "train")[0].flatten(1) / 255, args.batch_size, shuffle=True)
encoder = nn.Sequential(nn.Linear(784, 400), nn.ReLU(), nn.Linear(400, 2 * 20))
decoder = nn.Sequential(nn.Linear(20, 400), nn.ReLU(), nn.Linear(400, 784))
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-3)

for epoch in range(1, args.epochs + 1):
    total = 0.0
    for images in train:
        mean, log_variance = encoder(images).chunk(2, dim=1)
        code = Normal(mean, (log_variance / 2).exp())
        error = F.binary_cross_entropy_with_logits(decoder(code.rsample()), images, reduction="sum")
        loss = (error + kl_divergence(code, Normal(0.0, 1.0)).sum()) / len(images)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    print(f"epoch {epoch}  loss {total / len(train):.4f}")
torch.save([encoder.state_dict(), decoder.state_dict()], "vae.pt")

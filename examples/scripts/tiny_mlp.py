"""A model so small that a step is nearly all Python. It names a metric, and leaves seeding to mnistlab."""

import digits
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import mnistlab

args = digits.arguments(epochs=20, batch_size=32)
(images, labels), (test_images, test_labels) = (digits.load(args, split) for split in ("train", "test"))
train = DataLoader(TensorDataset(images / 255, labels), args.batch_size, shuffle=True)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
optimizer = torch.optim.Adam(model.parameters())

for epoch in range(1, args.epochs + 1):
    total = 0.0
    for x, y in train:
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    accuracy = (model(test_images / 255).argmax(1) == test_labels).float().mean()
    mnistlab.log(test_accuracy=accuracy)
    print(f"epoch {epoch}  loss {total / len(train):.4f}  accuracy {accuracy:.4f}")
torch.save(model.state_dict(), "tiny_mlp.pt")

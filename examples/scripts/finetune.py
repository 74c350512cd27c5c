"""Fine-tuning timm's pretrained ResNet-18 at 64 pixels, with AdamW and a cosine schedule."""

import digits
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

args = digits.arguments(epochs=2, batch_size=64)
torch.manual_seed(args.seed)
train = DataLoader(TensorDataset(*digits.load(args, "train")), args.batch_size, shuffle=True)
test = DataLoader(TensorDataset(*digits.load(args, "test")), 250)
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, weight_decay=0.05)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs * len(train))


def scores(images: torch.Tensor) -> torch.Tensor:
    grey = F.interpolate(images[:, None] / 255, size=64, mode="bilinear")
    return model(((grey - 0.45) / 0.23).repeat(1, 3, 1, 1))


for epoch in range(1, args.epochs + 1):
    model.train()
    losses = []
    for images, labels in train:
        loss = F.cross_entropy(scores(images), labels, label_smoothing=0.1)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    model.eval()
    with torch.inference_mode():
        hits = torch.cat([scores(images).argmax(1) == labels for images, labels in test])
    print(f"epoch {epoch}  loss {sum(losses) / len(losses):.4f}  accuracy {hits.float().mean():.4f}")
torch.save(model.state_dict(), "finetune.pt")

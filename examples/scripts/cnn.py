"""A plain loop: a small CNN, Adadelta and StepLR, with torchvision's transforms in a DataLoader worker."""

import digits
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class Pictures(Dataset):
    def __init__(self, images: torch.Tensor, labels: torch.Tensor, *augment: nn.Module) -> None:
        self.images, self.labels = images.numpy(), labels.tolist()
        self.transform = transforms.Compose(
            [*augment, transforms.ToTensor(), transforms.Normalize(0.13, 0.31)]
        )

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 32, 3), nn.Conv2d(32, 64, 3)
        self.hidden, self.scores = nn.Linear(64 * 12 * 12, 128), nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = F.max_pool2d(F.relu(self.second(F.relu(self.first(x)))), 2)
        x = F.dropout(x, 0.25, self.training).view(len(x), -1)
        x = F.dropout(F.relu(self.hidden(x)), 0.5, self.training)
        return F.log_softmax(self.scores(x), dim=1)


def main() -> None:
    args = digits.arguments(epochs=3, batch_size=64)
    torch.manual_seed(args.seed)
    pictures = Pictures(*digits.load(args, "train"), transforms.RandomCrop(28, padding=2))
    train = DataLoader(pictures, args.batch_size, shuffle=True, num_workers=1)
    test = DataLoader(Pictures(*digits.load(args, "test")), 500)
    model = Net()
    optimizer = torch.optim.Adadelta(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=1, gamma=0.7)
    for epoch in range(1, args.epochs + 1):
        model.train()
        total = 0.0
        for images, labels in train:
            optimizer.zero_grad()
            loss = F.nll_loss(model(images), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
        scheduler.step()
        model.eval()
        with torch.no_grad():
            hits = torch.cat([model(images).argmax(1) == labels for images, labels in test])
        print(f"epoch {epoch}  loss {total / len(train):.4f}  accuracy {hits.float().mean():.4f}")
    torch.save(model.state_dict(), "cnn.pt")


if __name__ == "__main__":
    main()

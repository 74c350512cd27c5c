"""The tuned script on an image folder, with a DataLoader that decodes every epoch.

python -m benchmarks.peers.with_dataloader FOLDER EPOCHS WORKERS
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset

from benchmarks.peers.tuned import network, optimizer


class ImageFolder(Dataset):
    def __init__(self, root: Path) -> None:
        folders = sorted(path for path in root.iterdir() if path.is_dir())
        self.samples = [
            (str(file), label) for label, folder in enumerate(folders) for file in folder.iterdir()
        ]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        return torch.from_numpy(np.array(Image.open(path).convert("RGB"))), label


def prepared(images: Tensor) -> Tensor:
    return images.float().sub_(120).div_(64).permute(0, 3, 1, 2)


def main(root: Path, epochs: int, workers: int) -> None:
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    train = DataLoader(ImageFolder(root / "train"), 64, shuffle=True, **options)
    test = DataLoader(ImageFolder(root / "test"), 250, **options)
    model = network("cnn", channels=3, side=32)
    sgd = optimizer(model)
    for _ in range(epochs):
        for images, labels in train:
            sgd.zero_grad()
            cross_entropy(model(prepared(images)), labels).backward()
            sgd.step()
        with torch.inference_mode():
            print(sum(int((model(prepared(images)).argmax(1) == labels).sum()) for images, labels in test))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))

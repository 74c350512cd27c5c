"""A plain script for one epoch of a pretrained ResNet-18 at 96 px, with the images in memory.

python -m benchmarks.peers.finetuning FOLDER
"""

import json
import sys
import time

import timm
import torch
from torch.nn.functional import cross_entropy, interpolate

from mnistlab.data.load import load_dataset

BATCH, SIDE = 64, 96


def main(folder: str) -> None:
    data = load_dataset(folder)
    torch.manual_seed(0)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(data.classes))
    model = model.to(memory_format=torch.channels_last)
    mean, std = (255 * torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    (images, labels), (test_images, test_labels) = (
        (torch.tensor(split.images).permute(0, 3, 1, 2), torch.tensor(split.labels))
        for split in (data.train, data.test)
    )

    def scores(pixels: torch.Tensor) -> torch.Tensor:
        return model(interpolate((pixels - mean) / std, SIDE, mode="bilinear"))

    optimizer, start = torch.optim.AdamW(model.parameters(), fused=True), time.perf_counter()
    batches = torch.randperm(len(labels)).split(BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.5e-3, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        cross_entropy(scores(images.permute(0, 2, 3, 1)[rows].permute(0, 3, 1, 2)), labels[rows]).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.inference_mode():
        guesses = torch.cat([scores(part).argmax(1) for part in test_images.split(250)])
    accuracy = (guesses == test_labels).float().mean().item()
    print(json.dumps({"epochs": [{"test_accuracy": accuracy, "elapsed_s": time.perf_counter() - start}]}))


if __name__ == "__main__":
    main(sys.argv[1])

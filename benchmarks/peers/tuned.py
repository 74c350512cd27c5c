"""A tuned PyTorch script: data in memory, channels-last, fused SGD, all cores, no DataLoader.

python -m benchmarks.peers.tuned MODEL DATA.npz BATCH EPOCHS [--mlflow]
"""

import json
import sys
import time

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy


def network(name: str, channels: int = 1, side: int = 28) -> nn.Module:
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 100), nn.ReLU(inplace=True), nn.Linear(100, 10))
    features = 50 * (((side - 4) // 2 - 4) // 2) ** 2
    # Pooling before the ReLU is the same function, and faster.
    return nn.Sequential(
        *(nn.Conv2d(channels, 20, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU(inplace=True)),
        *(nn.Flatten(), nn.Linear(features, 500), nn.ReLU(inplace=True), nn.Linear(500, 10)),
    ).to(memory_format=torch.channels_last)


def optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-5, fused=True)


def load(path: str, split: str) -> tuple[Tensor, Tensor]:
    with np.load(path) as arrays:
        images, labels = torch.from_numpy(arrays[f"x_{split}"]), torch.from_numpy(arrays[f"y_{split}"])
    return images.float().sub_(33.3).div_(78.6).permute(0, 3, 1, 2), labels


def main(name: str, path: str, batch: int, epochs: int, track: bool) -> None:
    if track:
        import mlflow

        mlflow.start_run()
        mlflow.log_params({"model": name, "batch_size": batch, "epochs": epochs, "lr": 0.01})
    torch.manual_seed(0)
    (images, labels), (test_images, test_labels) = load(path, "train"), load(path, "test")
    model = network(name)
    sgd, results, step = optimizer(model), [], 0
    for _ in range(epochs):
        start = time.perf_counter()
        for rows in torch.randperm(len(labels)).split(batch):
            scores, targets = model(images.index_select(0, rows)), labels[rows]
            loss = cross_entropy(scores, targets)
            sgd.zero_grad()
            loss.backward()
            sgd.step()
            step += 1
            if track and step % 50 == 0:
                accuracy = (scores.argmax(1) == targets).float().mean().item()
                mlflow.log_metrics({"loss": loss.item(), "accuracy": accuracy}, step)
        with torch.inference_mode():
            guesses = torch.cat([model(part).argmax(1) for part in test_images.split(250)])
        accuracy = (guesses == test_labels).float().mean().item()
        results.append({"test_accuracy": accuracy, "elapsed_s": time.perf_counter() - start})
        if track:
            mlflow.log_metrics(results[-1], step)
    if track:
        torch.save(model.state_dict(), "weights.pt")
        mlflow.log_artifact("weights.pt")
        mlflow.end_run()
    print(json.dumps({"epochs": results}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), "--mlflow" in sys.argv)

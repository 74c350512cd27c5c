"""MNIST for the scripts beside this one: from a folder of IDX files, or else the sample in mnistlab."""

import argparse
import gzip
from importlib.resources import files
from pathlib import Path

import numpy as np
import torch


def arguments(epochs: int, batch_size: int) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=epochs)
    parser.add_argument("--batch-size", type=int, default=batch_size)
    parser.add_argument("--data", type=Path, help="a folder with MNIST's four .gz files")
    parser.add_argument("--limit", type=int, help="use only this many images of each split")
    parser.add_argument("--seed", type=int, default=1)
    return parser.parse_args()


def load(args: argparse.Namespace, split: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Bytes of shape [N, 28, 28], and labels."""
    if args.data:
        stem = "train" if split == "train" else "t10k"
        images, labels = (
            np.frombuffer(gzip.decompress((args.data / f"{stem}-{name}-ubyte.gz").read_bytes()), np.uint8)
            for name in ("images-idx3", "labels-idx1")
        )
        images, labels = images[16:], labels[8:]
    else:
        with np.load(str(files("mnistlab") / "data" / "mnist-mini.npz")) as sample:
            images, labels = sample[f"x_{split}"], sample[f"y_{split}"]
    return torch.tensor(images).view(-1, 28, 28)[: args.limit], torch.tensor(labels).long()[: args.limit]

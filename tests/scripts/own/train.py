"""A script with the habits that scripts have. It seeds nothing, and reads and writes files."""

import argparse
import os
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from network import WIDTH
from torch import nn
from torch.utils.data import DataLoader, Dataset

import mnistlab


class Rows(Dataset):
    def __init__(self):
        self.files = list(Path("data").iterdir())
        assert self.files == list(Path("data").glob("*")) == sorted(self.files)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        row = torch.from_numpy(np.load(self.files[index]))
        return (row[:4] + 0.01 * torch.randn(4) + 0.01 * random.random()).sin(), row[4:]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--start", help="how DataLoader workers are started")
    args = parser.parse_args()
    shift = np.random.default_rng().normal() + np.random.rand() + len(next(iter({"a", "bb", "ccc", "dddd"})))
    model = nn.Sequential(nn.Linear(4, WIDTH), nn.BatchNorm1d(WIDTH), nn.GELU(), nn.Linear(WIDTH, 1))
    if (args.out / "last.pt").exists():
        model.load_state_dict(torch.load(args.out / "last.pt"))
    args.out.mkdir(exist_ok=True)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    workers = {"num_workers": 1, "multiprocessing_context": args.start} if args.start else {}
    for epoch in range(1 if args.start else 2):
        for x, y in DataLoader(Rows(), 20, shuffle=True, **workers):
            loss = (model(x) - y - shift).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print("loss", loss.item())
        mnistlab.log({"val/loss@1": loss}, test_accuracy=np.float32(0.75), epoch_seconds=time.time())
        torch.save(model.state_dict(), args.out / "next.pt")
        (args.out / "next.pt").replace(args.out / "last.pt")
        with Path("log.txt").open("a") as log:
            print(epoch, os.getpid(), file=log)
    subprocess.run([sys.executable, "-c", "import os; open('other.txt', 'w').write(str(os.getpid()))"])


if __name__ == "__main__":
    main()

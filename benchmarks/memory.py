"""The peak memory of training on large images. As a program, it takes one side's steps."""

import sys

import numpy as np
import torch

from benchmarks import steps
from benchmarks.measuring import peak_megabytes
from benchmarks.tables import Options, Rows, against
from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.models.resnet import ResNet
from mnistlab.training.components import Code
from mnistlab.training.trainer import open_trainer

SIDE, BATCH, STEPS = 512, 16, 3


def take_steps(who: str) -> None:
    data = steps.synthetic((SIDE, SIDE, 3), STEPS * BATCH)
    if who == "mnistlab":
        config = compose(Request("resnet18", "mnist", [], {"batch_size": BATCH})).config
        with open_trainer(config, data, Code()) as trainer:
            for done, batch in enumerate(trainer.batches.training(0)):
                trainer.step(batch, done)()
        return
    images = data.train.images[:BATCH].transpose(0, 3, 1, 2) / np.float32(255)
    step = steps.torch_step(ResNet(3, 10), images, getattr(torch, who))
    del images
    for _ in range(STEPS):
        step()


def against_torch(_: Options) -> Rows:
    yield ["peak memory", "mnistlab", "torch", "ratio"]
    ours, *theirs = (
        peak_megabytes(f"benchmarks.memory {who}")
        for who in ("mnistlab", "channels_last", "contiguous_format")
    )
    yield [f"`resnet18` at {SIDE} px, batch {BATCH}", *against(ours, min(theirs), "MB")]


if __name__ == "__main__":
    take_steps(sys.argv[1])

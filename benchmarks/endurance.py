"""Whether a long run slows down or grows."""

import statistics
import time
from itertools import pairwise

import psutil

import mnistlab
from benchmarks.measuring import megabytes, timed
from benchmarks.tables import Options, Rows
from mnistlab.training.events import EpochFinished, Event


def drift(seconds: list[float]) -> str:
    return f"{statistics.median(seconds[80:]) / statistics.median(seconds[20:40]):.2f}"


def watched(model: str, dataset: str) -> list[str]:
    """By the wall clock, so that checkpoints and tracking count. A fixed loop shows the machine's drift."""
    ends, loops, sizes = [time.perf_counter()], [], []

    def observe(event: Event) -> None:
        if isinstance(event, EpochFinished):
            ends.append(time.perf_counter())
            loops.append(timed(sum, range(200_000)))
            sizes.append(megabytes(psutil.Process(), mapped_files=False))

    mnistlab.train(model, dataset, max_epoch=100, observer=observe)
    epochs = [later - earlier for earlier, later in pairwise(ends)]
    return [drift(epochs), drift(loops), f"{sizes[29]:.0f} MB", f"{sizes[-1]:.0f} MB"]


def hundred_epochs(_: Options) -> Rows:
    yield ["", "epoch time, late / early", "a fixed loop's", "memory at epoch 30", "at epoch 100"]
    for model, dataset in (("mlp", "mnist"), ("cnn", "mnist-mini")):
        yield [f"`train {model} {dataset} -m 100`", *watched(model, dataset)]

"""A step on more and more threads, against torch on as many."""

import loky

from benchmarks.steps import CASES, built_in, side_by_side
from benchmarks.tables import Options, Rows, cell

MODELS = ("mlp", "cnn", "vgg", "resnet18", "resnet18, 224 px")


def against_torch(options: Options) -> Rows:
    """Each cell has mnistlab's milliseconds, and torch's over those."""
    counts = [count for count in (1, 2, 4, 8, 16, 32) if count <= loky.cpu_count()]
    yield ["step on threads", *counts]
    for name in MODELS:
        words, shape, batch = CASES[name]
        cells = []
        for count in counts:
            with built_in(f"{words} device.threads={count}", shape, batch) as trainer:
                ours, torchs = side_by_side(trainer, options.rounds)
            cells.append(f"{cell(ours)} ms, {torchs / ours:.2f}")
        yield [name, *cells]

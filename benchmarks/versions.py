"""Whether numerics version 2 trains as well as version 1: a short `cifar` recipe, on fixed seeds.

python -m benchmarks.versions DATASET
"""

import statistics
import sys

from benchmarks.tables import Rows, print_table
from mnistlab.api.active_run import load_data
from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.training.components import Code
from mnistlab.training.trainer import open_trainer

SEEDS, EPOCHS = range(6), 2


def accuracy(dataset: str, seed: int, legacy: bool) -> float:
    config = compose(
        Request(None, dataset, ["experiment=cifar", f"seed={seed}"], {"max_epoch": EPOCHS})
    ).config
    with open_trainer(config, load_data(config), Code(legacy=legacy)) as trainer:
        trainer.fit(lambda _: None)
    return trainer.history.epochs[-1]["test_accuracy"]


def compared(dataset: str) -> Rows:
    yield ["version", *(f"seed {seed}" for seed in SEEDS), "mean", "deviation"]
    for version in (1, 2):
        found = [accuracy(dataset, seed, legacy=version == 1) for seed in SEEDS]
        yield [
            version,
            *(f"{each:.4f}" for each in (*found, statistics.mean(found), statistics.stdev(found))),
        ]


if __name__ == "__main__":
    print_table(compared(sys.argv[1]))

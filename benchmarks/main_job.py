"""Whole commands on MNIST."""

import json
import shutil
import statistics
from functools import partial
from tempfile import TemporaryDirectory

from benchmarks.inputs import write_npz
from benchmarks.measuring import finish, medians, peak_megabytes, run, seconds, start, timed
from benchmarks.tables import Options, Rows, against

OURS = "mnistlab train cnn mnist -m 1 -b 64"
TUNED = "benchmarks.peers.tuned cnn {} 64 1 --mlflow"
LIGHTNING = "benchmarks.peers.with_lightning {}"
TRIALS = 8


def epoch_seconds(command: str) -> float:
    return statistics.median(epoch["elapsed_s"] for epoch in json.loads(run(command))["epochs"])


def in_new_folder(command: str) -> float:
    with TemporaryDirectory(dir=".") as folder:
        return seconds(command.format("../mnist.npz"), folder)


def in_this_folder(command: str) -> float:
    return seconds(command.format("mnist.npz"))


def sweep() -> float:
    shutil.rmtree("runs")  # or the trials would be found done
    return seconds(f"mnistlab sweep cnn mnist -m 1 -b 64 seed=range({TRIALS})")


def two_at_once() -> None:
    for process in [start(OURS), start(OURS)]:
        finish(process)


def against_peers(options: Options) -> Rows:
    write_npz("mnist.npz")
    run(OURS)  # compiles the kernels and makes the store
    yield ["", "peer", "mnistlab", "peer", "ratio"]
    for title, model, batch, epochs in (
        ("`cnn` epoch with evaluation, batch 64", "cnn", 64, 1),
        ("`mlp` epoch with evaluation, batch 128: a command's first", "mlp", 128, 1),
        ("the same: median of 15", "mlp", 128, 15),
    ):
        commands = (
            f"mnistlab train {model} mnist -m {epochs} -b {batch} --json",
            f"benchmarks.peers.tuned {model} mnist.npz {batch} {epochs}",
        )
        times = medians(options.rounds, *(partial(epoch_seconds, each) for each in commands))
        yield [title, "tuned script", *against(*times)]
    for title, measure in ((f"`{OURS}`", in_this_folder), ("the same in an empty folder", in_new_folder)):
        trials = (partial(measure, each) for each in (OURS, TUNED, LIGHTNING))
        ours, tuned, lightning = medians(options.rounds, *trials)
        yield [title, "tuned script with MLflow", *against(ours, tuned)]
        yield ["", "Lightning with MLflow", *against(ours, lightning)]
    peaks = peak_megabytes(OURS), peak_megabytes(TUNED.format("mnist.npz"))
    yield ["its peak memory, with the tracker (one run)", "tuned script with MLflow", *against(*peaks, "MB")]
    alone, together = medians(options.rounds, partial(seconds, OURS), partial(timed, two_at_once))
    yield ["one such run", "two such runs at once", *against(alone, together)]
    times = sweep(), sum(in_this_folder(TUNED) for _ in range(TRIALS))
    yield [
        f"a sweep of {TRIALS} such runs (one run)",
        "tuned script with MLflow, in a loop",
        *against(*times),
    ]


def first_use(_: Options) -> Rows:
    yield ["", "first use, s", "later, s"]
    others = [f"mnistlab train {model} mnist-mini trainer.max_steps=2" for model in ("resnet18", "vit")]
    for command in (OURS, *others, "mnistlab verify-repro --reference"):
        with TemporaryDirectory() as cache:
            yield [f"`{command}`", *(seconds(command, NUMBA_CACHE_DIR=cache) for _ in range(2))]

"""Loading image folders, and training on them."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil

from benchmarks.inputs import write_folder, write_listed, write_parquet
from benchmarks.measuring import medians, peak_megabytes, seconds
from benchmarks.tables import Options, Rows, against

LOAD = "benchmarks.just_load images"
TRAIN = "mnistlab train cnn images -m 5"
DATALOADER = "benchmarks.peers.with_dataloader images 5"
PILLOW = "benchmarks.peers.with_pillow images"


def uncached(measure: Callable[..., float], command: str, *arguments: object) -> float:
    with TemporaryDirectory() as cache:
        return measure(command, *arguments, MNISTLAB_CACHE=cache)


def against_peers(options: Options) -> Rows:
    if options.folder:
        Path("images").symlink_to(options.folder)
    else:
        write_folder(Path("images"), 60_000, 32)
    with TemporaryDirectory() as cache:
        cached = partial(seconds, LOAD, MNISTLAB_CACHE=cache)
        cached()  # also warms the operating system's file cache
        trials = partial(uncached, seconds, LOAD), cached, partial(seconds, PILLOW)
        first, later, pillow = medians(options.rounds, *trials)
    yield ["", "peer", "mnistlab", "peer", "ratio"]
    yield ["first load", "serial Pillow loop", *against(first, pillow)]
    yield ["later loads", "serial Pillow loop", *against(later, pillow)]
    loaders = (partial(seconds, f"{DATALOADER} {workers}") for workers in (0, 1))
    ours, *theirs = medians(options.rounds, partial(uncached, seconds, TRAIN), *loaders)
    yield ["5 `cnn` epochs, first load included", "DataLoader", *against(ours, min(theirs))]


def layouts(options: Options) -> Rows:
    """The first load of the same images from class folders, from a table of labels and from Parquet."""
    writers = {"folders": write_folder, "table": write_listed, "parquet": write_parquet}
    yield ["images", "class folders, s", "label table, s", "ratio", "Parquet, s", "ratio"]
    for count in (60_000, 600_000):
        trials = [partial(uncached, seconds, f"benchmarks.just_load {name}") for name in writers]
        for (name, write), trial in zip(writers.items(), trials, strict=True):
            write(Path(name), count, 32)
            trial()  # warms the operating system's file cache
        folders, table, parquet = medians(options.rounds, *trials)
        yield [f"{count:,}", folders, table, table / folders, parquet, parquet / folders]


def meters() -> np.ndarray:
    """Seconds of user CPU time in this process's descendants, and megabytes read from any disk."""
    return np.array([os.times().children_user, psutil.disk_io_counters().read_bytes / 1e6])


def growth(_: Options) -> Rows:
    yield ["files", "first load, s", "user CPU, µs a file", "read from disk, MB", "peak, MB", "later load, s"]
    for count in (60_000, 600_000):
        write_folder(Path("images"), count, 32)
        peak = uncached(peak_megabytes, LOAD, False)  # also warms the operating system's file cache
        with TemporaryDirectory() as cache:
            before, first = meters(), seconds(LOAD, MNISTLAB_CACHE=cache)
            cpu, disk = (meters() - before).tolist()
            later = seconds(LOAD, MNISTLAB_CACHE=cache)
        yield [f"{count:,}", first, 1e6 * cpu / count, f"{disk:,.0f}", peak, later]

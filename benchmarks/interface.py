"""Every command and public function, once each, on a small and a large input that nothing was tuned to."""

import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import chdir, suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import requests
import torch
from torch import nn

import mnistlab
from benchmarks.inputs import write_folder
from benchmarks.measuring import seconds, start, timed
from benchmarks.scripts import EXAMPLES
from benchmarks.tables import Options, Rows


class Input(NamedTuple):
    model: str
    setting: str
    images: int
    side: int
    suffix: str
    runs: int  # that `runs` lists

    @property
    def data(self) -> str:
        return f"../{self.model}-images"

    @property
    def job(self) -> tuple[str, ...]:
        return self.model, self.data, self.setting, "trainer.max_epochs=1", "trainer.batch_size=48"

    @property
    def grid(self) -> tuple[str, ...]:
        return *self.job, "trainer.max_steps=20", "seed=1,2", "optimizer.lr=0.01,0.02"

    @property
    def script(self) -> tuple[str, ...]:
        return str(EXAMPLES / "tiny_mlp.py"), "--epochs=1", f"--batch-size={max(1, 20_000 // self.images)}"

    @property
    def pair(self) -> list[str]:
        return [str(path) for path in sorted(Path("runs").glob("*/receipt.json"))[:2]]

    @property
    def sweep(self) -> str:
        return next(path.name for path in Path("runs/sweeps").iterdir() if (path / "summary.json").exists())


SMALL = Input("mlp", "model.hidden_size=48", 300, 20, "png", runs=10)
LARGE = Input("resnet18", "model.width=32", 20_000, 40, "jpeg", runs=5000)


class Job(NamedTuple):
    command: str | None  # with the fields of an Input
    function: str | None = None
    arguments: Callable[[Input], tuple[Any, ...]] = lambda _: ()
    keywords: dict[str, Any] = {}  # noqa: RUF012
    before: Callable[[Input], object] = lambda _: None


def forget_store(_: Input) -> None:
    Path("mlflow.db").unlink()


def multiply_runs(given: Input) -> None:
    summary = json.loads(next(Path("runs").glob("*/run.json")).read_text(encoding="utf-8"))
    for number in range(len(list(Path("runs").glob("*/run.json"))), given.runs):
        (folder := Path("runs", f"{number:012x}")).mkdir()
        (folder / "run.json").write_text(json.dumps(summary | {"id": folder.name}), encoding="utf-8")


# In an order in which each finds what it needs.
JOBS = {
    "`--help`": Job("--help"),
    "`data check`, first load": Job("data check {data}"),
    "`config`": Job("config {job}"),
    "`train`, one epoch": Job("train {job}", "train", lambda given: given.job),
    "`verify-repro`, `verify`": Job("verify-repro", "verify"),
    "`evaluate`": Job("evaluate latest", "evaluate"),
    "`load_model`": Job(None, "load_model"),
    "`report`": Job("report", "report"),
    "`bundle`": Job("bundle latest -o run.zip", "bundle", lambda _: ("latest", "run.zip")),
    "`export`": Job("export latest -o model.onnx", "export", lambda _: ("latest", "model.onnx")),
    "`export --int8`": Job(
        "export latest --int8 --max-accuracy-loss 100",
        "export",
        keywords={"int8": True, "max_accuracy_loss": 100},
    ),
    "`predict`, every image": Job(
        "predict model.onnx {data}", "predict", lambda given: ("model.onnx", given.data)
    ),
    "`Runner`, opened for one batch": Job(None, "Runner", lambda given: ("model.onnx", given.side)),
    "`resume`, one more epoch": Job("resume latest -m 2", "resume", lambda _: ("latest",), {"max_epoch": 2}),
    "`compare`, two runs": Job("compare {pair}", "compare", lambda given: tuple(given.pair)),
    "`sweep`, `run_sweep`: 4 trials of 20 steps": Job("sweep {grid}", "run_sweep", lambda given: given.grid),
    "`compare`, `compare_settings`": Job(
        "compare {sweep}:1 {sweep}:2",
        "compare_settings",
        lambda given: (f"{given.sweep}:1", f"{given.sweep}:2"),
    ),
    "`bundle`, `bundle_sweep`": Job(
        "bundle {sweep} -o sweep.zip", "bundle_sweep", lambda given: (given.sweep, "sweep.zip")
    ),
    "`sync`, 6 runs into a new store": Job("sync", "sync", before=forget_store),
    "`shared_tracker`: 5 runs of 20 steps": Job(None, "shared_tracker", lambda given: given.job),
    "`train`, a module and arrays": Job(None, "train_in_memory", lambda given: (given,)),
    "`portable`: 100 products": Job(None, "portable", lambda given: (given.side * given.side,)),
    "`log`: 10,000 calls outside a run": Job(None, "log"),
    "`run`, one epoch of a tiny MLP": Job("run {script}", "run", lambda given: given.script),
    "`verify-repro`, `verify` of that": Job("verify-repro", "verify"),
    "`bundle` of that": Job("bundle latest -o script.zip", "bundle", lambda _: ("latest", "script.zip")),
    "`ui`, until it answers": Job("ui"),
    "`runs`, `list_runs`": Job("runs", "list_runs", before=multiply_runs),
    "`data fetch mnist`, from the mirrors file": Job("data fetch mnist"),
    "`data list`": Job("data list"),
    "`data clean`": Job("data clean"),
}


class Words(dict[str, str]):
    """An Input's fields, as a command line spells them."""

    def __init__(self, given: Input) -> None:
        self.given = given

    def __missing__(self, field: str) -> str:
        value = getattr(self.given, field)
        return value if isinstance(value, str) else " ".join(value)


def ui_seconds() -> float:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    began, server = time.perf_counter(), start(f"mnistlab ui --port {port}", output=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with suppress(requests.ConnectionError):
                requests.get(f"http://127.0.0.1:{port}/health", timeout=60)
                return time.perf_counter() - began
            time.sleep(0.05)
        raise SystemExit("mnistlab ui failed")
    finally:
        server.terminate()
        server.wait()


def serve_one_batch(model: str, side: int) -> None:
    with mnistlab.Runner(model) as runner:
        runner.run(np.zeros((64, side, side, 3), np.uint8))


def train_five_times(*job: str) -> None:
    with mnistlab.shared_tracker():
        for seed in range(5):
            mnistlab.train(*job, "trainer.max_steps=20", seed=seed)


def train_in_memory(given: Input) -> None:
    images = np.random.default_rng(0).random((given.images, 3, given.side, given.side), np.float32)
    module = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10))
    module(torch.from_numpy(images[:1]))
    mnistlab.train(module, (images, np.arange(given.images) % 10), epochs=1)


def multiply_portably(side: int) -> None:
    with mnistlab.portable():
        x = torch.randn(side, side)
        for _ in range(100):
            x @ x


def log_often() -> None:
    for step in range(10_000):
        mnistlab.log(loss=step)


def as_command(job: Job, given: Input) -> float | None:
    if job.command == "ui":
        return ui_seconds()
    return seconds(f"mnistlab {job.command.format_map(Words(given))}") if job.command else None


def as_function(job: Job, given: Input) -> float | None:
    if job.function is None:
        return None
    uses = {"Runner": serve_one_batch, "shared_tracker": train_five_times}
    uses |= {"train_in_memory": train_in_memory, "portable": multiply_portably, "log": log_often}
    function = uses.get(job.function) or getattr(mnistlab, job.function)
    return timed(function, *job.arguments(given), **job.keywords)


def column(measure: Callable[[Job, Input], float | None], given: Input) -> list[float | None]:
    Path("work").mkdir()
    times = []
    with chdir("work"), patch.dict(os.environ, MNISTLAB_CACHE=str(Path("cache").absolute())):
        if measure is as_function:  # both interfaces train on data that is decoded already
            as_command(JOBS["`data check`, first load"], given)
        for job in JOBS.values():
            job.before(given)
            times.append(measure(job, given))
    shutil.rmtree("work")
    return times


def every_job(_: Options) -> Rows:
    for given in (SMALL, LARGE):
        write_folder(Path(Path(given.data).name), given.images, given.side, given.suffix)
    column(as_function, SMALL)  # functions are timed in a process that has done its imports
    mnistlab.verify(reference=True)  # compiles the kernels
    columns = [column(measure, given) for measure in (as_command, as_function) for given in (SMALL, LARGE)]
    yield ["seconds", "command, small", "command, large", "function, small", "function, large"]
    for title, *times in zip(JOBS, *columns, strict=True):
        yield [title, *times]

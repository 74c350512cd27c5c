"""The scripts in examples/scripts, under `mnistlab run` and under plain `python`."""

import hashlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from benchmarks.measuring import PROJECT
from benchmarks.tables import Options, Rows, against, cell

EXAMPLES = Path(PROJECT, "examples", "scripts")
SIX = ("cnn", "finetune", "vae", "gan", "language", "with_lightning")
SHORT = ("--epochs", "1", "--limit", "256")
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
# Without AVX2, oneDNN would take minutes for a step of ResNet-18.
SSE = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_CBWR": "COMPATIBLE"}
OUR_AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
SETUPS = [
    {"OMP_NUM_THREADS": "1"},
    {"OMP_NUM_THREADS": "2"},
    {"OMP_NUM_THREADS": "2", **OUR_AVX2, **AVX2},
    {"OMP_NUM_THREADS": "1", **OUR_AVX2, **SSE},  # our kernels would take minutes without FMA
]
OURS = ("-m", "mnistlab", "run")


class Trained(NamedTuple):
    seconds: float
    losses: list[float]  # of each epoch


def output(launcher: tuple[str, ...], name: str, *args: str, **environment: str) -> str:
    command = [sys.executable, *launcher, EXAMPLES / f"{name}.py", *args]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{name} failed\n{done.stderr}")
    return done.stdout


def chosen(options: Options, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if not options.cases or any(case in name for case in options.cases)]


@cache
def in_turns(name: str, rounds: int) -> list[list[Trained]]:
    """mnistlab's runs, with MLflow, and Python's: whole commands, with a seed for each round."""

    def trained(launcher: tuple[str, ...], seed: int) -> Trained:
        began, text = time.perf_counter(), output(launcher, name, "--seed", str(seed))
        return Trained(time.perf_counter() - began, [*map(float, re.findall(r"loss (\S+)", text))])

    output(OURS, name, *SHORT)  # which compiles its kernels
    pairs = [[trained(launcher, seed) for launcher in (OURS, ())] for seed in range(1, rounds + 1)]
    return [*map(list, zip(*pairs, strict=True))]


def against_python(options: Options) -> Rows:
    yield ["script", "mnistlab run", "python", "ratio"]
    for name in chosen(options, (*SIX, "tiny_mlp")):
        times = (statistics.median(run.seconds for run in side) for side in in_turns(name, options.rounds))
        yield [f"`{name}.py`", *against(*times)]


def saved_by(name: str) -> str:
    """A digest of the weights that the script has saved."""
    import torch

    if name == "with_lightning":
        newest = max(Path("lightning_logs").rglob("*.ckpt"), key=os.path.getmtime)
        saved = torch.load(newest, weights_only=False)["state_dict"]
    else:
        saved = torch.load(f"{name}.pt")
    tensors = torch.utils._pytree.tree_leaves(saved)
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest()


def across_setups(options: Options) -> Rows:
    """How many results there are over two thread counts and three instruction sets."""
    yield ["script", "python: saved weights", "mnistlab run: saved weights", "fingerprints"]
    for name in chosen(options, SIX):
        plain, ours, fingerprints = set(), set(), set()
        for setup in SETUPS:
            output((), name, *SHORT, **setup)
            plain.add(saved_by(name))
            result = json.loads(output((*OURS, "--json", "--no-track"), name, *SHORT, **setup))
            ours.add(saved_by(name))
            fingerprints.add((result["fingerprint"], result["guarantee"]))
        yield [f"`{name}.py`", len(plain), len(ours), len(fingerprints)]


def curves(options: Options) -> Rows:
    """The first and the last epoch's loss: its mean over the seeds, and its range."""
    yield ["script", "first, mnistlab run", "first, python", "last, mnistlab run", "last, python"]
    for name in chosen(options, SIX):
        sides = in_turns(name, options.rounds)
        losses = [[run.losses[epoch] for run in side] for epoch in (0, -1) for side in sides]
        cells = [f"{cell(statistics.mean(each))} ({cell(min(each))} to {cell(max(each))})" for each in losses]
        yield [f"`{name}.py`", *cells]

"""A script whose result depends on each thing that a replay must restore. test_context.py has its files."""

import glob
import importlib.resources
import json
import os
import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pandas  # noqa: F401
import pyarrow.parquet
import torch
import yaml

ROOT = next(parent for parent in Path(__file__).resolve().parents if (parent / ".project-root").exists())
sys.path += [str(ROOT / "libraries"), str(ROOT)]

import installed  # noqa: E402
import package  # noqa: E402

features = [
    installed.VALUE,
    package.VALUE,
    float(os.environ.get("SCALE", 1)),
    len(os.environ.get("UNSET", "")),
]
features.append(float(importlib.resources.files("package").joinpath("value.txt").read_text()))
features.append(yaml.safe_load((ROOT / "params.yaml").read_text())["value"])
features += pyarrow.parquet.read_table(ROOT / "table.parquet")["y"].to_pylist()
with h5py.File("table.h5") as file:
    features.append(float(file["y"][0]))

samples = sorted((ROOT / "samples").glob("*.txt"))
features += [float(samples[index].read_text()) for index in torch.randperm(len(samples))[:2]]
features += [int(path.stem) for path in set(samples)]
if "strings" in sys.argv:
    features += [int(Path(path).stem) for path in set(glob.glob(f"{ROOT}/samples/*.txt"))]  # noqa: PTH207

features.append(count := json.loads(Path("counter.json").read_text()))
Path("counter.json").write_text(json.dumps(count + 1))
(array := np.load("array.npy", mmap_mode="r+"))[0] += 1
features += [float(array[0]), Path("later.pt").exists()]
with tempfile.NamedTemporaryFile("w") as file:
    file.write("training")

model = torch.nn.Linear(len(features), 1)
for _ in range(2):
    model(torch.tensor(features)).square().backward()
    model.weight.data -= 1e-6 * model.weight.grad

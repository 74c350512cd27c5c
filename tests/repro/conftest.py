import json
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest

import mnistlab
from tests.runs import receipt_in

MODEL = """\
import random

from torch import nn


class Net(nn.Module):
    def __init__(self, num_classes, wobble_at=0):
        super().__init__()
        self.hidden = nn.Linear(16, 8)
        self.scale = Scale(wobble_at)
        self.head = nn.Linear(8, num_classes)

    def forward(self, x):
        return self.head(self.scale(self.hidden(x.flatten(1)).relu()))


class Scale(nn.Module):
    def __init__(self, wobble_at):
        super().__init__()
        self.wobble_at, self.step = wobble_at, 0

    def forward(self, x):
        self.step += self.training
        wobbles = self.training and self.step == self.wobble_at
        return x * (1 + random.SystemRandom().random() if wobbles else 1.5)
"""


class Lab:
    """A working folder with a tiny dataset and a model of the user's own."""

    settings = ("run.track=false", "trainer.batch_size=16", "device.threads=2")

    def __init__(self, path):
        self.path = path
        self.write_data("tiny.npz")
        (path / "net.py").write_text(MODEL)
        (path / "conf/model").mkdir(parents=True)
        (path / "conf/model/net.yaml").write_text("_target_: net.Net\nwobble_at: 0\n")

    def write_data(self, name, pixel=0, leak=False):
        labels = np.arange(96) % 3
        images = np.random.default_rng(0).integers(0, 120, (96, 4, 4), np.uint8)
        images[np.arange(96), labels] += 100
        images[5, 3, 3] += pixel
        train = slice(96 if leak else 64)
        np.savez(
            self.path / name,
            x_train=images[train],
            y_train=labels[train],
            x_test=images[64:],
            y_test=labels[64:],
        )

    def train(self, *overrides, model="mlp", data="tiny.npz", **flags):
        with chdir(self.path):
            return mnistlab.train(model, data, *self.settings, *overrides, config_dir="conf", **flags).run_dir

    def edit_model(self, old, new):
        (self.path / "net.py").write_text(MODEL.replace(old, new), "utf-8")

    @staticmethod
    def forge(run, name, edits=()):
        """A copy of a run's receipt with some entries changed. Keys are paths such as `config/seed`."""
        receipt = receipt_in(run)
        for key, value in dict(edits).items():
            *parents, last = (int(part) if part.lstrip("-").isdigit() else part for part in key.split("/"))
            place = receipt
            for part in parents:
                place = place[part]
            place[last] = value
        (path := Path(name)).parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(receipt))
        return path

    @staticmethod
    def as_a_strangers(run, name):
        shutil.copytree(run, name)
        summary = json.loads((run / "run.json").read_text())
        Path(name, "run.json").write_text(json.dumps(summary | {"seal": "0" * 64}))
        return Path(name)


@pytest.fixture
def lab(cli):
    return Lab(cli.folder)


@pytest.fixture(scope="module")
def shared_lab(tmp_path_factory):
    return Lab(tmp_path_factory.mktemp("lab"))


@pytest.fixture(scope="session")
def example():
    """The lines of a docs page's first fenced block that holds `text`."""

    def find(page, text):
        blocks = (Path(__file__).parents[2] / "docs" / page).read_text().split("```")[1::2]
        return next(block for block in blocks if text in block).splitlines()[1:]

    return find

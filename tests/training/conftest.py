import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_model"


@pytest.fixture
def own_model(tmp_path, train):
    """Train a module whose `__init__` and `forward` end with the given lines."""

    def run(forward, *overrides, init="pass"):
        (tmp_path / "conf" / "model").mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf" / "model" / "mine.yaml").write_text("_target_: mine.Net\n")
        (tmp_path / "mine.py").write_text(
            "import torch\nfrom torch import nn\n\n"
            "class Net(nn.Module):\n"
            "    def __init__(self):\n"
            "        super().__init__()\n"
            "        self.conv, self.norm = nn.Conv2d(1, 4, 4, stride=4), nn.BatchNorm2d(4)\n"
            "        self.head, self.calls = nn.Linear(196, 10), 0\n"
            f"        {init}\n\n"
            "    def forward(self, x):\n"
            "        self.calls += 1\n"
            "        x = self.norm(self.conv(x)).view(len(x), -1)\n"
            f"        {forward}\n"
        )
        return train("mine", "trainer.max_steps=12", *overrides, config_dir="conf")

    return run


@pytest.fixture
def example(tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)

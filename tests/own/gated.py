"""A model that a test can hold at a known step."""

import os
import time
from pathlib import Path

from mnistlab.models.mlp import MLP


class Gated(MLP):
    """The mlp, which waits in one step of its process for as long as the file `hold` exists."""

    steps = 0

    def forward(self, x):
        self.steps += self.training
        while self.steps == int(os.environ.get("GATE_STEP", 100)) and Path("hold").exists():
            Path("waiting").touch()
            time.sleep(0.02)
        return super().forward(x)

"""A model with each of the faults that a sweep must get past."""

import os
import time
from pathlib import Path

import torch

from mnistlab.models.mlp import MLP


class Own(MLP):
    steps = 0

    def __init__(self, in_channels, num_classes, image_size, fault="", native_at=0, bias="", **rest):
        super().__init__(in_channels, num_classes, image_size, **rest)
        self.native_at = native_at
        if bias:
            torch.nn.init.constant_(self.hidden.bias, float(Path(bias).read_text()))
        if fault.endswith("raise"):
            raise ValueError(f"no such model: {fault}")
        if fault == "die":
            os._exit(1)

    def forward(self, x):
        self.steps += self.training
        if self.steps == 10 and Path("hold").exists():
            Path("pid").write_text(str(os.getpid()))
            while Path("hold").exists():
                time.sleep(0.05)
            time.sleep(0.3)
        if self.steps == 6 and Path("fail").exists():
            raise ValueError("not now")
        if self.steps == self.native_at:  # it stands in for a kernel whose sums depend on the thread count
            x = (x.abs() + 2).lgamma() * torch.get_num_threads()
        return super().forward(x)

"""Taking one step, and keeping every tensor that passes through it."""

import json
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from mnistlab.numerics.fast.routing import Standin
from mnistlab.training.tensors import Tensors
from mnistlab.training.trainer import Trainer


def trace_step(trainer: Trainer) -> tuple[Tensors, dict[str, str]]:
    """Tensors named `stage:layer`, and metadata that gives the order in which they were computed."""
    history = trainer.history
    batch, calls = next(trainer.batches.training(history.step)), Counter[str]()
    trace: Tensors = {}

    def keep(stage: str, tensors: Tensors) -> None:
        trace.update({f"{stage}:{name}": np.array(array) for name, array in tensors.items()})

    def on_output(name: str, _module: Any, _inputs: Any, output: Any) -> None:
        calls[name] += 1
        with torch._C.DisableTorchFunction():
            if isinstance(output, torch.Tensor):
                value = (
                    output.node.value
                    if isinstance(output, Standin)
                    else output.detach().float().cpu().numpy()
                )
                keep("forward pass", {name if calls[name] == 1 else f"{name} (call {calls[name]})": value})

    keep("initial weights" if history.step == 0 else "state", trainer.state.tensors())
    keep("data", {"images": batch.images, "labels": batch.labels})
    with ExitStack() as hooks:
        for name, module in [*trainer.built.model.named_modules(), ("loss", trainer.built.loss)]:
            hooks.enter_context(module.register_forward_hook(partial(on_output, name or "model")))
        history.digests.append(trainer.step(batch, history.step)().digest)
    keep("gradients", dict(reversed(trainer.state.gradients().items())))
    keep("update", trainer.state.tensors())
    return trace, {"order": json.dumps(list(trace))}

"""Everything that training changes, in one flat block that the model's tensors are views of."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mnistlab.config.schema import Config
from mnistlab.errors import InputError
from mnistlab.numerics.kernels import formulas
from mnistlab.numerics.kernels.strided import apply
from mnistlab.numerics.kernels.update import position_key
from mnistlab.numerics.runtime import buffers
from mnistlab.numerics.runtime.buffers import Array
from mnistlab.numerics.runtime.threads import settle
from mnistlab.training.components import LOSS, OF_STEP, Built, copy_into
from mnistlab.training.tensors import Tensors, fingerprint

SAMPLED_VALUES = 4096  # about as many values of a tensor go into its statistics
STATISTICS = ("weight_mean", "gradient_mean", "weight_std", "gradient_std")
ALIGNMENT = 16  # floats; part of the step digest's definition


class Entry(NamedTuple):
    name: str
    tensor: Tensor
    span: slice


class State:
    """`block` is the parameters and float buffers, then such a row for each optimizer slot and an average."""

    def __init__(self, built: Built, config: Config, device: torch.device, channels_last: bool) -> None:
        slots, self.is_averaged = config.optimizer.slots, bool(config.trainer.ema)
        model, loss = self._model, self._loss = built.model, built.loss
        self._slots, self._channels_last, self._legacy = slots, channels_last, built.code.legacy
        named: list[tuple[str, Tensor]] = [*model.named_parameters(), *loss.named_parameters(LOSS)]
        count = len(named)
        self.buffers = self._buffers()
        named += [(name, tensor) for name, tensor in self.buffers.items() if tensor.dtype == torch.float32]
        if not any(tensor.requires_grad for _, tensor in named):
            raise InputError("the model has no parameters to train")

        self.entries, size = [], 0
        for name, tensor in named:
            self.entries.append(Entry(name, tensor, slice(size, size + tensor.numel())))
            size += -(-tensor.numel() // ALIGNMENT) * ALIGNMENT
        self.parameters = self.entries[:count]
        whole, self.gradient_memory = (
            buffers.fresh((1 + slots + self.is_averaged) * size),
            buffers.fresh(size),
        )
        self.memory, self._average_memory = whole[: (1 + slots) * size], whole[(1 + slots) * size :]
        self.block = torch.from_numpy(whole).to(device).view(-1, size)
        self.gradient = torch.from_numpy(self.gradient_memory).to(device)
        self._homes = [(entry.tensor, self.view(self.block[0], entry)) for entry in self.entries]
        self.take_in()
        del self._homes[0 if built.is_builtin else count if self._legacy else len(named) :]

    def take_in(self) -> None:
        """Bring the tensors into the block. A model that assigns to `.data` takes one out again."""
        for tensor, home in self._homes:
            if tensor.data_ptr() != home.data_ptr():
                tensor.data = home.copy_(tensor.detach())

    def _buffers(self) -> dict[str, Tensor]:
        return dict([*self._model.named_buffers(), *self._loss.named_buffers(LOSS)])

    @cached_property
    def digest_keys(self) -> Tensor:
        slot, position = (torch.arange(n, device=self.block.device) for n in self.block.shape)
        return position_key(position) ^ (slot[:, None] << 29)

    def view(self, row: Tensor, entry: Entry) -> Tensor:
        shape = entry.tensor.shape
        if self._channels_last and len(shape) == 4:
            return row[entry.span].view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2)
        return row[entry.span].view(shape)

    def _live(self) -> dict[str, Tensor]:
        live = {entry.name: entry.tensor.detach() for entry in self.parameters}
        live |= self._buffers()
        for slot in range(1, 1 + self._slots):
            live |= {
                f"optimizer/{slot}/{entry.name}": self.view(self.block[slot], entry)
                for entry in self.parameters
            }
        if self.is_averaged:
            live |= {f"average/{entry.name}": self.view(self.block[-1], entry) for entry in self.entries}
        return live

    def move_average(self, share: float) -> None:
        """That far towards the weights."""
        if share == 1:
            self.block[-1] = self.block[0]
        elif self.block.is_cpu:
            average = self._average_memory
            apply(formulas.towards, average, self.memory[: len(average)], average, share)
        else:
            self.block[-1].lerp_(self.block[0], share)

    @contextmanager
    def as_kept(self) -> Iterator[None]:
        """Meanwhile the model has the weights that a run keeps: their average, if there is one."""
        if not self.is_averaged:
            yield
            return
        latest = self.block[0].clone()
        self.block[0] = self.block[-1]
        try:
            yield
        finally:
            self.block[0] = latest

    def _kept(self, tensor: Tensor) -> Array:
        if self.is_averaged and tensor.untyped_storage().data_ptr() == self.block.data_ptr():
            offset = self.block[-1].storage_offset() + tensor.storage_offset()
            tensor = self.block.as_strided(tensor.shape, tensor.stride(), offset)
        return _array(tensor)

    def tensors(self) -> Tensors:
        """Weights, buffers and optimizer state. On the CPU these are views."""
        return {name: _array(tensor) for name, tensor in self._live().items()}

    def weights(self) -> Tensors:
        """The model's state dict, and the loss's parameters; averaged, if the run does that."""
        tensors = self._model.state_dict() | ({} if self._legacy else dict(self._loss.named_parameters(LOSS)))
        return {name: self._kept(tensor) for name, tensor in tensors.items() if not name.startswith(OF_STEP)}

    def other_buffers(self) -> Tensors:
        """Those that the weights leave out."""
        kept = self._model.state_dict()
        return {
            name: self._kept(tensor)
            for name, tensor in self._buffers().items()
            if name not in kept and not name.startswith(OF_STEP)
        }

    def gradients(self) -> Tensors:
        return {entry.name: _array(self.view(self.gradient, entry)) for entry in self.parameters}

    def fingerprint(self) -> str:
        return fingerprint(self.tensors())

    def statistics(self) -> dict[str, dict[str, float]]:
        """Of a sample of each parameter and its gradient."""
        statistics = {}
        for name, tensor, span in self.parameters:
            stride = tensor.numel() // SAMPLED_VALUES | 1  # odd, to vary the channel
            sample = slice(span.start, span.stop, stride)
            values = np.stack([row[sample].cpu().numpy() for row in (self.block[0], self.gradient)])
            figures = [*values.mean(axis=1).tolist(), *values.std(axis=1).tolist()]
            statistics[name] = dict(zip(STATISTICS, figures, strict=True))
        return statistics

    def load(self, tensors: Tensors) -> None:
        copy_into(self._live(), tensors)

    def copy_of_buffers(self) -> list[Tensor]:
        return [buffer.to("cpu", copy=True) for buffer in self.buffers.values()]

    def load_buffers(self, values: list[Tensor]) -> None:
        settle()  # a queued kernel may still be writing one
        for buffer, value in zip(self.buffers.values(), values, strict=True):
            buffer.copy_(value)
        for tensor, home in self._homes[: len(self.parameters)]:
            tensor.data = home  # forget what the pass assigned


def _array(tensor: Tensor) -> Array:
    return tensor.detach().cpu().numpy()

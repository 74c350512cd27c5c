"""Building a model with portable initial weights, whatever initialisers it calls."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import init
from torch.overrides import TorchFunctionMode

from mnistlab.numerics.fast.operations import name_of
from mnistlab.numerics.fast.watching import GeneratorMark, is_question, only_rounds_once
from mnistlab.numerics.runtime.buffers import Array
from mnistlab.numerics.streams import Stream


class Construction(TorchFunctionMode):
    """Inside this mode, torch's samplers draw from keyed streams, until the model seeds torch's generator.

    From then on they follow that generator, unless the mode `ignores_seeding`.
    """

    def __init__(self, seed: int, ignores_seeding: bool = False) -> None:
        self._seed, self._draws, self._ignores_seeding = seed, 0, ignores_seeding
        self.obstacle: str | None = None  # the first function that needs the general engine
        self.seeded = False  # whether the model has seeded torch's generator, and then drawn
        # Other samplers draw from this state, which the mark does not move.
        self._unmarked = torch.default_generator.manual_seed(seed % (1 << 63)).get_state()
        self._mark = GeneratorMark()
        self._samplers: dict[Any, Callable[..., Tensor]] = {
            Tensor.uniform_: self._uniform,
            init.uniform_: self._uniform,
            Tensor.normal_: self._normal,
            init.normal_: self._normal,
            init.kaiming_uniform_: self._kaiming_uniform,
            torch.rand: lambda *size, **options: self._uniform(torch.empty(*size, **options)),
            torch.randn: lambda *size, **options: self._normal(torch.empty(*size, **options)),
            torch.rand_like: lambda like: self._uniform(torch.empty_like(like)),
            torch.randn_like: lambda like: self._normal(torch.empty_like(like)),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._samplers and kwargs.get("generator") is None and "from" not in kwargs:
            self.seeded |= self._mark.disturbed
            if self.seeded and not self._ignores_seeding:
                return func(*args, **kwargs)
            if not self.seeded:
                self._mark.advance()
            return self._samplers[func](*args, **{k: v for k, v in kwargs.items() if k != "generator"})
        if is_question(func) or only_rounds_once(func, args, kwargs):
            return func(*args, **kwargs)
        self.obstacle = self.obstacle or f"{name_of(func)} while building the model"
        if self.seeded or self._mark.disturbed:
            return func(*args, **kwargs)
        with torch.random.fork_rng([]):
            torch.set_rng_state(self._unmarked)
            result = func(*args, **kwargs)
            self._unmarked = torch.get_rng_state()
        return result

    def _stream(self) -> Stream:
        self._draws += 1
        return Stream(self._seed, "initial weights", self._draws)

    def _uniform(self, tensor: Tensor, a: float = 0.0, b: float = 1.0, to: float | None = None) -> Tensor:
        return _fill(tensor, self._stream().uniform(tensor.numel()), (b if to is None else to) - a, a)

    def _normal(self, tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return _fill(tensor, self._stream().normal(tensor.numel()), std, mean)

    def _kaiming_uniform(self, tensor: Tensor, a: float, mode: Any, nonlinearity: Any) -> Tensor:
        fan = init._calculate_correct_fan(tensor, mode)
        bound = init.calculate_gain(nonlinearity, a) * math.sqrt(3 / fan)
        return self._uniform(tensor, -bound, bound)


def _fill(tensor: Tensor, values: Array, scale: float, shift: float) -> Tensor:
    values *= np.float32(scale)
    values += np.float32(shift)
    tensor.detach().copy_(torch.from_numpy(values).view(tensor.shape))
    return tensor

"""Keeping a script's images channels-last, which is faster, for as long as the script cannot tell.

A convolution's result is stored so. It stays so through the functions that treat every layout alike. Before
anything else touches it, such as `view`, `stride` or `numpy`, it is moved to the layout that torch gives it.
No bit depends on any of this.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode_temporarily

from mnistlab.numerics.general.arrays import LARGE, array_of, contiguous, preference
from mnistlab.scripts.patching import Wrapper, wrap_function

STARTING = {torch.conv2d, torch.conv_transpose2d}
NAMES = """
    batch_norm group_norm relu relu_ relu6 hardtanh hardtanh_ leaky_relu leaky_relu_ silu gelu hardswish
    hardsigmoid sigmoid tanh max_pool2d avg_pool2d adaptive_avg_pool2d dropout cat mean add add_ mul mul_
    __add__ __iadd__ __radd__ __mul__ __imul__ __rmul__
"""
KEEPING = {getattr(owner, name, None) for name in NAMES.split() for owner in (torch, functional, Tensor)}
ASKING = {getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")}
ASKING |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point}
PURE_PYTHON = {"torch", "torchvision", "timm", "transformers", "lightning", "pytorch_lightning"}


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            yield from _tensors(value.values() if isinstance(value, dict) else value)


def _may_have_native_code() -> bool:
    """An extension would read a tensor's memory unseen. One that trains comes with an autograd.Function."""
    homes = {each.__module__.partition(".")[0] for each in torch.autograd.Function.__subclasses__()}
    return not homes <= PURE_PYTHON or "torch.utils.cpp_extension" in sys.modules


class ChannelsLast(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._moved = WeakValueDictionary[int, Tensor]()  # those that are not as torch would have them
        # These hand tensors to code that no mode sees.
        for owner in (torch._C.ScriptFunction, torch._C.ScriptMethod):
            wrap_function(owner, "__call__", self._after_restoring)

    def start(self) -> None:
        if not (torch._C._len_torch_function_stack() or _may_have_native_code()):
            self.__enter__()

    def stop(self) -> None:
        if _get_current_function_mode() is self:
            self.__exit__(None, None, None)
        self._restore(list(self._moved.values()))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For code that makes many small calls, each of which this would slow down."""
        if _get_current_function_mode() is not self or self._moved:
            yield
            return
        with _pop_mode_temporarily():
            yield

    def _after_restoring(self, function: Wrapper, *args: Any, **kwargs: Any) -> Any:
        self._restore(list(self._moved.values()))
        return function(*args, **kwargs)

    def _restore(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            if self._moved.pop(id(x), None) is not None:
                with torch._C.DisableTorchFunction(), torch.inference_mode(x.is_inference()), torch.no_grad():
                    x.data = contiguous(array_of(x)) if x.dtype == torch.float32 else x.contiguous()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, starts = kwargs or {}, function in STARTING
        if function in ASKING or not (starts or self._moved):
            return function(*args, **kwargs)
        tensors = list(_tensors((*args, *kwargs.values())))
        moved = [x for x in tensors if id(x) in self._moved]
        if not (starts or moved):
            return function(*args, **kwargs)
        if not ((starts or function in KEEPING) and self._suits(tensors, starts) and "out" not in kwargs):
            self._restore(moved)
            return function(*args, **kwargs)
        preference.channels_last = True
        try:
            result = function(*args, **kwargs)
        finally:
            preference.channels_last = False
        for x in _tensors([result]):
            if not x.is_contiguous() and not any(x is each for each in tensors):
                self._moved[id(x)] = x
                if x.numel() < LARGE or x.ndim != 4 or x.dtype != torch.float32:
                    self._restore([x])
        return result

    def _suits(self, tensors: list[Tensor], starts: bool) -> bool:
        """Whether torch's result would be contiguous, and the others' gradients come as from torch."""
        is_plain = torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()  # not in a Function
        if not is_plain or torch._C._are_functorch_transforms_active() or torch._C._is_tracing():
            return False
        others = [x for x in tensors if id(x) not in self._moved]
        return not torch._C._len_torch_dispatch_stack() and all(
            type(x) in (Tensor, torch.nn.Parameter)
            and x.layout == torch.strided
            and x.is_contiguous()
            and (starts or x.ndim < 4 or not x.requires_grad or x.shape[2:] == (1, 1))
            for x in others
        )

"""Telling whether a pass would mean the same with its images stored channels-last, which is faster.

The layout decides whether `reshape` and `contiguous` copy or share memory, which a change in place can tell,
and whether `view` works, which a model's own backward code may rely on.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from mnistlab.numerics.modes import DispatchMode
from mnistlab.numerics.origins import memory_of, tensors_in

TURNING = ("permute", "transpose", "transpose_", "t", "t_")


class LayoutMatters(Exception):
    """The pass has to be taken again, in torch's usual layout."""


@cache
def _role(op: Any) -> str:
    name, schema = op.overloadpacket.__name__, op._schema
    if name.startswith("as_strided") or name == "clone":
        return name.removesuffix("_")
    return "turn" if name in TURNING else "write" if schema.is_mutable else "view" if op.is_view else ""


class LayoutGuard(DispatchMode):
    """For one forward pass. It errs towards objecting, and does so before a parameter has changed."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self._doubtful = WeakIdKeyDictionary()  # memory that the other layout might share, or not
        self._hooks, self._objects = RemovableHandle.next_id, False
        for tensor in parameters:
            self._objects |= bool(tensor._backward_hooks)
            self._doubt([tensor])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.watch(lambda op, args, kwargs: op(*args, **kwargs), op, args, kwargs or {})

    def watch(self, run: Callable[..., Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        role = _role(op)
        if role == "write":
            targets = memory_of([kwargs["out"]] if "out" in kwargs else args[:1])
            self._objects |= any(memory in self._doubtful for memory in targets)
        if not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
            self._objects = True  # this is inside an autograd.Function
        if self._objects:
            raise LayoutMatters
        result = run(op, args, kwargs)
        if role in ("", "write") or args[0].layout != torch.strided or args[0].is_contiguous():
            return result
        if role == "clone":
            if kwargs.get("memory_format") == torch.contiguous_format:
                self._doubt([args[0], result])
        elif role == "turn" or any(x.is_contiguous() for x in tensors_in([result])):
            self._doubt([args[0], result])
        self._objects |= role == "as_strided"
        return result

    def finish(self) -> None:
        """Also if the model has caught the objection."""
        if self._objects or RemovableHandle.next_id != self._hooks:
            raise LayoutMatters

    def _doubt(self, tensors: Iterable[Any]) -> None:
        for memory in memory_of(tensors):
            self._doubtful[memory] = True

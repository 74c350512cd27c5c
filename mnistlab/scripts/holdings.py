"""The tensors that a script has trained, also those that it has let go of by its end."""

import hashlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mnistlab.scripts.patching import Wrapper, wrap_function

SWEEP_EVERY = 1000  # new holders


def values_of(x: Tensor) -> np.ndarray:
    """Its bytes in row-major order."""
    if type(x) in (Tensor, nn.Parameter) and x.dtype is torch.float32 and x.layout is torch.strided:
        return np.ascontiguousarray(x.numpy(force=True))
    x = x.detach().dequantize() if x.is_quantized else x.detach().to_dense()
    return torch.empty(x.shape, dtype=x.dtype).copy_(x).view(-1).view(torch.uint8).numpy()


def _digest(x: Tensor) -> bytes:
    digest = hashlib.sha256(f"{x.dtype}{list(x.shape)}".encode())
    digest.update(values_of(x).data)
    return digest.digest()


def fingerprint(tensors: Iterable[Tensor]) -> str:
    return hashlib.sha256(b"".join(_digest(x) for x in tensors if not nn.parameter.is_lazy(x))).hexdigest()


class _Left(NamedTuple):
    """A tensor whose holder is gone. Another may still have it, and change it."""

    tensor: weakref.ref[Tensor]
    memory: Tensor


class _Holding:
    def __init__(self, holder: object, *places: Mapping[Any, Tensor | None]) -> None:
        self._holder, self._places = weakref.ref(holder), places
        self._left: list[_Left | bytes] = []

    def _tensors(self) -> Iterator[Tensor]:
        held = (x for place in self._places for x in place.values() if x is not None)
        return (x for x in held if not (nn.parameter.is_lazy(x) or x.is_meta))

    def let_go(self) -> None:
        if self._places and self._holder() is None:
            self._left, self._places = [_Left(weakref.ref(x), x.detach()) for x in self._tensors()], ()

    def condense(self) -> bool:
        """What nobody has can no longer change, so its digest will do. Tells whether anything is left."""
        self._left = [
            _digest(each.memory) if isinstance(each, _Left) and each.tensor() is None else each
            for each in self._left
        ]
        return bool(self._places or self._left)

    def digests(self) -> Iterator[bytes]:
        yield from map(_digest, self._tensors())
        yield from (each if isinstance(each, bytes) else _digest(each.memory) for each in self._left)


class Holdings:
    """Every module's parameters and buffers, so that an average of the weights or a batch norm counts too."""

    def __init__(self) -> None:
        self._holdings: list[_Holding] = []
        self._learning = weakref.WeakKeyDictionary[object, dict[int, Tensor]]()
        self._added = 0
        for name in ("__init__", "__setstate__"):  # a copy is made by the second
            wrap_function(nn.Module, name, self._on_module)

    def _on_module(self, original: Wrapper, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        original(module, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self._holdings.append(_Holding(module, module._parameters, module._buffers))
            self._added += 1
            if self._added % SWEEP_EVERY == 0:
                self._sweep()

    def add(self, learner: object, tensors: Iterable[Tensor]) -> None:
        """They need not be any module's."""
        if learner not in self._learning:
            self._sweep()  # a search makes one model after another, and they must not pile up
            self._holdings.append(_Holding(learner, self._learning.setdefault(learner, {})))
        self._learning[learner].update({id(x): x for x in tensors})

    def _sweep(self) -> None:
        for holding in self._holdings:
            holding.let_go()
        self._holdings = [holding for holding in self._holdings if holding.condense()]

    def fingerprint(self) -> str:
        digests = (digest for holding in self._holdings for digest in holding.digests())
        return hashlib.sha256(b"".join(digests)).hexdigest()

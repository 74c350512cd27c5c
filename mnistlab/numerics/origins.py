"""Where things come from: a call in the model's code, and a tensor whose bits may depend on the CPU."""

import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

NUMERICS = Path(__file__).parent
LIBRARIES = (Path(torch.__file__).parent, Path(np.__file__).parent, NUMERICS, NUMERICS.with_name("scripts"))
STANDARD = Path(sysconfig.get_path("stdlib"))

_origins = WeakIdKeyDictionary()  # of memory that torch's own arithmetic filled


def place_in(stack: traceback.StackSummary | None = None) -> str:
    """The innermost line of the model's own code, by default among the present callers."""
    for frame in reversed(stack or traceback.extract_stack()):
        file = Path(frame.filename)
        if file.is_relative_to(NUMERICS.with_name("training")):  # which called the model
            break
        if file.parent != STANDARD and not any(map(file.is_relative_to, LIBRARIES)):
            return f" in {file.name}, line {frame.lineno}"
    return ""


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def memory_of(values: Iterable[Any]) -> list[Any]:
    plain = (x for x in tensors_in(values) if type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided)
    return [x.untyped_storage() for x in plain]


def distrust(values: Iterable[Any], origin: str) -> None:
    """The tensors among them may differ from one CPU to the next."""
    for memory in memory_of(values):
        _origins.setdefault(memory, origin)


def distrusted(values: Iterable[Any]) -> str | None:
    """The origin of the first tensor among them that may differ from one CPU to the next."""
    return next(filter(None, map(_origins.get, memory_of(values))), None) if _origins.data else None

"""The Python objects that can change in place: reading what one holds, and putting that back."""

import random
from collections import deque
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

COLLECTIONS = (list, set, deque)
GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
ARRAYS = (Tensor, np.ndarray)

Contents = dict[Any, Any] | list[Any] | np.ndarray


def as_array(value: Tensor | np.ndarray | np.generic) -> np.ndarray:
    """A copy of a type that safetensors takes. Raises TypeError if there is none."""
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
        value = value.detach().to("cpu", dtype, copy=True).numpy()
    if value.dtype.kind not in "biuf" or value.dtype.itemsize > 8:
        raise TypeError(value.dtype)
    return np.array(value)


def contents(holder: Any) -> Contents:
    """A shallow copy. A parameter's values are part of the state, which leaves whether it learns."""
    match holder:
        case dict():
            return dict(holder)
        case nn.Module():
            return vars(holder).copy()
        case nn.Parameter():
            return [holder.requires_grad]
        case list() | set() | deque():
            return list(holder)
        case Tensor() | np.ndarray():
            return as_array(holder)
        case random.Random():
            return [holder.getstate()]
        case np.random.RandomState() | torch.Generator():
            return [holder.get_state()]
        case np.random.Generator():
            return [holder.bit_generator.state]
    return {name: value for name, value in vars(holder).items() if not name.startswith("__")}


def refill(holder: Any, held: Any) -> None:
    match holder:
        case dict():
            holder.clear()
            for key, value in held.items():  # a Counter's update would add
                holder[key] = value
        case nn.Module():
            refill(vars(holder), held)
        case nn.Parameter():
            holder.requires_grad_(held[0])
        case list() | deque():
            holder.clear()
            holder.extend(held)
        case set():
            holder.clear()
            holder.update(held)
        case Tensor() if holder.shape == held.shape:
            holder.detach().copy_(torch.tensor(held))
        case Tensor():
            holder.data = torch.tensor(held).to(holder)
        case np.ndarray():
            holder[...] = held
        case random.Random():
            holder.setstate(held[0])
        case np.random.RandomState() | torch.Generator():
            holder.set_state(held[0])
        case np.random.Generator():
            holder.bit_generator.state = held[0]
        case _:
            now = contents(holder)
            assert isinstance(now, dict)
            for name in now.keys() - held.keys():
                delattr(holder, name)
            for name, value in held.items():
                if name not in now or now[name] is not value:
                    setattr(holder, name, value)


def same(a: Any, b: Any) -> bool:
    """Of two contents of one holder: whether they are the same objects, or the same bits."""
    if isinstance(a, np.ndarray):
        return a.shape == b.shape and a.tobytes() == b.tobytes()
    if isinstance(a, dict):
        return list(a) == list(b) and all(map(is_, a.values(), b.values(), strict=True))
    return len(a) == len(b) and all(map(is_, a, b, strict=True))

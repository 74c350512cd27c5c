"""What a model keeps outside its parameters and buffers: counters, lists, tensors, generators.

Everything that the new model reaches gets a path, which is the same in any process. A snapshot lists the
objects whose contents have changed since, in JSON and arrays. Restoring it refills those objects in place.
"""

import io
import math
import random
import sys
from argparse import Namespace
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mnistlab.errors import InputError
from mnistlab.numerics.fast.routing import Standin, standin
from mnistlab.numerics.fast.tape import Node
from mnistlab.training import holders
from mnistlab.training.checkpoints import Snapshot
from mnistlab.training.components import Built

ATOMS = {type(None), bool, int, float, str}
SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, torch.Size)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
HOOKS = {name for name in vars(nn.Module()) if "hook" in name}
MOST_GLOBAL_ITEMS = 10_000  # a larger global is taken for a constant, such as a table, and is not watched
VIEW = "a view of a parameter or buffer"


class Attributes:
    def __init__(self, built: Built, device: torch.device) -> None:
        self._device, self._code = device, built.code
        self._objects: dict[str, Any] = {}
        self._paths: dict[int, str] = {}
        self._holders: list[tuple[str, Any, holders.Contents]] = []  # with their first contents
        self._iterators: dict[str, str] = {}  # which cannot be asked where they stand
        self._state = {
            id(t): t for part in (built.model, built.loss) for t in (*part.parameters(), *part.buffers())
        }
        if not built.is_builtin:
            self._walk(built.model, "model", is_global=False)
            self._walk(built.loss, "loss", is_global=False)
            for name in sorted(name for name in sys.modules if name.partition(".")[0] in built.code.own):
                self._walk(sys.modules[name], name, is_global=True)

    def snapshot(self) -> Snapshot:
        snapshot = Snapshot({}, {}, dict(self._iterators), {})
        for path, holder, first in self._holders:
            if not holders.same(now := holders.contents(holder), first):
                snapshot.changes[path] = self._encode(now, path, snapshot, first)
        return snapshot

    def restore(self, snapshot: Snapshot, standins: bool = False) -> None:
        """With `standins`, tensors that portable operations computed come back in that form."""
        if strangers := snapshot.changes.keys() - self._objects.keys():
            raise InputError(f"the stored attributes do not fit this model, which has no {min(strangers)}")
        for path, holder, first in self._holders:
            if path in snapshot.changes:
                holders.refill(holder, self._decode(snapshot.changes[path], snapshot, standins, first))
            elif not holders.same(holders.contents(holder), first):
                holders.refill(holder, first)

    def _walk(self, value: Any, path: str, is_global: bool) -> None:
        if type(value) in ATOMS or id(value) in self._paths:
            return
        while path in self._objects:
            path += "'"
        self._objects[path], self._paths[id(value)] = value, path
        if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self._iterators[path] = "an iterator"
        held: Any = value if isinstance(value, tuple) else None
        if self._can_change(value, is_global):
            try:
                self._holders.append((path, value, held := holders.contents(value)))
            except TypeError:  # an array of strings, or a sparse tensor
                return
        if isinstance(value, nn.Module):
            # Less to look at in each step: torch's own layers register nothing later.
            idle = {name for name, item in held.items() if type(item) is dict and not item}
            skipped = HOOKS | (idle if type(value).__module__.startswith("torch.") else set())
            held = {name: item for name, item in held.items() if name not in skipped}
        if isinstance(held, dict | list | tuple) and not isinstance(value, holders.GENERATORS):
            for place, item in _places(path, held):
                self._walk(item, place, is_global)

    def _can_change(self, value: Any, is_global: bool) -> bool:
        if id(value) in self._state:
            return isinstance(value, nn.Parameter)
        if isinstance(value, (dict, *holders.COLLECTIONS, *holders.ARRAYS)):
            size = math.prod(value.shape) if isinstance(value, holders.ARRAYS) else len(value)
            return not is_global or size <= MOST_GLOBAL_ITEMS
        if isinstance(value, (nn.Module, SimpleNamespace, Namespace, *holders.GENERATORS)):
            return not isinstance(value, random.SystemRandom)
        kind = value if isinstance(value, type) else type(value)
        package = (value.__name__ if isinstance(value, ModuleType) else kind.__module__).partition(".")[0]
        is_instance = not (is_global or isinstance(value, type | ModuleType))
        watched = package in self._code.own or (is_instance and package in self._code.installed)
        return watched and hasattr(value, "__dict__")

    def _encode(self, value: Any, path: str, into: Snapshot, first: Any = None) -> Any:
        """An atom stands for itself, and anything else is a list that starts with its kind."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if id(value) in self._paths:
            return ["at", self._paths[id(value)]]
        if kind in MAPPINGS.values():
            # What has not changed is not written down: it may be a password.
            unchanged = {key for key in first or () if key in value and value[key] is first[key]}
            pairs = [
                [
                    self._encode(key, path, into),
                    ["same"] if key in unchanged else self._encode(item, place, into),
                ]
                for key, (place, item) in zip(value, _places(path, value), strict=True)
            ]
            return [kind.__name__, pairs]
        if kind in SEQUENCES.values() or kind is deque:
            items = list(value)
            if not set(map(type, items)) <= ATOMS:
                items = [self._encode(item, place, into) for place, item in _places(path, items)]
            return [kind.__name__, items, getattr(value, "maxlen", None)]
        if kind in (torch.device, torch.dtype):
            return [kind.__name__, str(value).removeprefix("torch.")]
        is_view = kind in (Tensor, Standin) and self._views_state(value)
        if (kind in (Tensor, Standin, np.ndarray) or isinstance(value, np.generic)) and not is_view:
            with suppress(TypeError):
                array = holders.as_array(value.node.value if kind is Standin else value)
                into.arrays[name := str(len(into.arrays))] = array
                return ["scalar" if isinstance(value, np.generic) else kind.__name__, name, *_layout(value)]
        into.unsaved[path], into.alive[path] = VIEW if is_view else f"a {kind.__name__}", value
        return ["alive", path]

    def _views_state(self, tensor: Tensor) -> bool:
        if type(tensor) is Standin:
            return id(tensor.source) in self._state
        block = next(iter(self._state.values())).untyped_storage()
        return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() == block.data_ptr()

    def _decode(self, encoded: Any, snapshot: Snapshot, standins: bool, first: Any = None) -> Any:
        def decode(item: Any) -> Any:
            return self._decode(item, snapshot, standins)

        match encoded:
            case ["at", path]:
                return self._objects[path]
            case ["alive", path]:
                return snapshot.alive.get(path)
            case [kind, pairs] if kind in MAPPINGS:
                items = ((decode(key), item) for key, item in pairs)
                return MAPPINGS[kind](
                    {key: first[key] if item == ["same"] else decode(item) for key, item in items}
                )
            case ["deque", items, longest]:
                return deque(map(decode, items), longest)
            case [kind, items, _] if kind in SEQUENCES:
                return SEQUENCES[kind](map(decode, items))
            case ["device", name]:
                return torch.device(name)
            case ["dtype", name]:
                return getattr(torch, name)
            case ["ndarray", name]:
                return snapshot.arrays[name].copy()
            case ["scalar", name]:
                return snapshot.arrays[name][()]
            case ["Standin", name]:
                array = snapshot.arrays[name].copy()
                return standin(Node(array)) if standins else torch.from_numpy(array)
            case ["Tensor", name, dtype, strides, is_cpu]:
                values, device = torch.tensor(snapshot.arrays[name]), "cpu" if is_cpu else self._device
                return torch.empty_strided(
                    values.shape, strides, dtype=decode(["dtype", dtype]), device=device
                ).copy_(values)
        return encoded


def _places(path: str, held: Any) -> Iterator[tuple[str, Any]]:
    for position, (key, item) in enumerate(held.items() if isinstance(held, dict) else enumerate(held)):
        yield f"{path}.{key}" if isinstance(key, str) else f"{path}[{position}]", item


def _layout(value: Any) -> list[Any]:
    """torch's kernels may round otherwise on other strides."""
    if type(value) is not Tensor:
        return []
    return [str(value.dtype).removeprefix("torch."), list(torch.empty_like(value).stride()), value.is_cpu]


def shown(path: str) -> str:
    return path.replace("._modules", "").replace("._buffers", "").replace("._parameters", "")

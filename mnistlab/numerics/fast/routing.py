"""Running a plain torch model on portable operations.

The model's own `forward` runs, on tensors that have a shape and no data. Each torch function that it calls is
looked up in the allow-list, so nothing can reach torch's arithmetic unnoticed.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mnistlab.numerics import NotPortable
from mnistlab.numerics.fast.operations import (
    ASKING,
    CONSTRUCTING,
    EXACT_ON_INTEGERS,
    OPERATIONS,
    name_of,
)
from mnistlab.numerics.fast.profile import Profile
from mnistlab.numerics.fast.tape import Node
from mnistlab.numerics.runtime.buffers import Shape
from mnistlab.numerics.streams import Stream

CPU = torch.device("cpu")
DEVICE, GRAD_FN = Tensor.device.__get__, Tensor.grad_fn.__get__  # type: ignore[union-attr]


class Standin(Tensor):
    """What the model holds in place of a node. Views of one tensor share a count of in-place writes."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    node: Node
    writes: list[int]
    current_at: int
    source: Tensor | None  # the parameter, buffer or constant that it is a view of

    def real_tensor(self) -> Tensor:
        """One that shares its memory, for use between passes."""
        _ = self.node.memory
        return torch.from_numpy(self.node.value)


@lru_cache(maxsize=1024)
def _dataless(shape: Shape) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(shape, device="meta")


def standin(node: Node, viewed: Tensor | None = None) -> Standin:
    tensor = Tensor._make_subclass(Standin, _dataless(node.shape), node.learns)
    tensor.node = node
    tensor.writes, tensor.source = (
        (viewed.writes, viewed.source) if type(viewed) is Standin else ([0], viewed)
    )
    tensor.current_at = tensor.writes[0]
    return tensor


def node_of(tensor: Standin) -> Node:
    if tensor.current_at != tensor.writes[0]:
        raise NotPortable("using a tensor after an in-place change to a view of it")
    if (function := tensor.grad_fn) is not None:  # torch's autograd has put a step of its own here
        raise NotPortable(f"autograd.Function {function.name().removesuffix('Backward')}")
    return tensor.node


class Router(TorchFunctionMode):
    """`leaves` gives, by a tensor's id, the node of a parameter or buffer, or an array not to be copied."""

    def __init__(
        self,
        leaves: dict[int, Any],
        stream: Stream,
        version: int,
        fuse: bool = True,
        profile: Profile | None = None,
    ) -> None:
        self._leaves, self._fuse, self._profile = leaves, fuse, profile
        self._supplies = {"stream": stream, "version": version}  # for the operations that ask for them
        self.went_outside = False  # whether torch has done anything but answer questions
        self._records = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in ASKING:
            return func(*args, **kwargs)
        operation = OPERATIONS.get(func)
        if operation is None or not (type(args[0] if args else None) is Standin or _has_floats(args, kwargs)):
            self.went_outside = True
            return _outside(func, args, kwargs)

        in_place, options = operation.in_place, {}
        for key, value in kwargs.items():
            if key in operation.keywords:
                options[key] = self._unwrap(value)
            elif key == "inplace":
                in_place = value
            elif value is not None:
                raise NotPortable(f"{operation.name} with {key}=")
        for key in operation.supplied:
            options[key] = self._supplies[key]
        inputs = [self._unwrap(value) for value in args]
        if self._profile:
            result = self._profile.forward(operation, inputs, options)
        else:
            result = operation.function(*inputs, **options)

        first = args[0] if args else next(iter(kwargs.values()))
        if inputs and result is inputs[0] and not operation.views:
            return first
        if in_place:
            return self._overwrite(first, result, operation.name)
        viewed = first if operation.views else None
        if isinstance(result, tuple):
            return tuple(standin(self._settled(node), viewed) for node in result)
        if isinstance(result, Node):
            return standin(self._settled(result), viewed)
        return torch.from_numpy(result) if isinstance(result, np.ndarray) else result

    def leaf(self, tensor: Tensor | None) -> Node | None:
        return self._leaves.get(id(tensor))

    def _unwrap(self, value: Any) -> Any:
        if type(value) is Standin:
            return node_of(value)
        if isinstance(value, Tensor):
            return _constant(value) if (known := self._leaves.get(id(value))) is None else known
        if type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
            return [self._unwrap(item) for item in value]
        return value

    def _settled(self, node: Node) -> Node:
        if self._records and not torch.is_grad_enabled():
            return Node(node.value)
        if not self._fuse:
            _ = node.recipe and node.memory
        return node

    def _overwrite(self, target: Tensor, node: Node, name: str) -> Tensor:
        if type(target) is not Standin or node.shape != target.shape or target.source is not None:
            raise NotPortable(f"in-place {name} on a parameter, buffer or constant")
        if not isinstance(node, Node):
            raise NotPortable(f"in-place {name}")
        if self._records and target.node.learns and not torch.is_grad_enabled():
            raise NotPortable(f"in-place {name} under no_grad on a tensor that has a gradient")
        target.node = self._settled(node)
        target.requires_grad = target.node.learns
        target.writes[0] = target.current_at = target.current_at + 1
        return target


def _constant(tensor: Tensor) -> Node | np.ndarray:
    if not tensor.is_floating_point():
        return tensor.numpy().copy()
    if tensor.dtype != torch.float32 or tensor.requires_grad:
        raise NotPortable(f"a {tensor.dtype} tensor that is not a float32 parameter or constant")
    return Node(tensor.numpy().copy())


def _has_floats(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(
        _has_floats(value, {})
        if type(value) in (list, tuple)
        else isinstance(value, Tensor) and value.is_floating_point()
        for value in (*args, *kwargs.values())
    )


def _outside(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What the model may do that involves no floating-point arithmetic."""
    if func == DEVICE:
        return CPU
    if func in (Tensor.to, Tensor.type_as) and not kwargs.get("copy"):
        dtype = func(*map(_like, args), **kwargs).dtype
        if dtype == args[0].dtype:
            return args[0]
        if dtype == torch.float32 and not args[0].is_floating_point():
            return standin(Node(args[0].numpy().astype(np.float32)))
    elif func in (torch.zeros_like, torch.ones_like) and not kwargs:
        filled = func(torch.empty(args[0].shape, dtype=args[0].dtype))
        return standin(_constant(filled)) if filled.is_floating_point() else filled  # type: ignore[arg-type]
    elif func is torch._C._set_grad_enabled:
        return func(*args, **kwargs)
    elif not _has_floats(args, kwargs) and (func in EXACT_ON_INTEGERS or func in CONSTRUCTING):
        result = func(*args, **kwargs)
        if not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        if func in CONSTRUCTING:
            return standin(_constant(result))  # type: ignore[arg-type]
    elif func in OPERATIONS and OPERATIONS[func].views:
        return func(*args, **kwargs)
    raise NotPortable("a backward hook (grad_fn)" if func == GRAD_FN else name_of(func))


def _like(value: Any) -> Any:
    return torch.empty(0, dtype=value.dtype) if isinstance(value, Tensor) else value

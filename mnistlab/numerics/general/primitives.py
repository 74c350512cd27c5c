"""The tables of primitives. Each takes the arguments of its aten operation."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Any torch operation that one of these calls is portable too.
PRIMITIVES: dict[str, Callable[..., Any]] = {}
# These come first, and go straight to kernels. torch is not watched meanwhile, so it may only move values.
# One that gives None, or meets anything but float32 values, leaves the operation to the other ways.
DIRECT: dict[str, Callable[..., Any]] = {}
aten = torch.ops.aten
unwatched = torch._C._DisableTorchDispatch


def _registering[F: Callable[..., Any]](
    table: dict[str, Callable[..., Any]], *names: str
) -> Callable[[F], F]:
    """By default under the function's own name. The in-place and `out=` forms come free."""

    def register(function: F) -> F:
        table.update(dict.fromkeys(names or [function.__name__], function))
        return function

    return register


def primitive[F: Callable[..., Any]](*names: str) -> Callable[[F], F]:
    return _registering(PRIMITIVES, *names)


def direct[F: Callable[..., Any]](*names: str) -> Callable[[F], F]:
    return _registering(DIRECT, *names)


def floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


def axes_of(x: Tensor, dim: int | Sequence[int] | None) -> list[int]:
    """No axis at all means every one."""
    if isinstance(dim, int):
        dim = [dim]
    return sorted(axis % x.ndim for axis in dim) if dim and x.ndim else list(range(x.ndim))


def gradients_of(function: Callable[..., Tensor], gradient: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """For a backward operation that is just autograd over its forward one's parts."""
    keys, excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        excluded(keys.AutogradFunctionality, False),  # it is off below the dispatcher
        excluded(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves), leaves, gradient, materialize_grads=True)

"""Watching what a model's own code asks of torch, function by function."""

from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import init
from torch.overrides import TorchFunctionMode

from mnistlab.numerics.fast.operations import name_of, spellings
from mnistlab.numerics.fast.routing import Standin
from mnistlab.numerics.modes import DispatchMode
from mnistlab.numerics.origins import distrust, distrusted, place_in, tensors_in

DESCRIBING = frozenset(
    spellings(
        "size dim numel __len__ __hash__ __repr__ requires_grad_ is_contiguous is_floating_point is_complex"
    )
) | {torch._C._set_grad_enabled, torch.device, torch._has_compatible_shallow_copy_type}
# These copy, fill, or round each element once, so torch gives the same bits on every CPU.
EXACT = frozenset(
    spellings(
        "empty zeros ones full eye tensor as_tensor empty_like zeros_like ones_like full_like fill_ zero_ "
        "copy_ clone detach contiguous to float long view reshape flatten squeeze unsqueeze permute "
        "transpose t repeat expand cat stack __getitem__ __setitem__ item tolist __deepcopy__ __bool__ "
        "neg abs add add_ sub sub_ mul mul_ div div_ __rsub__ __neg__"
    )
) | {init.constant_}
# Exact too, but released runs whose constructors use them are native, and must replay so.
SELECTING = frozenset(spellings("tril triu flip roll where clamp masked_fill gt ge lt le eq ne bool numpy"))
# What torch.Tensor(...), from_numpy and nn.Parameter do unseen by a function mode.
ALLOCATING = {"empty", "lift_fresh", "detach", "set_"}


class Watcher(TorchFunctionMode):
    """A mode that is also shown what reaches torch's kernels by another road, as TorchScript does."""

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._DisableTorchDispatch():
            return self.see(func, args, kwargs or {})

    def __enter__(self) -> Self:
        self._below = _BelowFunctions(self).__enter__()
        return super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        self._below.__exit__(*failure)


class _BelowFunctions(DispatchMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher = watcher

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            if func.overloadpacket.__name__ in ALLOCATING:
                return func(*args, **kwargs or {})
            return self._watcher.see(func, args, kwargs or {})


class Exactness(Watcher):
    """For a legacy run: lets torch compute, and distrusts each result that may depend on the CPU."""

    obstacle: str | None = None  # the origin of the first such result that was read as numbers

    def active(self) -> Self:
        return self

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_question(func):
            return func(*args, **kwargs)
        args = [value.real_tensor() if type(value) is Standin else value for value in args]
        result, given = func(*args, **kwargs), list(tensors_in([*args, *kwargs.values()]))
        made = given[:1] if func is Tensor.__setitem__ else list(tensors_in([result]))
        origin = distrusted(given)
        whole = not any(tensor.is_floating_point() or tensor.is_complex() for tensor in given + made)
        if not (origin or whole or func in SELECTING or only_rounds_once(func, args, kwargs)):
            origin = name_of(func) + place_in()
        if origin:
            distrust(made, origin)
            if given and not (made or result is None or isinstance(result, str)):
                self.obstacle = self.obstacle or origin
        return result


def is_question(func: Any) -> bool:
    return func in DESCRIBING or getattr(func, "__name__", "") in ("__get__", "__set__")


def only_rounds_once(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    counting = func is torch.arange and all(isinstance(value, int) for value in args)
    return counting or (func in EXACT and "alpha" not in kwargs)


class GeneratorMark:
    """Portable draws do not use torch's generator, so they must notice when a model seeds or rewinds it."""

    def __init__(self) -> None:
        self.advance()

    def advance(self) -> None:
        torch.empty((), dtype=torch.int64).random_()
        self._state = torch.get_rng_state()

    @property
    def disturbed(self) -> bool:
        return not torch.equal(self._state, torch.get_rng_state())

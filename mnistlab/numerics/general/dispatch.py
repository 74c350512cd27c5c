"""Catching every aten operation below autograd. Each is exact, a primitive, or decomposed into those."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table

from mnistlab.numerics import NotPortable
from mnistlab.numerics.general.arrays import preference
from mnistlab.numerics.general.exact import EXACT, EXACT_BUT_FOR_ZEROS
from mnistlab.numerics.general.primitives import DIRECT, PRIMITIVES, aten
from mnistlab.numerics.general.samplers import SAMPLERS, truncated_normal
from mnistlab.numerics.layout import LayoutGuard
from mnistlab.numerics.modes import DispatchMode
from mnistlab.numerics.origins import distrusted, place_in
from mnistlab.numerics.runtime.threads import standard_rounding

ROUGH_IF_COMPLEX = ("mul", "div", "abs", "reciprocal", "sgn")
ROUGH_WITH_OPTIONS = ("add", "sub", "rsub", "round")
# Also on whole numbers, these draw or break ties in a way of their own.
BY_CHANCE = {"sort", "topk", *(name.removesuffix("_") for name in SAMPLERS)}
OTHER_ROUNDING = "flush-to-zero or another rounding mode"
COMPUTED_TYPES = (torch.float32, torch.float64)


class Kind(NamedTuple):
    name: str  # of its plain form
    in_place: bool
    is_exact: bool
    is_plain: bool  # exact, whatever its arguments
    direct: Callable[..., Any] | None
    primitive: Callable[..., Any] | None


@cache
def _kind(op: Any) -> Kind:
    full = op.overloadpacket.__name__
    in_place = full.endswith("_") and not full.endswith("__")
    name, is_torchs = full.removesuffix("_") if in_place else full, op.namespace in ("aten", "profiler")
    # Some forms take `alpha` by position.
    is_exact = name in EXACT and not (name in ("add", "sub", "rsub") and op._overloadname == "Scalar")
    if not is_torchs:
        return Kind(name, in_place, False, False, None, None)
    direct, primitive = (table.get(full, table.get(name)) for table in (DIRECT, PRIMITIVES))
    is_plain = is_exact and not direct and name not in (*ROUGH_IF_COMPLEX, *ROUGH_WITH_OPTIONS)
    return Kind(name, in_place, is_exact, is_plain, direct, primitive)


@contextmanager
def fixed_choices() -> Iterator[None]:
    """Above the dispatcher, torch picks fused kernels by the hardware, and one sampler by its release."""
    backends, init = torch.backends, torch.nn.init
    switches = [
        (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
        (backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp),  # the CPU's too
        (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    ]
    with ExitStack() as stack:
        for read, write in switches:
            stack.callback(write, read())
            write(False)
        stack.callback(setattr, init, "_no_grad_trunc_normal_", init._no_grad_trunc_normal_)
        init._no_grad_trunc_normal_ = truncated_normal  # type: ignore[assignment]
        yield stack.enter_context(torch.jit.optimized_execution(False))


class PortableMode(DispatchMode):
    """An operation with no portable form runs on torch's kernel, and `obstacle` names the first such."""

    def __init__(self, on_obstacle: Callable[[str], None] = lambda _: None) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.timing: Callable[[str], AbstractContextManager[None]] | None = None
        self._on_obstacle = on_obstacle
        self._guard: LayoutGuard | None = None  # it is quicker in here than as a mode of its own
        self._under_way: list[Any] = []

    @contextmanager
    def active(self, channels_last: bool = False, guard: LayoutGuard | None = None) -> Iterator[Self]:
        with fixed_choices(), ExitStack() as stack:
            stack.callback(setattr, self, "_guard", self._guard)
            stack.callback(setattr, preference, "channels_last", preference.channels_last)
            self._guard, preference.channels_last = guard, channels_last
            yield stack.enter_context(self)
        if not standard_rounding():
            self.meet(OTHER_ROUNDING)

    def meet(self, obstacle: str) -> None:
        if not self.obstacle:
            self.obstacle = obstacle
            self._on_obstacle(obstacle)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the subclass goes first, and its own operations come back here
        if self._under_way or not (self.timing or self._guard):
            return self.run(op, args, kwargs or {})
        run = self._timed if self.timing else self.run
        return self._guard.watch(run, op, args, kwargs or {}) if self._guard else run(op, args, kwargs or {})

    def _timed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        assert self.timing
        with self.timing(_kind(op).name):
            return self.run(op, args, kwargs)

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = _kind(op)
        if origin := distrusted(args):
            self.meet(origin)
        if kind.is_plain:
            return op(*args, **kwargs)
        try:
            return self._portably(op, kind, args, kwargs)
        except Exception as error:
            if self._under_way or isinstance(error, MemoryError):  # the model's own call is the one to name
                raise
            cause = f" on {error}" if isinstance(error, NotPortable) and str(error) else ""
        result = op(*args, **kwargs)  # if the call was a mistake, torch now says so in its own words
        if not self.obstacle:
            self.meet(f"{kind.name}{cause}{place_in()}")
        return result

    def _portably(self, op: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        unsuited = None
        if kind.direct:
            try:
                if (result := _by_primitive(kind.direct, kind, args, kwargs)) is not None:
                    return result
            except NotPortable as error:
                unsuited = str(error)
        is_complex = kind.name in ROUGH_IF_COMPLEX and any(
            isinstance(x, Tensor) and x.is_complex() for x in args
        )
        if kind.is_exact and not is_complex and kwargs.get("alpha", 1) == 1 and "decimals" not in kwargs:
            return op(*args, **kwargs)
        if kind.name in EXACT_BUT_FOR_ZEROS and op.namespace == "aten":
            return _without_negative_zeros(op(*args, **kwargs))
        try:
            return self._compute(op, kind, args, kwargs)
        except NotPortable as error:
            raise NotPortable(str(error) or unsuited or "") from error

    def _compute(self, op: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
        given = _leaves([*args, *kwargs.values()])
        tensors = [value for value in given if isinstance(value, Tensor)]
        device = getattr(kwargs.get("device"), "type", "cpu")  # of a new tensor
        if device == "meta" or any(x.is_meta for x in tensors):
            return op(*args, **kwargs)
        if any(not x.numel() for x in tensors[:2] if x is not kwargs.get("out")) and kind.name != "addmm":
            return op(*args, **kwargs)  # there is nothing to round
        if device != "cpu" or not all(x.is_cpu for x in tensors):
            raise NotPortable("a GPU")
        for x in tensors:
            if x.layout != torch.strided:
                raise NotPortable("sparse tensors")
            if (x.is_floating_point() or x.is_complex()) and x.dtype not in COMPUTED_TYPES:
                raise NotPortable(str(x.dtype))
        if kind.name not in BY_CHANCE and not any(map(_is_fractional, given)):
            result = op(*args, **kwargs)
            if not any(map(_is_fractional, _leaves([result]))):  # whole numbers are exact
                return result
        if op in self._under_way and not kind.primitive:  # its decomposition leads back to it
            raise NotPortable
        self._under_way.append(op)
        try:
            with self, np.errstate(all="ignore"):
                return (
                    _by_primitive(kind.primitive, kind, args, kwargs)
                    if kind.primitive
                    else _decomposed(op, kind, args, kwargs)
                )
        finally:
            self._under_way.pop()


def _leaves(values: list[Any]) -> list[Any]:
    """No aten operation nests them more deeply."""
    return [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]


def _is_fractional(value: Any) -> bool:
    dtype = value.dtype if isinstance(value, Tensor) else value
    return isinstance(value, float | complex) or (
        isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)
    )


def _by_primitive(function: Callable[..., Any], kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
    target = args[0] if kind.in_place else None
    if kwargs and (names := kwargs.keys() & ("out", "grad_input")):
        target = (kwargs := dict(kwargs)).pop(names.pop())
    result = function(*args, **kwargs)
    if result is None or target is None or result is target:
        return result
    return (target if kind.in_place else target.resize_(result.shape)).copy_(result)


def _decomposed(op: Any, kind: Kind, args: Any, kwargs: dict[str, Any]) -> Any:
    if op.namespace == "prims":
        return op.impl_aten(*args, **kwargs)
    if op in decomposition_table:
        return decomposition_table[op](*args, **kwargs)
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    plain = getattr(getattr(aten, kind.name, None), op._overloadname, None)
    if kind.in_place and op.namespace == "aten" and plain:
        return args[0].copy_(plain(*args, **kwargs))
    raise NotPortable


def _without_negative_zeros(result: Any) -> Any:
    for x in result if isinstance(result, tuple) else [result]:
        if x.is_floating_point():
            x.add_(0.0)
    return result

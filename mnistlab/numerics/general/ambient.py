"""Portable arithmetic for whatever a thread runs, such as a script or a notebook's cell.

A `TorchDispatchMode` costs some microseconds for every operation, which doubles the time that a DataLoader
takes. At a dispatch key of our own, the exact operations stay in C++, and only the rest come to the mode.
"""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch.library import Library, fallthrough_kernel

from mnistlab.numerics import dispatch_key
from mnistlab.numerics.general import PortableMode
from mnistlab.numerics.general.dispatch import OTHER_ROUNDING, ROUGH_WITH_OPTIONS, fixed_choices
from mnistlab.numerics.general.exact import EXACT
from mnistlab.numerics.general.primitives import DIRECT
from mnistlab.numerics.general.samplers import SAMPLERS
from mnistlab.numerics.origins import place_in
from mnistlab.numerics.runtime import buffers
from mnistlab.numerics.runtime.threads import standard_rounding, thread_pool

C = torch._C
# Autograd, autocast, modes and subclasses have had their turn. Factories and our own mode need the rest.
ABOVE = C._dispatch_keyset_full() - C._dispatch_keyset_full_after(C.DispatchKey.BackendSelect)
ABOVE = ABOVE.remove(C.DispatchKey.BackendSelect).add(dispatch_key.LOW_KEY)
ABOVE = ABOVE.remove(C.DispatchKey.Python).remove(C.DispatchKey.PythonTLSSnapshot)
# A complex number can come back to the real ones only through `abs`, or through what has no portable form.
WATCHED = (*ROUGH_WITH_OPTIONS, "abs")
WORTH_THREADS = 1 << 18  # elements


class _Thread(threading.local):
    def __init__(self) -> None:
        self.mode = PortableMode()


_thread = _Thread()
# Exact operations that our kernels do on all threads. That pays only once a model has large tensors.
_while_small: list[str] = []


def _dispatch(op: Any, *args: Any, **kwargs: Any) -> Any:
    if C._is_tracing() and op is torch.ops.aten.convolution.default:  # a trace records only this inner form
        return torch.ops.aten._convolution(*args, False, False, True, True)
    with C._ExcludeDispatchKeyGuard(ABOVE):
        result = _thread.mode.run(op, args, kwargs)
    if _while_small and type(result) is torch.Tensor and result.numel() >= WORTH_THREADS:
        names, _while_small[:] = [*_while_small], []
        _registered()["small"]._destroy()
        for name in names:
            _registered()["aten"].impl(name, _kernel(name), dispatch_key.LOW)
    return result


def _dispatch_factory(op: Any, *args: Any, **kwargs: Any) -> Any:
    """It goes from the choice of a backend straight to that backend, so the mode has to catch it."""
    if C._len_torch_dispatch_stack():  # another mode, such as a tracer's, has the first say
        with C._ExcludeDispatchKeyGuard(C.DispatchKeySet(dispatch_key.HIGH_KEY)):
            return op(*args, **kwargs)
    with C._ExcludeDispatchKeyGuard(dispatch_key.BOTH), _thread.mode:
        result = op(*args, **kwargs)
    if result.layout != torch.strided:
        _thread.mode.meet(f"sparse tensors{place_in()}")
    return result


def _kernel(name: str, handler: Callable[..., Any] = _dispatch) -> Callable[..., Any]:
    """Looking up thousands of operations would take a while, so each waits until it is called."""
    space, packet, overload = re.split(r"::|\.", name if "." in name else f"{name}.default", maxsplit=2)
    op = cache(lambda: getattr(getattr(getattr(torch.ops, space), packet), overload))
    return lambda *args, **kwargs: handler(op(), *args, **kwargs)


@cache
def _registered() -> dict[str, Library]:
    """The registrations last as long as these objects. Operations that are defined later get a fallback."""
    libraries = {"_": Library("_", "IMPL"), "small": Library("aten", "IMPL")}
    libraries["_"].fallback(_dispatch, dispatch_key.LOW)
    libraries["_"].fallback(fallthrough_kernel, dispatch_key.HIGH)
    has_kernel = C._dispatch_has_kernel_for_dispatch_key
    for name in C._dispatch_get_all_op_names():
        space, _, overload = name.partition("::")
        plain = overload.partition(".")[0].removesuffix("_")
        library = libraries.get(space) or libraries.setdefault(space, Library(space, "IMPL"))
        is_exact = space == "profiler" or (space == "aten" and plain in EXACT and plain not in WATCHED)
        if space == "aten" and has_kernel(name, "BackendSelect"):
            if not is_exact and plain != "to":
                library.impl(name, _kernel(name, _dispatch_factory), dispatch_key.HIGH)
        elif is_exact and plain in DIRECT:
            libraries["small"].impl(name, fallthrough_kernel, dispatch_key.LOW)
            _while_small.append(name)
        elif is_exact:
            library.impl(name, fallthrough_kernel, dispatch_key.LOW)
        # The operations that torch makes of others need nothing, as those come here.
        elif has_kernel(name, "CPU") or not has_kernel(name, "CompositeImplicitAutograd"):
            library.impl(name, _kernel(name), dispatch_key.LOW)
    return libraries


def _dispatch_sampler(op: Any, *args: Any, **kwargs: Any) -> Any:
    with (
        C._ExcludeDispatchKeyGuard(C.DispatchKeySet(dispatch_key.HIGH_KEY)),
        C._IncludeDispatchKeyGuard(dispatch_key.LOW_KEY),
    ):
        return op(*args, **kwargs)


@cache
def keep_samplers_portable() -> None:
    """Register the samplers for the high key, so that a seed gives the same numbers without the low key."""
    names = {name.removesuffix("_") for name in (*SAMPLERS, "cauchy", "geometric")}
    has_kernel = C._dispatch_has_kernel_for_dispatch_key
    for name in C._dispatch_get_all_op_names():
        is_sampler = name.removeprefix("aten::").partition(".")[0].removesuffix("_") in names
        if is_sampler and not has_kernel(name, "BackendSelect"):  # a factory has a kernel there already
            _registered()["aten"].impl(name, _kernel(name, _dispatch_sampler), dispatch_key.HIGH)


@contextmanager
def in_this_thread(on_obstacle: Callable[[str], None]) -> Iterator[None]:
    """`on_obstacle` is told of the first operation that had to run on torch's own kernel."""
    _registered()
    outer, _thread.mode = _thread.mode, PortableMode(on_obstacle)
    try:
        with (
            C._IncludeDispatchKeyGuard(dispatch_key.LOW_KEY),
            C._IncludeDispatchKeyGuard(dispatch_key.HIGH_KEY),
        ):
            yield
        if not standard_rounding():
            on_obstacle(OTHER_ROUNDING)
    finally:
        _thread.mode = outer


@contextmanager
def on_threads(threads: int, on_obstacle: Callable[[str], None]) -> Iterator[None]:
    """The same, with helpers for this thread's kernels, and with torch's global settings to suit."""
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # its threads would fight ours for the cores
        stack.enter_context(fixed_choices())
        stack.enter_context(thread_pool(threads))
        buffers.reuse(True)
        stack.callback(buffers.reuse, False)
        yield stack.enter_context(in_this_thread(on_obstacle))

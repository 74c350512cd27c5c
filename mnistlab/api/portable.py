"""Portable arithmetic for any code, with nothing recorded."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from mnistlab.api.notebook import Shown
from mnistlab.errors import InputError
from mnistlab.scripts.patching import Wrapper, wrap_function

_for_good = ExitStack()


@dataclass
class Portability(Shown):
    guarantee: str = "portable"
    native_because: str | None = None


def _begin_worker() -> None:
    from mnistlab.numerics.general import ambient

    _for_good.enter_context(ambient.on_threads(1, lambda _: None))


class _WorkerInitializer:
    """Unpickling it calls `_begin_worker`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _begin_worker, ()


@cache
def _cover_workers() -> None:
    """A process that `multiprocessing` spawns unpickles this data before it imports the main module."""
    from multiprocessing import spawn

    from mnistlab.numerics import dispatch_key

    def add_initializer(get_data: Wrapper, name: str) -> dict[str, Any]:
        return {"mnistlab": _WorkerInitializer() if dispatch_key.is_on() else None, **get_data(name)}

    wrap_function(spawn, "get_preparation_data", add_initializer)


@contextmanager
def portable(threads: int | None = None) -> Iterator[Portability]:
    """In this block and thread, torch gives the same bits on any CPU. Seeding is left to the caller.

    An operation with no portable form runs on torch's kernel, and the block ends with a warning.
    """
    from mnistlab.numerics.general import ambient
    from mnistlab.training.threads import default_threads

    if threads is not None and not 1 <= threads <= 256:
        raise InputError(f"threads is {threads}\nGive a number from 1 to 256")
    found = Portability()
    _cover_workers()

    def meet(obstacle: str) -> None:
        found.guarantee, found.native_because = "same-setup", found.native_because or obstacle

    with ambient.on_threads(threads or default_threads(), meet):
        yield found
    if found.native_because:
        warnings.warn(f"{found.native_because} has no portable form, so it may differ by CPU", stacklevel=3)

"""Compiling kernels on first use, and keeping the machine code on disk."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType
from typing import Annotated, Any

import llvmlite
import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numpy.typing import NDArray

from mnistlab.numerics.runtime.lanes import CPU

log = logging.getLogger(__name__)

# A kernel's annotations are its signature: Numba refuses any other type or stride at the call.
Floats = Annotated[NDArray[np.float32], numba.float32[::1]]
Readable = Annotated[NDArray[np.float32], numba.types.Array(numba.float32, 1, "C", readonly=True)]
Doubles = Annotated[NDArray[np.float64], numba.float64[::1]]
Ints = Annotated[NDArray[np.int64], numba.int64[::1]]
Table = Annotated[NDArray[np.int64], numba.int64[:, ::1]]
Bytes = Annotated[NDArray[np.uint8], numba.types.Array(numba.uint8, 2, "C", readonly=True)]
Float = Annotated[float, numba.float32]
Lanes = Any  # a vector register, which exists only inside kernels
# A kernel's first parameter is its task's number, or this: that and the number of the thread that runs it.
TaskAndThread = Annotated[tuple[int, int], numba.types.UniTuple(numba.int64, 2)]
SCALARS = {int: numba.int64, bool: numba.boolean, float: numba.float64}

# Without reference counts (_nrt), threads that share an array do not fight over its counter.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
inner = partial(numba.njit, no_cpython_wrapper=True, **OPTIONS)
inlined = partial(inner, forceinline=True)


def parameter_types(function: Callable[..., Any]) -> tuple[Any, ...]:
    hints = [hint for name, hint in function.__annotations__.items() if name != "return"]
    return tuple(SCALARS[hint] if isinstance(hint, type) else hint.__metadata__[0] for hint in hints)


def renamed(function: Any, name: str, **constants: Any) -> Any:
    """A copy with a name of its own, which each closure needs before it is compiled.

    Numba tells namesakes apart by a counter that starts again in each process. Two that were cached by
    different processes may get one symbol, and a process that loads both then runs the first for the second.
    """
    copy = FunctionType(function.__code__, function.__globals__ | constants, name, None, function.__closure__)
    copy.__qualname__, copy.__annotations__ = name, function.__annotations__
    return copy


class _Cache(FunctionCache):
    """Numba's own first imports all that it can compile, and SciPy. Finished kernels need none of that."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


def compiled(function: Any, name: str, signature: tuple[Any, ...], **constants: Any) -> Any:
    """Machine code for `function`, with `constants` among its globals, cached under `name`."""
    # Numba watches only the function's own file, so the rest of the cache key goes into its name.
    dispatcher = numba.njit(renamed(function, f"{name}_{_build_key()}", **constants), nogil=True, **OPTIONS)
    try:
        dispatcher._cache = _Cache(dispatcher.py_func)
    except RuntimeError:
        _say_once("kernels cannot be cached, as no folder is writable: set NUMBA_CACHE_DIR")
    with event.install_listener("numba:compile", _Announcer()):
        try:
            dispatcher.compile(signature)
        except EOFError, UnpicklingError:  # a power cut has left a cache file short
            dispatcher.recompile()  # which forgets it
            dispatcher.compile(signature)
    dispatcher.disable_compile()
    return dispatcher


@cache
def _build_key() -> str:
    key = hashlib.sha256(repr((numba.__version__, llvmlite.__version__, CPU)).encode())
    for folder in ("runtime", "kernels"):
        for source in sorted(Path(__file__).parents[1].glob(f"{folder}/**/*.py")):
            key.update(source.read_bytes())
    return key.hexdigest()[:16]


@cache
def _say_once(message: str) -> None:
    log.info(message)


class _Announcer(event.Listener):
    def on_start(self, _: Any) -> None:
        _say_once("compiling kernels for this CPU; later runs reuse them")

    def on_end(self, _: Any) -> None:
        pass

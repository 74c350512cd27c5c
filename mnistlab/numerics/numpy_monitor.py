"""Detecting the calls of NumPy and SciPy whose bits depend on the CPU. No result is changed.

A ufunc's inner loop is replaced through NumPy's C API, which also sees operators such as `@`. Functions that
are not ufuncs, such as `np.dot` and SciPy's LAPACK wrappers, are seen through `sys.monitoring`.
"""

import atexit
import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np

# Correctly rounded, or not rounded at all, for real numbers.
EXACT_UFUNC_NAMES = """
    absolute add ceil conjugate copysign deg2rad degrees divide divmod equal fabs floor floor_divide fmax
    fmin fmod frexp greater greater_equal heaviside isfinite isinf isnan ldexp less less_equal logical_and
    logical_not logical_or logical_xor maximum minimum modf multiply negative nextafter not_equal positive
    rad2deg radians reciprocal remainder rint sign signbit spacing sqrt square subtract trunc
"""
INEXACT_IF_COMPLEX = {"absolute", "divide", "multiply", "reciprocal", "sign", "sqrt", "square"}
# These call BLAS, or sum in the order of the vector width.
INEXACT_FUNCTIONS = {"dot", "vdot", "inner", "c_einsum", "correlate", "correlate2"}
UNSTABLE_SORTS = {"argsort", "argpartition"}  # the order of ties depends on the instruction set
PLOTTING_PACKAGES = {"matplotlib", "mpl_toolkits", "seaborn", "plotly", "bokeh", "altair", "tensorboard"}
REPLACE_LOOP_INDEX = 30  # of PyUFunc_ReplaceLoopBySignature in NumPy's table of functions
MONITORING_TOOL_ID = 4

Loop = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 4)
Listener = Callable[[str], None]


class _Monitor:
    def __init__(self) -> None:
        self.is_user_frame: Callable[[FrameType], bool] = lambda _: False
        self.listener: Listener | None = None
        self._callbacks: list[Any] = []  # C holds their addresses
        self._restorers: list[Callable[[], object]] = []

    def install(self) -> None:
        if self._restorers:
            return
        from numpy.fft import _pocketfft_umath  # type: ignore[attr-defined]
        from numpy.linalg import _umath_linalg

        for module in (np, _umath_linalg, _pocketfft_umath):
            for ufunc in {value for value in vars(module).values() if isinstance(value, np.ufunc)}:
                is_exact = ufunc.__name__ in EXACT_UFUNC_NAMES.split()
                inexact_types = "FDG" * (ufunc.__name__ in INEXACT_IF_COMPLEX) if is_exact else "efdgFDG"
                for signature in set(ufunc.types):
                    if signature[0] in inexact_types:
                        self._replace_loop(ufunc, signature, f"{module.__name__.partition('._')[0]}.")
        monitoring = sys.monitoring
        if monitoring.get_tool(MONITORING_TOOL_ID) is None:
            monitoring.use_tool_id(MONITORING_TOOL_ID, "mnistlab")
            monitoring.register_callback(MONITORING_TOOL_ID, monitoring.events.CALL, self._on_call)
            monitoring.set_events(MONITORING_TOOL_ID, monitoring.events.CALL)
            self._restorers.append(lambda: monitoring.free_tool_id(MONITORING_TOOL_ID))

    def uninstall(self) -> None:
        while self._restorers:
            self._restorers.pop()()

    def _replace_loop(self, ufunc: np.ufunc, signature: str, prefix: str) -> None:
        original, name = Loop(), prefix + ufunc.__name__
        codes = signature.replace("->", "")
        type_numbers = (ctypes.c_int * len(codes))(*(np.dtype(code).num for code in codes))

        def run_loop(*arguments: int) -> None:
            original(*arguments)
            self._report(name, sys._getframe().f_back)

        self._callbacks.append(callback := Loop(run_loop))
        if _load_replace_loop()(ufunc, callback, type_numbers, ctypes.byref(original)) == 0:
            self._restorers.append(lambda: _load_replace_loop()(ufunc, original, type_numbers, None))

    def _on_call(self, _code: CodeType, _offset: int, function: Any, argument: Any) -> object:
        """Return DISABLE for any other function, so that the call site runs at full speed from then on."""
        function_type = type(function).__name__
        if function_type == "fortran":
            name = "scipy.linalg"
        elif function_type == "ufunc":
            if vars(sys.modules.get("scipy.special", sys)).get(function.__name__, False) is not function:
                return sys.monitoring.DISABLE
            name = f"scipy.special.{function.__name__}"
        elif function_type in ("builtin_function_or_method", "method_descriptor", "_ArrayFunctionDispatcher"):
            name = function.__name__
            if str(getattr(function, "__module__", "")).startswith("scipy.linalg."):
                name = "scipy.linalg"
            elif name not in INEXACT_FUNCTIONS and name not in UNSTABLE_SORTS:
                return sys.monitoring.DISABLE
            elif not self.listener or not _is_inexact_call(function, argument, sys._getframe(1)):
                return None
            else:
                name = f"numpy.{name.removeprefix('c_').removesuffix('2')}"
        else:
            return sys.monitoring.DISABLE
        self._report(name, sys._getframe(1))
        return None

    def _report(self, operation: str, frame: FrameType | None) -> None:
        """Tell the listener, unless a library only draws a plot or is being imported, or mnistlab calls."""
        while frame and self.listener and not self.is_user_frame(frame):
            module = str(frame.f_globals.get("__name__"))
            is_mnistlab = module.startswith("mnistlab.") and not module.startswith("mnistlab.scripts.")
            is_import = frame.f_code.co_name == "<module>" and module != "__main__"
            if is_mnistlab or is_import or module.partition(".")[0] in PLOTTING_PACKAGES:
                return
            frame = frame.f_back
        if listener := self.listener:
            self.listener = None
            self.uninstall()
            call_site = frame and f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}"
            listener(f"{operation} in {call_site or "a library's thread or process"}")


def _is_inexact_call(function: Any, argument: Any, frame: FrameType) -> bool:
    """`argument` is the call's first. The others are not known, so a product always counts."""
    array = getattr(function, "__self__", None)
    array = array if isinstance(array, np.ndarray) else argument
    if type(array).__module__.startswith("torch"):
        return False
    if function.__name__ not in UNSTABLE_SORTS:
        return True
    is_stable = not {"stable", "mergesort"}.isdisjoint(_list_strings(frame))
    if is_stable or not isinstance(array, np.ndarray) or array.dtype.kind not in "iuf" or not array.ndim:
        return False
    ordered = np.sort(array, axis=-1)
    return bool((ordered[..., 1:] == ordered[..., :-1]).any())


def _list_strings(frame: FrameType) -> Iterator[str]:
    """Yield the string constants and arguments of `frame`, among which is a sort's `kind`."""
    values = [*frame.f_code.co_consts, frame.f_locals.get("kind"), frame.f_locals.get("kwds")]
    for value in values:
        items = value.values() if type(value) is dict else value if type(value) is tuple else [value]
        yield from (item for item in items if isinstance(item, str))


@cache
def _load_replace_loop() -> Any:
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    get_pointer = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    functions = get_pointer(sys.modules["numpy._core._multiarray_umath"]._UFUNC_API, None)
    replace_loop = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, Loop, ctypes.c_void_p, ctypes.c_void_p)
    return replace_loop(functions[REPLACE_LOOP_INDEX])


_monitor = _Monitor()
atexit.register(_monitor.uninstall)  # the callbacks would outlive this module's globals


def start_monitoring_numpy(is_user_frame: Callable[[FrameType], bool], listener: Listener) -> None:
    """Call `listener` once, with the first CPU-dependent operation that the user's code causes."""
    _monitor.is_user_frame, _monitor.listener = is_user_frame, listener
    _monitor.install()


@contextmanager
def monitor_numpy(is_user_frame: Callable[[FrameType], bool], listener: Listener) -> Iterator[None]:
    """The same, until the block ends."""
    start_monitoring_numpy(is_user_frame, listener)
    try:
        yield
    finally:
        _monitor.listener = None
        _monitor.uninstall()

"""Recording the environment variables and CPU counts that a script's own code reads, and replaying them."""

import linecache
import os
import re
import sys
from collections.abc import Mapping
from types import FrameType, ModuleType
from typing import Any

from mnistlab.credentials import REDACTED
from mnistlab.scripts.patching import Wrapper, run_after_import, wrap_function
from mnistlab.scripts.path_classifier import CACHE_VARIABLES, format_call_site
from mnistlab.scripts.recording.access_log import AccessLog

# These describe the machine or its user, so a replay keeps its own values.
HOST_VARIABLE = re.compile(
    rf"{'|'.join(CACHE_VARIABLES)}|(MNISTLAB|NUMBA|XDG|CONDA|LD|DYLD|LC|SSH|MASTER)_.*|PYTHON.*"
    r"|PATH(EXT)?|HOME(DRIVE|PATH)?|USER(NAME|PROFILE)?|LOGNAME|LNAME|HOSTNAME|(OLD)?PWD|SHELL|COMSPEC|TMPDIR"
    r"|TE?MP|TERM|LANG(UAGE)?|COLUMNS|LINES|DISPLAY|VIRTUAL_ENV|SYSTEMROOT|CUDA_VISIBLE_DEVICES|.*_PROXY",
    re.IGNORECASE,
)
LOOKUP_MODULES = ("os", "collections.abc", "posixpath", "ntpath")  # os.getenv, get and expandvars
# These read only the variables that the script or its configuration names.
VARIABLE_READERS = ("omegaconf.resolvers", "click.core", "typer.", "environs")
CPU_COUNTERS = (
    *(("os", name) for name in ("cpu_count", "process_cpu_count", "sched_getaffinity")),
    ("psutil", "cpu_count"),
    ("joblib", "cpu_count"),
)
# A statement that only prints the count, or sets a thread count, cannot pass it on to the result.
HARMLESS_STATEMENT = re.compile(r"\s*(print|[\w.]+\.(info|debug|warning|set_num_(interop_)?threads))\(")


def record_environment_reads(log: AccessLog) -> None:
    """Note the name of each variable that the script's own code looks up."""
    iterating_code = set[Any]()  # code that has iterated over all variables, as `dict(os.environ)` does

    def on_iteration(original: Wrapper, environment: Any) -> Any:
        if frame := log.classifier.find_direct_caller(sys._getframe(2)):
            iterating_code.add(frame.f_code)
        return original(environment)

    def is_named_by_user(name: str, frame: FrameType | None) -> bool:
        while frame and frame.f_globals.get("__name__") in LOOKUP_MODULES:
            frame = frame.f_back
        if frame and log.classifier.is_user_frame(frame):
            return frame.f_code not in iterating_code or name in frame.f_code.co_consts
        return frame is not None and str(frame.f_globals.get("__name__")).startswith(VARIABLE_READERS)

    def on_lookup(original: Wrapper, environment: Any, name: Any) -> Any:
        is_new = isinstance(name, str) and name not in log.notes["variable"]
        if is_new and is_named_by_user(name, sys._getframe(2)) and not HOST_VARIABLE.fullmatch(name):
            log.add_note("variable", name)
        return original(environment, name)

    wrap_function(type(os.environ), "__iter__", on_iteration)
    wrap_function(type(os.environ), "__getitem__", on_lookup)


def restore_variables(variables: Mapping[str, str | None]) -> None:
    """Set or unset the recorded `variables`. A credential keeps the value that it has here, if any."""
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        elif value != REDACTED or name not in os.environ:
            os.environ[name] = value


def record_cpu_counts(log: AccessLog, replayed_counts: Mapping[str, int]) -> None:
    """Note each CPU count that the script's own code reads. Give it `replayed_counts` in their place."""

    def intercept(module_name: str, name: str) -> None:
        def read_count(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
            result, frame = original(*args, **kwargs), sys._getframe(2)
            if frame.f_globals.get("__name__") == "multiprocessing.context" and frame.f_back:
                frame = frame.f_back
            if result is None or not log.classifier.is_user_frame(frame):
                return result
            key, is_set = f"{module_name}.{name}", isinstance(result, set)
            count = replayed_counts.get(key, len(result) if is_set else result)
            log.add_note("cpu count", key, count)
            if not HARMLESS_STATEMENT.match(linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
                log.add_note("host dependence", f"the CPU count in {format_call_site(frame)}")
            return set(range(count)) if is_set and count != len(result) else result if is_set else count

        def patch(module: ModuleType) -> None:
            if hasattr(module, name):
                wrap_function(module, name, read_count)

        run_after_import(module_name, patch)

    for counter in CPU_COUNTERS:
        intercept(*counter)

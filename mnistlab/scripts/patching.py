"""Patching libraries in a script's process. The script owns the process, so no patch is reverted."""

import functools
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Wrapper = Callable[..., Any]
ImportCallback = Callable[[ModuleType], object]


def wrap_function(owner: object, name: str, wrapper: Wrapper) -> None:
    """Replace the function or method `owner.name` with one that calls `wrapper(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, wrapped)
    # shutil and others look a function up in these sets before they pass it a descriptor.
    for functions in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if owner is os and original in functions:
            functions.add(wrapped)


class _ImportHook:
    """A meta path finder that runs callbacks after a module has been executed."""

    def __init__(self) -> None:
        self.callbacks = defaultdict[str, list[ImportCallback]](list)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        if (spec := next(filter(None, specs), None)) and spec.loader:
            wrap_function(spec.loader, "exec_module", self._execute_module)
        return spec

    def _execute_module(self, execute: Wrapper, module: ModuleType) -> None:
        execute(module)
        for callback in self.callbacks.pop(module.__name__, ()):
            callback(module)


_import_hook = _ImportHook()


def run_after_import(name: str, callback: ImportCallback) -> None:
    """Call `callback(module)` once the module `name` has been imported, which may be now or never."""
    if name in sys.modules:
        callback(sys.modules[name])
        return
    if _import_hook not in sys.meta_path:
        sys.meta_path.insert(0, _import_hook)
    _import_hook.callbacks[name].append(callback)

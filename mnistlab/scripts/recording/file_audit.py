"""Recording file accesses at the Python level, through audit events and wrapped functions.

Listings, existence checks, executed code and reads through `open` are always recorded here. Other accesses
are left to the system call monitor if it is running, as that sees native code and other programs too.
"""

import builtins
import io
import os
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from mnistlab.scripts.patching import Wrapper, run_after_import, wrap_function
from mnistlab.scripts.recording.access_log import WRITE_FLAGS, AccessLog
from mnistlab.scripts.recording.syscall_monitor import ALREADY_RECORDED

# Takes a path and the flags of `os.open`, and returns the path to open.
OpenHook = Callable[[Any, int], Any]
READ, OVERWRITE, UPDATE = os.O_RDONLY, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, os.O_RDWR | os.O_CREAT


def get_mode_flags(mode: object = "r", *_: object, **__: object) -> int:
    """Convert the mode of `open` to the flags of `os.open`, as far as reading and writing go."""
    letters = set(str(mode))
    return OVERWRITE if letters & set("wx") else UPDATE if letters & set("a+") else READ


# Functions that open a file in native code: module, attribute, index of the path, and flags.
NATIVE_OPENERS: list[tuple[str, str, int, int | Callable[..., int]]] = [
    ("torch.serialization", "_open_zipfile_writer_file.__init__", 1, OVERWRITE),
    ("safetensors", "safe_open", 0, READ),
    ("safetensors", "serialize_file", 1, OVERWRITE),
    ("cv2", "imread", 0, READ),
    ("cv2", "imwrite", 0, OVERWRITE),
    ("torchvision.io.image", "read_file", 0, READ),
    ("pyarrow", "memory_map", 0, get_mode_flags),
    ("pyarrow.parquet", "read_table", 0, READ),
    ("pyarrow.parquet", "ParquetFile.__init__", 1, READ),
    ("pyarrow.csv", "read_csv", 0, READ),
]


def intercept_native_openers(open_hook: OpenHook) -> None:
    """Pass the path of each call in `NATIVE_OPENERS` through `open_hook`."""

    def intercept(module_name: str, attribute: str, index: int, flags: Any) -> None:
        def call_opener(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
            if len(args) > index and isinstance(args[index], str | os.PathLike):
                open_flags = flags(*args[index + 1 :], **kwargs) if callable(flags) else flags
                args = (*args[:index], open_hook(args[index], open_flags), *args[index + 1 :])
            return original(*args, **kwargs)

        def patch(module: ModuleType) -> None:
            class_name, _, name = attribute.rpartition(".")
            if hasattr(owner := getattr(module, class_name, None) if class_name else module, name):
                wrap_function(owner, name, call_opener)

        run_after_import(module_name, patch)

    for opener in NATIVE_OPENERS:
        intercept(*opener)


class FileAudit:
    def __init__(self, log: AccessLog, is_monitored: bool) -> None:
        self._log, self._is_monitored = log, is_monitored
        self._handlers: dict[str, Callable[..., object]] = {
            "open": lambda path, _, flags: self._on_open(path, flags),
            "exec": self._on_exec,
            "sqlite3.connect": lambda path: self._on_open(path, UPDATE),
            "os.mkdir": lambda path, *_: self._on_change(log.record_mkdir, path),
            "os.remove": self._on_removal,
            "os.rename": lambda source, target, *_: self._on_change(log.record_rename, source, target),
            "os.symlink": lambda _, path, *__: self._on_change(log.record_write, path),
            "shutil.rmtree": lambda path, _: self._record(log.record_state, path),
            "socket.getaddrinfo": lambda *_: log.add_note("phase", "network"),
        }
        sys.addaudithook(self._on_event)
        intercept_native_openers(self._on_open)
        if is_monitored:
            wrap_function(builtins, "open", self._open_file)
            io.open = builtins.open
        for name in ("listdir", "scandir"):
            wrap_function(os, name, self._on_listing)
        for name in ("stat", "lstat"):
            wrap_function(os, name, self._on_check)
        if os.name == "nt":  # there these do not call os.stat
            for name in ("exists", "lexists", "isfile", "isdir"):
                wrap_function(os.path, name, self._on_check)
        run_after_import("datasets.data_files", self._patch_datasets)

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in self._handlers and not self._log.is_suspended:
            self._handlers[event](*arguments)

    def _record(self, record: Callable[..., None], *paths: Any) -> None:
        if not self._log.is_suspended and all(isinstance(path, str | bytes | os.PathLike) for path in paths):
            record(*map(self._log.to_real_path, paths), not os.path.isabs(paths[-1]))

    def _on_change(self, record: Callable[..., None], *paths: Any) -> None:
        self._record(self._note_python_write, paths[-1])
        if not self._is_monitored:
            self._record(record, *paths)

    def _on_removal(self, path: Any, directory_descriptor: int | None) -> None:
        if directory_descriptor in (-1, None):
            self._on_change(self._log.record_removal, path)

    def _note_python_write(self, path: str, _: bool) -> None:
        if not self._log.classifier.is_ignored(path):
            self._log.add_note("python write", path)

    def _on_open(self, path: Any, flags: int) -> Any:
        if flags & WRITE_FLAGS:
            self._record(self._note_python_write, path)
        if not self._is_monitored:
            self._record(lambda real, is_relative: self._log.record_open(real, flags, is_relative), path)
        return path

    def _open_file(self, original: Wrapper, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        """Record a plain read in this process, so that many workers do not queue at the monitor."""
        if mode in ("r", "rb", "rt") and len(args) < 6 and kwargs.get("opener") is None:
            self._record(self._log.record_read, file)
            kwargs["opener"] = _open_recorded_file
        return original(file, mode, *args, **kwargs)

    def _on_exec(self, code: Any) -> None:
        """A module that is loaded from cached bytecode is executed without its source being opened."""
        if isinstance(code, CodeType) and code.co_filename.endswith(".py"):
            self._record(self._log.record_read, code.co_filename)

    def _on_listing(self, original: Wrapper, path: Any = ".") -> Any:
        result = original(path)
        if not self._log.is_suspended and not _is_import_machinery():
            self._record(self._log.record_listing, path)
        return result

    def _on_check(self, original: Wrapper, path: Any, **options: Any) -> Any:
        if options.get("dir_fd") is None and not self._log.is_suspended and not _is_import_machinery():
            self._record(self._record_check, path)
        return original(path, **options)

    def _record_check(self, path: str, is_relative: bool) -> None:
        """Outside the project, a library's check is a probe of the machine, such as for /usr/local/cuda."""
        classifier = self._log.classifier
        is_in_project = is_relative or path.startswith(classifier.project_prefix)
        if is_in_project or classifier.find_direct_caller(sys._getframe()):
            self._log.record_state(path, is_relative)

    def _patch_datasets(self, module: ModuleType) -> None:
        """With a warm cache, Hugging Face's `datasets` does not open the data files that it resolves."""

        def resolve_pattern(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
            for path in (paths := original(*args, **kwargs)):
                self._record(self._log.record_read, path)
            return paths

        wrap_function(module, "resolve_pattern", resolve_pattern)


def _open_recorded_file(path: Any, flags: int) -> int:
    return os.open(path, flags | ALREADY_RECORDED)


def _is_import_machinery() -> bool:
    """Return whether the standard library is searching `sys.path`, or looking for a traceback's source."""
    frame: Any = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("importlib.metadata", "pkgutil", "linecache", "inspect", "tempfile")):
            return True
        if module.partition(".")[0] not in sys.stdlib_module_names and not module.startswith("mnistlab."):
            return False
        frame = frame.f_back
    return False

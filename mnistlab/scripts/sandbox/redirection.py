"""A copy-on-write view for Python's own file functions, where the operating system offers none.

Each real path has a redirected path, which is that path below a temporary root. Python's writes go there. The
script also starts in the redirected working directory, which has links to the real files, so that native code
and other programs can use relative paths.
"""

import builtins
import io
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mnistlab.scripts.patching import Wrapper, run_after_import, wrap_function
from mnistlab.scripts.path_classifier import SHARED_MEMORY, iterate_parents, to_prefix
from mnistlab.scripts.recording.access_log import WRITE_FLAGS, AccessLog
from mnistlab.scripts.recording.file_audit import (
    OVERWRITE,
    READ,
    UPDATE,
    get_mode_flags,
    intercept_native_openers,
)
from mnistlab.scripts.seeding import SortedListing

# The functions as they are before they are redirected.
_lstat, _scandir, _mkdir, _unlink, _open, _symlink = (
    os.lstat,
    os.scandir,
    os.mkdir,
    os.unlink,
    open,
    os.symlink,
)
HAS_LINKS = os.name != "nt"  # Windows reserves them for administrators


def _exists(path: str) -> bool:
    with suppress(OSError, ValueError):
        return bool(_lstat(path))
    return False


def _is_link(path: str) -> bool:
    with suppress(OSError):
        return bool(os.readlink(path))
    return False


def _copy_tree(source: str, target: str) -> None:
    try:
        entries = list(_scandir(source))
    except NotADirectoryError:
        with _open(source, "rb") as source_file, _open(target, "wb") as target_file:
            shutil.copyfileobj(source_file, target_file)
        return
    _mkdir(target)
    for entry in entries:
        _copy_tree(entry.path, os.path.join(target, entry.name))


class _Entry:
    """A directory entry, under the path by which the script knows its directory."""

    def __init__(self, entry: os.DirEntry[str], directory: str) -> None:
        self._entry, self.path = entry, os.path.join(directory, entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class Redirection:
    """Stage files with `hide` and `prepare_file`, then `install` it in each process of the script."""

    def __init__(self, directory: Path, writable_directories: list[str], aliases: dict[str, str]) -> None:
        """Paths below `writable_directories` are not redirected. `aliases` maps prefixes to real ones.

        The first of `writable_directories` receives the list of hidden paths.
        """
        self._root, self._aliases = str(directory / "root"), aliases
        self._writable_prefixes = tuple(map(to_prefix, writable_directories))
        # The real paths that the script no longer sees, with all below them. All processes share the file.
        self._hidden_paths, self._hidden_file, self._hidden_size = (
            set[str](),
            os.path.join(writable_directories[0], "hidden"),
            0,
        )
        self._log: AccessLog | None = None
        _mkdir(self._root)
        Path(self._hidden_file).touch()

    def to_redirected_path(self, real: str) -> str:
        drive, rest = os.path.splitdrive(real)
        return os.path.join(self._root, drive.replace(":", "").strip("\\") or "_", rest.lstrip(os.sep))

    def to_real_path(self, path: Any) -> str:
        path = os.path.abspath(os.fsdecode(path))
        if path.startswith(self._root + os.sep):
            drive, _, rest = path[len(self._root) + 1 :].partition(os.sep)
            return {0: "", 1: f"{drive}:"}.get(len(drive.strip("_")), f"\\\\{drive}") + os.sep + rest
        for alias, real in self._aliases.items():
            is_aliased = to_prefix(path).startswith(to_prefix(alias))
            if is_aliased and not (to_prefix(path).startswith(to_prefix(real)) or self._is_installed(path)):
                return real + path.removeprefix(alias)
        return path

    def to_lower_path(self, path: str) -> str:
        return path

    def _is_installed(self, real: str) -> bool:
        return bool(self._log and self._log.classifier.is_ignored(real))

    def _is_writable(self, real: str) -> bool:
        is_device = real.startswith(("/dev/", "/proc/", "\\\\.\\")) and not real.startswith("/dev/shm/")
        return (
            is_device
            or (real + os.sep).startswith(self._writable_prefixes)
            or bool(SHARED_MEMORY.match(real))
        )

    def _is_hidden(self, real: str) -> bool:
        if _lstat(self._hidden_file).st_size != self._hidden_size:
            with _open(self._hidden_file, "rb") as file:
                file.seek(self._hidden_size)
                *paths, remainder = (content := file.read()).split(b"\0")
            self._hidden_size += len(content) - len(remainder)
            self._hidden_paths.update(map(os.fsdecode, paths))
        return real in self._hidden_paths or not self._hidden_paths.isdisjoint(iterate_parents(real))

    def exists(self, real: str) -> bool:
        return _exists(self.to_redirected_path(real) if self._is_hidden(real) else real)

    def hide(self, real: str, copy_content: bool = False) -> None:
        """From now on only the redirected path counts. It starts as a copy, or else is absent."""
        if self._is_hidden(real):
            return
        self.materialize_directory(os.path.dirname(real))
        if _is_link(redirected := self.to_redirected_path(real)):
            _unlink(redirected)
        with _open(self._hidden_file, "ab") as file:  # first, or `_guard` would refuse the copy
            file.write(os.fsencode(real) + b"\0")
        if copy_content and _exists(real) and not _exists(redirected):
            with suppress(FileNotFoundError):  # a dangling link
                _copy_tree(real, redirected)

    def prepare_file(self, real: str) -> Path:
        """Return where to create the file or directory that the script is to find at `real`."""
        for directory in reversed([path for path in iterate_parents(real) if not _exists(path)]):
            self.hide(directory)
        self.hide(real)
        (redirected := Path(self.to_redirected_path(real))).parent.mkdir(parents=True, exist_ok=True)
        return redirected

    def materialize_directory(self, real: str) -> None:
        """Make its redirected path a directory, with a link to each entry of the real one."""
        if not _exists(real) or self._is_hidden(real):
            return
        if real != (parent := os.path.dirname(real)):
            self.materialize_directory(parent)
        if _is_link(redirected := self.to_redirected_path(real).rstrip(os.sep)):
            _unlink(redirected)
        with suppress(FileExistsError, PermissionError):  # it is done already, or may not be listed
            _mkdir(redirected)
            for entry in _scandir(real) if HAS_LINKS else ():
                if entry.path not in self._hidden_paths:
                    _symlink(entry.path, os.path.join(redirected, entry.name))

    def resolve_path(self, path: Any, flags: int = READ) -> Any:
        """Return the path to give the system in place of `path`, for the `os.open` flags `flags`."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return path
        assert self._log
        with self._log.suspend():
            if self._is_writable(real := self.to_real_path(path)):
                return real
            if flags & (WRITE_FLAGS | os.O_CREAT):
                self.hide(real, copy_content=not flags & os.O_TRUNC or bool(flags & os.O_EXCL))
            return self.locate(real)

    def locate(self, real: str) -> str:
        """Return where the content of `real` is. Native code may have created it, by a relative path."""
        is_redirected = not self._is_writable(real) and (self._is_hidden(real) or not _exists(real))
        return self.to_redirected_path(real) if is_redirected else real

    def install(self, log: AccessLog) -> None:
        """Redirect the file functions of this process."""
        self._log = log

        def redirect(owner: object, name: str, flags: int | Callable[..., int], path_count: int = 1) -> None:
            def call_redirected(original: Wrapper, *args: Any, **kwargs: Any) -> Any:
                if not args or any(key.endswith("dir_fd") and fd is not None for key, fd in kwargs.items()):
                    return original(*args, **kwargs)
                open_flags = flags(*args[1:], **kwargs) if callable(flags) else flags
                paths = [self.resolve_path(path, open_flags) for path in args[:path_count]]
                return original(*paths, *args[path_count:], **kwargs)

            wrap_function(owner, name, call_redirected)

        for owner in (builtins, io):
            redirect(owner, "open", _get_open_flags)
        redirect(os, "open", lambda flags, *_, **__: READ if _is_unnamed_file(flags) else flags)
        for name in ("stat", "lstat", "access"):
            redirect(os, name, READ)
        if not HAS_LINKS:  # there these do not call os.stat
            for name in ("exists", "lexists", "isfile", "isdir"):
                redirect(os.path, name, READ)
        for name in ("remove", "unlink", "rmdir", "chmod", "chown", "utime", "truncate", "setxattr"):
            if hasattr(os, name):
                redirect(os, name, UPDATE)
        for name in ("rename", "replace", "link"):
            redirect(os, name, UPDATE, path_count=2)
        wrap_function(os, "symlink", lambda f, to, at, *a, **k: f(to, self.resolve_path(at, UPDATE), *a, **k))
        wrap_function(os, "mkdir", self._make_directory)
        wrap_function(os, "chdir", self._change_directory)
        wrap_function(os, "scandir", self._list_directory)
        wrap_function(os, "listdir", lambda _, path=".": [entry.name for entry in os.scandir(path)])
        for module_name in ("sqlite3.dbapi2", "sqlite3"):
            run_after_import(module_name, lambda module: wrap_function(module, "connect", self._connect))
        intercept_native_openers(self.resolve_path)
        shutil._rmtree_impl = shutil._rmtree_unsafe  # type: ignore[attr-defined]  # the other uses dir_fd
        sys.addaudithook(self._guard)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_log": None}

    def _make_directory(self, mkdir: Wrapper, path: Any, *args: Any, **kwargs: Any) -> None:
        mkdir(self.resolve_path(path, READ if os.path.lexists(path) else OVERWRITE), *args, **kwargs)

    def _change_directory(self, chdir: Wrapper, path: Any) -> None:
        if (
            isinstance(path, int)
            or self._is_writable(real := self.to_real_path(path))
            or not os.path.isdir(path)
        ):
            chdir(path)
        else:
            self.materialize_directory(real)
            chdir(self.to_redirected_path(real))

    def _connect(self, connect: Wrapper, database: Any, *args: Any, **kwargs: Any) -> Any:
        is_file = not os.fsdecode(database).startswith((":memory:", "file:"))
        return connect(self.resolve_path(database, UPDATE) if is_file else database, *args, **kwargs)

    def _list_directory(self, scandir: Wrapper, path: Any = ".") -> Any:
        if not isinstance(path, str | os.PathLike) or self._is_writable(real := self.to_real_path(path)):
            return scandir(path)
        directory = self.resolve_path(path)
        entries = {entry.name: entry for entry in scandir(directory)}
        if directory == real:
            entries = {name: entry for name, entry in entries.items() if entry.path not in self._hidden_paths}
            if _exists(redirected := self.to_redirected_path(real)) and not _is_link(redirected):
                entries = {entry.name: entry for entry in scandir(redirected)} | entries
        return SortedListing(_Entry(entry, os.fspath(path)) for entry in entries.values())

    def _guard(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Refuse a change that has bypassed the redirected functions. The barrier may be missing."""
        is_open = event == "open"
        if not (arguments[2] & WRITE_FLAGS if is_open else event in ("os.remove", "os.rmdir", "os.rename")):
            return
        path = arguments[0]
        if isinstance(path, int) or "__pycache__" in os.fsdecode(path):
            return
        has_descriptor = not is_open and any(isinstance(fd, int) and fd >= 0 for fd in arguments[1:])
        if self._is_writable(real := self.to_real_path(path)) and not has_descriptor:
            return
        is_redirected = os.path.abspath(os.fsdecode(path)).startswith(to_prefix(self._root))
        if is_open and os.path.isdir(path):  # tempfile opens a directory, with an opener that makes a file
            return
        if has_descriptor or not is_redirected or (is_open and _exists(real) and not self._is_hidden(real)):
            assert self._log
            self._log.add_note("denied", real)
            raise PermissionError(f"a replay may not change {real}")


def _get_open_flags(mode: str = "r", *_: Any, opener: Any = None, **__: Any) -> int:
    """An opener calls `os.open` itself, and may treat the path as a directory."""
    return READ if opener else get_mode_flags(mode) | os.O_EXCL * ("x" in mode)


def _is_unnamed_file(flags: int) -> bool:
    return flags & (mask := getattr(os, "O_TMPFILE", -1)) == mask

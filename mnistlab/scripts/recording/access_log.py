"""The log of a script's file accesses, which all of its processes and the system call monitor share.

Each appends events as JSON lines, and applies the others' events before it adds its own. An access is
recorded before it takes place, so a file is hashed and saved as the script found it.
"""

import hashlib
import json
import os
import stat
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from mnistlab.credentials import CONFIG_SUFFIXES
from mnistlab.scripts.path_classifier import PathClassifier, iterate_parents

MIN_CACHED_DATA_BYTES = 1 << 20  # from this size, a file in a cache is data, such as pretrained weights
MAX_CONFIG_BYTES = 1 << 20
MAX_CONFIG_COUNT = 500  # beyond it they are data, such as one annotation for each image
MAX_PREIMAGE_BYTES = 1 << 30
WRITE_FLAGS = os.O_WRONLY | os.O_RDWR
DIRECTORY = -1  # in place of a file's size


def hash_file(path: str, size: int | None = None, copy: BinaryIO | None = None) -> str:
    """Return the SHA-256 of the first `size` bytes of `path`, or of all. Write these bytes to `copy`."""
    digest, remaining = hashlib.sha256(), float("inf") if size is None else size
    with open(path, "rb", buffering=0) as file:
        while block := file.read(int(min(1 << 16, remaining))):
            digest.update(block)
            remaining -= len(block)
            if copy:
                copy.write(block)
    return digest.hexdigest()


@lru_cache(maxsize=1024)
def _list_ancestors(directory: str) -> tuple[str, ...]:
    return directory, *iterate_parents(directory)


def get_size(path: str) -> int | None:
    """Return the size of a regular file, `DIRECTORY`, or None if `path` is neither."""
    with suppress(OSError, ValueError):
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return DIRECTORY
        return status.st_size if stat.S_ISREG(status.st_mode) else None
    return None


def to_absolute_path(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))


class LogSettings(NamedTuple):
    directory: Path
    classifier: PathClassifier
    to_real_path: Callable[[Any], str] = to_absolute_path  # in a replay, it also undoes any redirection
    locate: Callable[[str], str] = str  # applies that redirection to a real path


class AccessLog:
    """Paths are absolute. `is_relative` tells whether the script gave the path relative to its directory."""

    def __init__(self, settings: LogSettings) -> None:
        directory, self.classifier, self.to_real_path, self._locate = settings
        self.copy_directory = directory / "copies"
        self.reads: dict[str, str | None] = {}  # the digest, or None for a file that the script wrote
        self.writes: dict[str, None] = {}  # an ordered set, with deletions
        self.states: dict[str, int | None] = {}  # what the script first found at a path: see `get_size`
        self.listings: dict[str, list[str]] = {}  # a directory's name ends in a slash
        self.downloads = set[str]()  # written after a network access, and before the first step
        self.relative_paths = set[str]()
        self.notes = defaultdict[str, dict[str, Any]](dict)  # by topic and key, the first value
        self._append_offsets: dict[str, int] = {}
        self._created_directories, self._config_count = set[str](), 0
        self._path, self._offset = directory / "accesses.jsonl", 0
        self._thread = threading.local()
        self.copy_directory.mkdir(exist_ok=True)
        self._open()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._open)

    def _open(self) -> None:
        self._lock = threading.RLock()
        with self.suspend(), suppress(FileNotFoundError):  # a fork after the run has ended
            self._file = open(self._path, "a+b", buffering=0)  # noqa: SIM115

    def close(self) -> None:
        """Later events are dropped. Windows cannot delete the directory before this."""
        self._file.close()

    def finish(self) -> None:
        """Apply every event so far, and have the monitor record no more."""
        os.close(os.open(os.devnull, os.O_RDONLY))  # the monitor answers once it has recorded the last read
        self.add_note("phase", "finished")

    @property
    def is_finished(self) -> bool:
        return "finished" in self.notes["phase"]

    @property
    def is_suspended(self) -> bool:
        return getattr(self._thread, "is_suspended", False)

    @contextmanager
    def suspend(self) -> Iterator[None]:
        """Keep this thread's accesses in the block away from the Python-level hooks."""
        previous, self._thread.is_suspended = self.is_suspended, True
        try:
            yield
        finally:
            self._thread.is_suspended = previous

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """A failure to record, as on a full disk, must not become the script's error."""
        with self._lock, self.suspend(), suppress(OSError, ValueError):
            self.synchronize()
            yield

    def synchronize(self) -> None:
        """Apply the events that any process has appended since the last call."""
        with self._lock, suppress(OSError, ValueError):
            if self._file.seek(0, os.SEEK_END) == self._offset:
                return
            self._file.seek(self._offset)
            content = self._file.read()
            self._offset += (length := content.rfind(b"\n") + 1)
            for line in content[:length].splitlines():
                with suppress(ValueError):
                    self._apply(*json.loads(line))

    def _append(self, *event: Any) -> None:
        length = self._file.write(json.dumps(event).encode() + b"\n")
        if self._file.tell() == self._offset + length:  # no other process has appended meanwhile
            self._offset += length
            self._apply(*event)
        else:
            self.synchronize()

    def _apply(self, event_type: str, key: str, value: Any, is_relative: bool = False) -> None:
        if is_relative:
            self.relative_paths.add(key)
        match event_type:
            case "read":
                self.reads.setdefault(key, value)
                self._config_count += key.endswith(CONFIG_SUFFIXES)
            case "write" | "append" | "create directory":
                if event_type == "append" and key not in self.writes:
                    self._append_offsets[key] = value
                self._created_directories.update([key] * (event_type == "create directory"))
                self.writes[key] = None
                if "network" in self.notes["phase"] and "training" not in self.notes["phase"]:
                    self.downloads.add(key)
            case "state":
                self.states.setdefault(key, value)
            case "list":
                self.listings.setdefault(key, value)
            case topic:
                self.notes[topic].setdefault(key, value)

    def is_written(self, path: str) -> bool:
        """Return whether the script has written `path`, or created a directory that contains it."""
        return path in self.writes or not self._created_directories.isdisjoint(
            _list_ancestors(path.rpartition(os.sep)[0])
        )

    def add_note(self, topic: str, key: str, value: object = None) -> None:
        """Record a fact that is not a file access. The first value of each key is kept."""
        if key not in self.notes[topic]:
            with self._transaction():
                self._append(topic, key, value)

    def record_open(self, path: str, flags: int, is_relative: bool) -> None:
        """Record that `path` is about to be opened with the `os.open` flags `flags`."""
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self.record_read(path, is_relative)
        if flags & WRITE_FLAGS:
            is_possible = flags & os.O_CREAT or os.path.isfile(self._locate(path))
            if is_possible and not (flags & os.O_EXCL and os.path.lexists(self._locate(path))):
                self.record_write(path, is_relative, is_append=not flags & os.O_TRUNC)

    def record_read(self, path: str, is_relative: bool = False) -> None:
        if path in self.reads or self.classifier.is_ignored(path):
            return
        with self._transaction():
            if path in self.reads or (size := get_size(self._locate(path))) in (None, DIRECTORY):
                return
            if size < MIN_CACHED_DATA_BYTES and self.classifier.is_cache(path):
                return
            is_config = path.endswith(CONFIG_SUFFIXES) and self._config_count < MAX_CONFIG_COUNT
            if offset := self._append_offsets.get(path):  # the content before the offset is an input
                digest = self._save_copy(path, offset)
            elif self.is_written(path):
                digest = None
            elif path.endswith(".py") or (is_config and size <= MAX_CONFIG_BYTES):
                digest = self._save_copy(path)
            else:
                digest = hash_file(self._locate(path))
            self._append("read", path, digest, is_relative)

    def record_write(self, path: str, is_relative: bool = False, is_append: bool = False) -> None:
        """With `is_append`, the file keeps its content, so a later read may depend on it."""
        if path in self.writes or self.classifier.is_ignored(path):
            return
        with self._transaction():
            if path in self.writes or (size := get_size(self._locate(path))) == DIRECTORY:
                return
            if size is not None and self.reads.get(path) and size <= MAX_PREIMAGE_BYTES:
                self._save_copy(path)
            offset = size if is_append and not self.is_written(path) else None
            self._append("append" if offset else "write", path, offset, is_relative)

    def record_mkdir(self, path: str, is_relative: bool) -> None:
        if not self.classifier.is_ignored(path):
            with self._transaction():
                if not os.path.lexists(self._locate(path)):
                    self._append("create directory", path, None, is_relative)

    def record_removal(self, path: str, is_relative: bool) -> None:
        """A replay must find something to remove at `path`."""
        with self.suspend():
            if os.path.lexists(self._locate(path)):
                self.record_state(path, is_relative)
                self.record_write(path, is_relative)

    def record_rename(self, source: str, target: str, is_relative: bool) -> None:
        with self._transaction():
            is_directory = os.path.isdir(self._locate(source))
            if not self.is_written(source):
                self.record_read(source, is_relative)
            self.record_removal(source, is_relative)
            if not is_directory:
                self.record_write(target, is_relative)
            elif not self.classifier.is_ignored(target):
                self._append("create directory", target, None, is_relative)

    def record_state(self, path: str, is_relative: bool) -> None:
        """Record what an existence check of `path` finds."""
        if path in self.states or path in self.reads or not self.classifier.is_user_path(path):
            return
        with self._transaction():
            if not self.is_written(path):
                self._append("state", path, get_size(self._locate(path)), is_relative)

    def record_listing(self, path: str, is_relative: bool) -> None:
        if path in self.listings or not self.classifier.is_user_path(path):
            return
        with self._transaction():
            if not self.is_written(path):
                entries = [entry for entry in os.scandir(path) if not self._is_new(path, entry.name)]
                self._append("list", path, [e.name + "/" * e.is_dir() for e in entries], is_relative)

    def _is_new(self, directory: str, name: str) -> bool:
        path = os.path.join(directory, name)
        return path in self.writes and self.states.get(path) is None and not self.reads.get(path)

    def _save_copy(self, path: str, size: int | None = None) -> str:
        """Copy the first `size` bytes of `path`, or all, into `copy_directory` under their digest."""
        temporary_path = self.copy_directory / f"{os.getpid()}.partial"
        with temporary_path.open("wb") as copy:
            digest = hash_file(self._locate(path), size, copy)
        temporary_path.replace(self.copy_directory / digest)
        return digest

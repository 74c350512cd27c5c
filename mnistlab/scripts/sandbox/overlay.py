"""A private copy-on-write view of the whole file system, from a mount namespace and overlayfs (Linux 5.13).

A new root directory is assembled. Each subtree without mount points gets an overlay, whose upper layer is
that subtree's directory in the new root. A directory that contains mount points is rebuilt entry by entry if
the replay needs it, and is mounted read-only otherwise.
"""

import os
import re
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

from mnistlab.files import PACKAGE
from mnistlab.scripts.linux import call_libc
from mnistlab.scripts.path_classifier import iterate_parents, to_prefix

MS_BIND, MS_REC, MS_PRIVATE = 1 << 12, 1 << 14, 1 << 18
MOUNT_SETATTR, AT_FDCWD, AT_RECURSIVE, MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
KERNEL_DIRECTORIES = ("/proc", "/sys", "/dev")
SHARED_MEMORY_DIRECTORY = "/dev/shm"


def _enter_mount_namespace() -> None:
    user_id, group_id = os.getuid(), os.getgid()
    try:
        os.unshare(os.CLONE_NEWNS)  # in a user namespace, root would lose access to other users' files
    except PermissionError:
        os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user_id} {user_id} 1")
        Path("/proc/self/gid_map").write_text(f"{group_id} {group_id} 1")
    call_libc("mount", None, "/", None, MS_REC | MS_PRIVATE, None)


def _list_mount_points() -> list[str]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return [
        os.fsdecode(re.sub(rb"\\(\d{3})", lambda m: bytes([int(m[1], 8)]), line.split()[4])) for line in lines
    ]


def _bind_mount(source: str, target: str, is_writable: bool) -> None:
    if os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
    else:
        Path(target).touch()
    call_libc("mount", source, target, None, MS_BIND | MS_REC, None)
    if not is_writable:
        attributes = struct.pack("4Q", MOUNT_ATTR_RDONLY, 0, 0, 0)
        call_libc("syscall", MOUNT_SETATTR, AT_FDCWD, target, AT_RECURSIVE, attributes, len(attributes))


class OverlayView:
    """Stage files with `hide` and `prepare_file`, then `enter` it. Any step may raise OSError."""

    def __init__(self, directory: Path, real_directory: str, working_directory: str) -> None:
        """The view shows the content of `real_directory` at the path `working_directory`."""
        _enter_mount_namespace()
        self._directory, self._root = directory, str(directory / "root")
        self._real_directory, self.working_directory = real_directory, os.path.realpath(working_directory)
        self._is_relocated = self.working_directory != real_directory
        self._relocated_upper = str(directory / "relocated")
        self._hidden_uppers, self._work_numbers = set[str](), count()
        self._mount_parents = {parent for path in _list_mount_points() for parent in iterate_parents(path)}
        for path in (self._root + self.working_directory, self._relocated_upper):
            os.makedirs(path)

    def to_lower_path(self, path: str) -> str:
        """Return the real path that the view shows at `path`."""
        if to_prefix(path).startswith(to_prefix(self.working_directory)):
            return self._real_directory + path.removeprefix(self.working_directory)
        return path

    def _to_upper_path(self, path: str) -> str:
        directory, name = os.path.split(self.to_lower_path(path))
        resolved = os.path.join(os.path.realpath(directory), name)
        if self._is_relocated and to_prefix(resolved).startswith(to_prefix(self._real_directory)):
            return self._relocated_upper + resolved.removeprefix(self._real_directory)
        return self._root + resolved

    def exists(self, path: str) -> bool:
        upper = self._to_upper_path(path)
        is_hidden = not self._hidden_uppers.isdisjoint((upper, *iterate_parents(upper)))
        return os.path.lexists(upper) or (not is_hidden and os.path.lexists(self.to_lower_path(path)))

    def hide(self, path: str) -> None:
        if self.exists(path):
            os.makedirs(os.path.dirname(upper := self._to_upper_path(path)), exist_ok=True)
            self._hidden_uppers.add(upper)

    def prepare_file(self, path: str) -> Path:
        """Return where to create the file or directory that the view is to show at `path`."""
        os.makedirs(os.path.dirname(upper := self._to_upper_path(path)), exist_ok=True)
        return Path(upper)

    def enter(self, used_directories: Iterable[str], writable_directories: Iterable[str]) -> None:
        """Change this process's root. Only writes below `writable_directories` reach the real files.

        Each of `used_directories` is created in the upper layer, as the kernel would not copy up a directory
        that belongs to another user.
        """
        for path in filter(self.exists, used_directories):
            if os.path.isdir(self.to_lower_path(path)) and not path.startswith(("/proc", "/sys")):
                self.prepare_file(os.path.join(path, "_"))
        shared_memory = self._root + SHARED_MEMORY_DIRECTORY
        staged_memory = str(self._directory / "shm")
        os.rename(shared_memory, staged_memory) if os.path.isdir(shared_memory) else os.mkdir(staged_memory)
        self._hidden_uppers = {path.replace(shared_memory, staged_memory) for path in self._hidden_uppers}
        self._mount_entries("/")
        if os.path.isdir(SHARED_MEMORY_DIRECTORY):
            self._mount_overlay(SHARED_MEMORY_DIRECTORY, staged_memory, shared_memory)
        if self._is_relocated:
            self._mount_overlay(
                self._real_directory, self._relocated_upper, self._root + self.working_directory
            )
            for path in sorted({sys.prefix, sys.base_prefix, str(PACKAGE)}):  # which that mount would hide
                if path.startswith(to_prefix(self.working_directory)):
                    _bind_mount(path, self._root + path, is_writable=False)
        for path in writable_directories:
            _bind_mount(path, self._root + path, is_writable=True)
        os.chroot(self._root)
        os.chdir(self.working_directory)

    def _mount_entries(self, directory: str) -> None:
        names = set(os.listdir(self._root + directory))
        with suppress(PermissionError):
            names.update(os.listdir(directory))
        for path in sorted(os.path.join(directory, name) for name in names):
            target = self._root + path
            is_staged = os.path.lexists(target)
            if target in self._hidden_uppers or not os.path.lexists(path) or os.path.isfile(target):
                continue
            if os.path.islink(path):
                os.symlink(os.readlink(path), target)
            elif path in KERNEL_DIRECTORIES:
                _bind_mount(path, target, is_writable=True)
            elif path in self._mount_parents and is_staged:
                self._mount_entries(path)
            elif path in self._mount_parents or not os.path.isdir(path):
                _bind_mount(path, target, is_writable=False)
            elif is_staged:
                self._mount_overlay(path, target, target)
            else:
                with suppress(OSError):  # the directory is not the user's, or overlayfs cannot read its type
                    os.mkdir(target)
                    self._mount_overlay(path, target, target)
                    continue
                _bind_mount(path, target, is_writable=False)

    def _mount_overlay(self, lower: str, upper: str, target: str) -> None:
        for path in self._hidden_uppers:
            if path.startswith(to_prefix(upper)) and self._hidden_uppers.isdisjoint(iterate_parents(path)):
                if os.path.isdir(path):
                    os.setxattr(path, "user.overlay.opaque", b"y")
                elif not os.path.lexists(path):
                    os.mknod(path, stat.S_IFCHR)  # overlayfs's whiteout
        (work := self._directory / f"work-{next(self._work_numbers)}").mkdir()
        with ExitStack() as stack:
            options = ["userxattr"]
            for name, layer in (("lowerdir", lower), ("upperdir", upper), ("workdir", work)):
                stack.callback(os.close, descriptor := os.open(layer, os.O_PATH))
                options.append(f"{name}=/proc/self/fd/{descriptor}")  # a path may contain a comma
            call_libc("mount", "overlay", target, "overlay", 0, ",".join(options))

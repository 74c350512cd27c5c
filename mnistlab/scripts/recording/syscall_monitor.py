"""Recording the file accesses of native code and other programs, through Linux's seccomp notifications.

A filter, which every child process inherits, suspends each system call that opens or changes a path. A
separate process records the access, and lets the call continue. This needs Linux 5.5 and no privileges.
"""

import ctypes
import errno
import os
import pickle
import platform
import select
import shutil
import signal
import socket
import struct
import sys
from contextlib import suppress
from typing import NamedTuple

from mnistlab.processes import DETACHED, Worker, WorkerEnded
from mnistlab.scripts.linux import PR_SET_NO_NEW_PRIVS, call_libc, read_process_memory
from mnistlab.scripts.path_classifier import SHARED_MEMORY
from mnistlab.scripts.recording.access_log import WRITE_FLAGS, AccessLog, LogSettings


class Syscall(NamedTuple):
    numbers: tuple[int | None, int | None]  # on x86-64 and on ARM64
    action: str
    # A letter for each argument: d a descriptor, p a path below it, e an empty path, f flags, h open_how.
    arguments: str


class Call(NamedTuple):
    action: str
    paths: list[str]  # absolute
    flags: int
    is_relative: bool  # whether the last path was given relative to the working directory
    is_change: bool


OPENAT = Syscall((257, 56), "open", "dpf")
FILE_SYSCALLS = (
    OPENAT,
    Syscall((2, None), "open", "pf"),
    Syscall((85, None), "write", "p"),  # creat
    Syscall((437, 437), "open", "dph"),  # openat2
    Syscall((76, 45), "write", "p"),  # truncate
    Syscall((82, None), "rename", "pp"),
    Syscall((264, 38), "rename", "dpdp"),
    Syscall((316, 276), "rename", "dpdp"),
    Syscall((83, None), "mkdir", "p"),
    Syscall((258, 34), "mkdir", "dp"),
    Syscall((84, None), "remove", "p"),  # rmdir
    Syscall((87, None), "remove", "p"),  # unlink
    Syscall((263, 35), "remove", "dp"),
    Syscall((86, None), "link", "-p"),
    Syscall((265, 37), "link", "--dp"),
    Syscall((88, None), "link", "-p"),  # symlink
    Syscall((266, 36), "link", "-dp"),
)
# Landlock does not restrict these: the families of chmod, chown, utime and setxattr.
METADATA_SYSCALLS = (
    *(
        Syscall(pair, "metadata", "p")
        for pair in ((90, None), (92, None), (94, None), (132, None), (235, None))
    ),
    *(Syscall(pair, "metadata", "p") for pair in ((188, 5), (189, 6), (197, 14), (198, 15))),
    *(Syscall(pair, "metadata", "dp") for pair in ((268, 53), (452, 452), (260, 54), (280, 88))),
    *(Syscall(pair, "metadata", "de") for pair in ((91, 52), (93, 55), (190, 7), (199, 16))),
)
# For each machine: its index in `Syscall.numbers`, its AUDIT_ARCH, and the number of seccomp.
ARCHITECTURES = {"x86_64": (0, 0xC000003E, 317), "aarch64": (1, 0xC00000B7, 277)}

BPF_LOAD, BPF_JUMP_IF_EQUAL, BPF_JUMP_IF_ANY_BIT, BPF_RETURN = 0x20, 0x15, 0x45, 0x06
RETURN_ALLOW, RETURN_NOTIFY = 0x7FFF0000, 0x7FC00000
SET_MODE_FILTER, SPEC_ALLOW, NEW_LISTENER, WAIT_KILLABLE_RECV = 1, 4, 8, 32
IOCTL_RECEIVE, IOCTL_SEND, IOCTL_SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
CONTINUE = SYNC_WAKE_UP = 1
NOTIFICATION, RESPONSE = struct.Struct("=QIIiIQ6Q"), struct.Struct("=QqiI")
# A flag of openat that Linux ignores. It lets a read pass that Python has recorded, which is much faster.
ALREADY_RECORDED = 1 << 29
AT_FDCWD, PR_SET_PTRACER = -100, 0x59616D61


def allow_monitor(process_id: int) -> None:
    """Let the monitor read this process's memory, which Yama allows only to an ancestor by default."""
    with suppress(OSError):  # the kernel has no Yama
        call_libc("prctl", PR_SET_PTRACER, process_id, 0, 0, 0)


def _get_syscalls(deny_writes: bool) -> dict[int, Syscall]:
    index = ARCHITECTURES[platform.machine()][0]
    syscalls = (*FILE_SYSCALLS, *METADATA_SYSCALLS * deny_writes)
    return {number: syscall for syscall in syscalls if (number := syscall.numbers[index]) is not None}


def _install_filter(deny_writes: bool) -> int:
    """Install the filter in this thread, and return the descriptor on which notifications arrive."""
    index, audit_architecture, seccomp_number = ARCHITECTURES[platform.machine()]
    numbers = [number for number in _get_syscalls(deny_writes) if number != OPENAT.numbers[index]]
    count = len(numbers)
    # Each instruction is an opcode, the jump offsets if true and if false, and an operand.
    program = [
        (BPF_LOAD, 0, 0, 4),  # the architecture
        (BPF_JUMP_IF_EQUAL, 0, count + 4, audit_architecture),
        (BPF_LOAD, 0, 0, 0),  # the system call's number
        *((BPF_JUMP_IF_EQUAL, count - i + 3, 0, number) for i, number in enumerate(numbers)),
        (BPF_JUMP_IF_EQUAL, 0, 2, OPENAT.numbers[index]),
        (BPF_LOAD, 0, 0, 32),  # openat's flags
        (BPF_JUMP_IF_ANY_BIT, 0, 1, os.O_DIRECTORY | ALREADY_RECORDED),
        (BPF_RETURN, 0, 0, RETURN_ALLOW),
        (BPF_RETURN, 0, 0, RETURN_NOTIFY),
    ]
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in program))
    header = struct.pack("HP", len(program), ctypes.addressof(instructions))
    call_libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    flags = NEW_LISTENER | SPEC_ALLOW
    with suppress(OSError):  # from Linux 5.19, a signal does not interrupt a call that is being recorded
        return call_libc("syscall", seccomp_number, SET_MODE_FILTER, flags | WAIT_KILLABLE_RECV, header)
    return call_libc("syscall", seccomp_number, SET_MODE_FILTER, flags, header)


class MonitorProcess:
    """The script's handle on the monitor. Create it early, so that its start overlaps other work."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        release = tuple(int(part) for part in platform.release().split(".")[:2] if part.isdigit())
        if sys.platform == "linux" and platform.machine() in ARCHITECTURES and release >= (5, 5):
            self._socket, remote = socket.socketpair()
            with remote, open(os.devnull, "wb") as null:
                self._worker = Worker(__name__, stdin=remote, stderr=null, **DETACHED)

    def attach(self, settings: LogSettings, writable_prefixes: tuple[str, ...] | None = None) -> int | None:
        """Monitor this thread and all that it starts. Return the monitor's id, or None if it cannot.

        If `writable_prefixes` are given, a change to any other path is denied.
        """
        if not self._worker:
            return None
        allow_monitor(process_id := self._worker.process.pid)
        with self._socket, suppress(OSError, WorkerEnded):
            self._socket.sendall(pickle.dumps((settings, writable_prefixes, id(self))))
            if self._worker.answer():
                listener = _install_filter(writable_prefixes is not None)
                socket.send_fds(self._socket, [b"\0"], [listener])
                os.close(listener)
                return process_id
        return None


class _Monitor:
    def __init__(self, settings: LogSettings, writable_prefixes: tuple[str, ...] | None) -> None:
        self._log, self._writable_prefixes = AccessLog(settings), writable_prefixes
        self._syscalls = _get_syscalls(writable_prefixes is not None)

    def serve(self, listener: int) -> None:
        """Answer notifications until no process has the filter. Without an answer, their calls would fail."""
        import fcntl

        with suppress(OSError):  # Linux 6.6 can switch to this process without a trip through the scheduler
            fcntl.ioctl(listener, IOCTL_SET_FLAGS, SYNC_WAKE_UP)
        (poller := select.poll()).register(listener, select.POLLIN)
        while poller.poll()[0][1] & select.POLLIN:
            try:
                fcntl.ioctl(listener, IOCTL_RECEIVE, buffer := bytearray(NOTIFICATION.size))
            except OSError:  # the caller has been killed or interrupted
                continue
            identifier, process_id, _, number, _, _, *arguments = NOTIFICATION.unpack(buffer)
            call, is_allowed = None, True
            with suppress(Exception):  # an invalid argument, which the kernel will report to the caller
                call = self._decode_call(process_id, self._syscalls[number], arguments)
                is_allowed = not call.is_change or self._record_change(call)
            response = (0, CONTINUE) if is_allowed else (-errno.EACCES, 0)
            with suppress(Exception):
                fcntl.ioctl(listener, IOCTL_SEND, RESPONSE.pack(identifier, 0, *response))
                # The caller reads while the file is hashed. A change would wait for the next iteration.
                if call and not (call.is_change or call.flags & os.O_PATH or self._log.is_finished):
                    self._log.record_read(self._log.to_real_path(call.paths[0]), call.is_relative)

    def _decode_call(self, process_id: int, syscall: Syscall, arguments: list[int]) -> Call:
        paths, flags, descriptor, is_relative = [], 0, AT_FDCWD, False
        for letter, value in zip(syscall.arguments, arguments, strict=False):
            if letter == "d":
                descriptor = ctypes.c_int(value).value
            elif letter == "f":
                flags = value
            elif letter == "h":
                flags = int.from_bytes(self._read_memory(process_id, value)[:8], sys.byteorder)
            elif letter in "pe":
                path = (
                    os.fsdecode(self._read_memory(process_id, value).partition(b"\0")[0])
                    if letter == "p" and value
                    else ""
                )
                is_relative = path[:1] != "/" and descriptor == AT_FDCWD
                if path[:1] != "/":
                    link = "cwd" if descriptor == AT_FDCWD else f"fd/{descriptor}"
                    path = f"{os.readlink(f'/proc/{process_id}/{link}').rstrip('/')}/{path}"
                paths.append(os.path.normpath(path.replace("/proc/self/", f"/proc/{process_id}/")))
        is_change = syscall.action != "open" or bool(flags & (WRITE_FLAGS | os.O_CREAT | os.O_TRUNC))
        return Call(syscall.action, paths, flags, is_relative, is_change)

    def _read_memory(self, process_id: int, address: int) -> bytes:
        try:
            return read_process_memory(process_id, address)
        except PermissionError:  # Yama hides a program that has not called `allow_monitor`
            self._log.add_note("phase", "unobserved process")
            raise

    def _record_change(self, call: Call) -> bool:
        """Record a call that may change a file, and return whether it may continue."""
        log, action = self._log, call.action
        if denied_path := self._find_denied_path(action, call.paths):
            exists = os.path.lexists(denied_path)
            if action == "mkdir" if exists else action in ("remove", "metadata"):
                return True  # it fails by itself, with the error that the caller expects
            log.add_note("denied", denied_path)
            return False
        real_paths = [*map(log.to_real_path, call.paths)]
        match not log.is_finished and action:
            case "open":
                log.record_open(real_paths[0], call.flags, call.is_relative)
            case "write" | "link":
                log.record_write(real_paths[0], call.is_relative)
            case "mkdir":
                log.record_mkdir(real_paths[0], call.is_relative)
            case "remove":
                log.record_removal(real_paths[0], call.is_relative)
            case "rename":
                log.record_rename(real_paths[0], real_paths[1], call.is_relative)
        return True

    def _find_denied_path(self, action: str, paths: list[str]) -> str | None:
        if (prefixes := self._writable_prefixes) is None:
            return None
        for path in paths:
            directory, name = os.path.split(path)
            follows_link = action in ("open", "write", "metadata")
            target = (
                os.path.realpath(path) if follows_link else os.path.join(os.path.realpath(directory), name)
            )
            is_device = target.startswith(("/dev/", "/proc/")) and not target.startswith("/dev/shm/")
            if not (is_device or (target + "/").startswith(prefixes) or SHARED_MEMORY.match(target)):
                return target
        return None


def main() -> None:
    # A scheduler signals every process of a job, and the script may then still have a checkpoint to write.
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGTSTP"):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    connection = socket.socket(fileno=0)
    with suppress(EOFError, OSError, IndexError):  # the script's process has ended, or has no filter
        settings, writable_prefixes, probe_address = pickle.load(connection.makefile("rb"))
        monitor = _Monitor(settings, writable_prefixes)
        read_process_memory(os.getppid(), probe_address)
        print('["done", true]', flush=True)
        monitor.serve(socket.recv_fds(connection, 1, 1)[1][0])
        # A script that was killed has left its copies there, which are not redacted yet.
        shutil.rmtree(settings.directory, ignore_errors=True)

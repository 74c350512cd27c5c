"""Calling the Linux system calls that the standard library does not wrap."""

import ctypes
import os
import struct
from functools import cache

PR_SET_NO_NEW_PRIVS = 38
PATH_MAX = 4096


@cache
def _load_libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call_libc(name: str, *arguments: int | str | bytes | None) -> int:
    """Call the C function `name` and return its result. Raise `OSError` if that is negative."""
    converted = [
        ctypes.c_long(value) if isinstance(value, int) else value and os.fsencode(value)
        for value in arguments
    ]
    if (result := getattr(_load_libc(), name)(*converted)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return int(result)


def read_process_memory(process_id: int, address: int) -> bytes:
    """Return the `PATH_MAX` bytes at `address` in another process, or as many of them as are mapped."""
    buffer, first_length = ctypes.create_string_buffer(PATH_MAX), PATH_MAX - address % PATH_MAX
    local = struct.pack("PN", ctypes.addressof(buffer), PATH_MAX)
    remote = struct.pack("PNPN", address, first_length, address + first_length, PATH_MAX - first_length)
    length = call_libc("process_vm_readv", process_id, local, 1, remote, 2, 0)
    return buffer.raw[:length]

"""The write barrier: the operating system denies this process and its children any write outside a list."""

import ctypes
import json
import os
import struct
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mnistlab.scripts.linux import PR_SET_NO_NEW_PRIVS, call_libc

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
WRITE_FILE, CHANGE_ENTRIES, REFER, TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
TOKEN_ADJUST_DEFAULT, TOKEN_INTEGRITY_LEVEL, SE_GROUP_INTEGRITY = 0x80, 25, 0x20
LOW_INTEGRITY_SID = struct.pack("<BB6sI", 1, 1, b"\0\0\0\0\0\x10", 4096)  # S-1-16-4096


def _apply_landlock(writable_directories: Sequence[str]) -> None:
    version = call_libc("syscall", CREATE_RULESET, None, 0, 1)
    file_access = WRITE_FILE | TRUNCATE * (version >= 3)
    full_access = file_access | CHANGE_ENTRIES | REFER * (version >= 2)
    ruleset = call_libc("syscall", CREATE_RULESET, struct.pack("Q", full_access), 8, 0)
    rules = dict.fromkeys(("/dev", "/proc"), file_access)
    rules |= dict.fromkeys((*writable_directories, "/dev/shm"), full_access)  # semaphores are files there
    for path in filter(os.path.isdir, rules):
        descriptor = os.open(path, os.O_PATH)
        call_libc("syscall", ADD_RULE, ruleset, 1, struct.pack("=Qi", rules[path], descriptor), 0)
        os.close(descriptor)
    call_libc("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    call_libc("syscall", RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _apply_seatbelt(writable_directories: Sequence[str]) -> None:
    paths = (json.dumps(path, ensure_ascii=False) for path in (*writable_directories, "/dev"))
    rules = " ".join(f"(subpath {path})" for path in paths)
    call_libc(
        "sandbox_init",
        f"(version 1) (allow default) (deny file-write*) (allow file-write* {rules})",
        0,
        bytes(8),
    )


def _apply_low_integrity(writable_directories: Sequence[str]) -> None:
    advapi32 = ctypes.windll.advapi32  # type: ignore[attr-defined]
    for path in writable_directories:
        subprocess.run(["icacls", path, "/setintegritylevel", "(OI)(CI)low"], capture_output=True, check=True)
    token, sid = ctypes.c_void_p(), ctypes.create_string_buffer(LOW_INTEGRITY_SID)
    advapi32.OpenProcessToken(ctypes.c_void_p(-1), TOKEN_ADJUST_DEFAULT, ctypes.byref(token))
    label = struct.pack("PI4x", ctypes.addressof(sid), SE_GROUP_INTEGRITY)
    advapi32.SetTokenInformation(token, TOKEN_INTEGRITY_LEVEL, label, len(label) + len(LOW_INTEGRITY_SID))


def apply_write_barrier(writable_directories: Sequence[str], probe_path: Path) -> bool:
    """Apply the system's barrier, and return whether it denies the creation of `probe_path`."""
    apply = {"darwin": _apply_seatbelt, "win32": _apply_low_integrity}.get(sys.platform, _apply_landlock)
    with suppress(OSError, AttributeError, subprocess.CalledProcessError):
        apply(writable_directories)
    try:
        probe_path.touch()
    except PermissionError:
        return True
    return False

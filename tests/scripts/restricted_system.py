"""Run a command as on a Linux system that lacks some features: python restricted_system.py A,B COMMAND...

A seccomp filter fails their system calls, as Docker's default profile does for namespaces. With `root` among
the features, the command runs as the user nobody.
"""

import ctypes
import errno
import os
import platform
import site
import struct
import sys
from pathlib import Path

IS_ARM = platform.machine() == "aarch64"
SYSCALLS = {"namespaces": 97 if IS_ARM else 272, "landlock": 444, "monitor": 277 if IS_ARM else 317}
NOBODY = 65534


def deny_syscalls(numbers):
    program = [(0x20, 0, 0, 0)]
    for number in numbers:
        program += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | errno.EPERM)]
    program.append((0x06, 0, 0, 0x7FFF0000))
    instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in program))
    header = struct.pack("HP", len(program), ctypes.addressof(instructions))
    libc = ctypes.CDLL(None)
    assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, header, 0, 0) == 0


if __name__ == "__main__":
    features = sys.argv[1].split(",")
    if "root" in features and os.getuid() == 0:
        # The interpreter may be linked through root's home directory.
        os.environ["PYTHONPATH"] += os.pathsep.join(
            ["", *site.getsitepackages(), str(Path(__file__).parents[2])]
        )
        sys.argv[2] = os.path.realpath(sys.argv[2])
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    deny_syscalls([SYSCALLS[name] for name in features if name in SYSCALLS])
    os.execv(sys.argv[2], sys.argv[2:])

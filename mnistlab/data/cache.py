"""The cache folder: where it is, who may use it, what in it is mnistlab's, and when that is stale."""

import getpass
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from mnistlab.errors import InputError, MnistlabError

LAYOUT_VERSION = 1  # raise it when the same source would give another entry
SUFFIX = ".mnistlab"
# An entry or its lock or scratch folder, or an exported model or its draft.
OURS = re.compile(r"(\.[0-9a-f]{8}\.)?(?P<entry>[\w-]+-[0-9a-f]{16}\.mnistlab)(\.lock|\.onnx|\.[a-z]+-\w+)?")
CLOCK_TICK_NS = 20_000_000  # file times lag the clock by up to about this much
MOVE_IT = "Set MNISTLAB_CACHE to a folder of your own that has room."


def cache_root() -> Path:
    """The cache folder, created if need be. It is refused if another user could plant data in it."""
    chosen = os.environ.get("MNISTLAB_CACHE")
    user = os.getuid() if hasattr(os, "getuid") else None  # Windows gives each user a private temp folder
    default = Path(tempfile.gettempdir(), f"mnistlab-{getpass.getuser() if user is None else user}")
    root = Path(chosen).expanduser().absolute() if chosen else default
    try:
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"the data cache {root} cannot be created: {error.strerror}\n{MOVE_IT}") from error
    if user is not None:
        if {root.lstat().st_uid, root.stat().st_uid} != {user}:
            raise InputError(f"the data cache {root} belongs to another user\n{MOVE_IT}")
        if not chosen:
            root.chmod(0o700)
        elif root.stat().st_mode & stat.S_IWOTH:
            raise InputError(f"any user can write to the data cache {root}\n{MOVE_IT}")
    return root


def entry_path(name: str, *identity: object) -> Path:
    """Where the dataset that `identity` describes is cached. The name is there for people."""
    key = hashlib.sha256(ascii((LAYOUT_VERSION, name, *identity)).encode()).hexdigest()[:16]
    label = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:40] or "_"
    return cache_root() / f"{label}-{key}{SUFFIX}"


def stamp(sources: Iterable[str], read_since_ns: int | None = None) -> str | None:
    """A hash of each file's size and times and of each folder's listing.

    None if a source is gone, or was written after reading began: what was read may be out of date already.
    """
    now = time.time_ns()
    unsettled = range(read_since_ns - CLOCK_TICK_NS, now) if read_since_ns else range(0)
    state = xxhash.xxh3_128()
    try:
        for source in sources:
            status = os.stat(source)  # noqa: PTH116 - a Path for each image would double the time
            if stat.S_ISDIR(status.st_mode):
                state.update(ascii(sorted(os.listdir(source))).encode())  # noqa: PTH208
            elif status.st_mtime_ns in unsettled:
                return None
            else:
                state.update(b"%d %d %d\n" % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except OSError:
        return None
    return state.hexdigest()


def entries() -> list[Path]:
    return sorted(path for path in cache_root().iterdir() if _entry_of(path) == path)


@contextmanager
def writing(entry: Path) -> Iterator[None]:
    """Be the one process that changes `entry`."""
    from filelock import FileLock

    try:
        with FileLock(f"{entry}.lock"):
            yield
    except OSError as error:
        raise MnistlabError(f"cannot write to the data cache {entry.parent}: {error}\n{MOVE_IT}") from error


def scratch_folder(entry: Path) -> tempfile.TemporaryDirectory[str]:
    """Beside `entry`, and named so that `clean` knows one that a killed process has left."""
    return tempfile.TemporaryDirectory(prefix=f"{entry.name}.scratch-", dir=entry.parent)


def clean() -> int:
    """Delete what mnistlab wrote, and nothing else. Returns the bytes freed."""
    freed = 0
    for path in sorted(cache_root().iterdir()):
        if entry := _entry_of(path):
            with writing(entry):  # waits for a download in progress
                if path.is_dir():
                    freed += sum(file.stat().st_size for file in path.iterdir())
                    shutil.rmtree(path)
                elif path.exists() and path.suffix != ".lock":
                    freed += path.stat().st_size
                    path.unlink()
            Path(f"{entry}.lock").unlink(missing_ok=True)
    return freed


def _entry_of(path: Path) -> Path | None:
    ours = OURS.fullmatch(path.name)
    return path.with_name(ours["entry"]) if ours and not path.is_symlink() else None

"""Finding the files that ship with mnistlab, and writing files whole or not at all."""

import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mnistlab.errors import InputError

PACKAGE = Path(__file__).parent


def shipped(name: str) -> Path:
    """A top-level file or folder: a wheel holds it in the package, a checkout beside it."""
    inside = PACKAGE / name
    return inside if inside.exists() else PACKAGE.parent / name


def patiently[T](action: Callable[[], T]) -> T:
    """Windows refuses to replace a file that is being read, and to read one that is being replaced."""
    if os.name != "nt":
        return action()
    import tenacity

    refused, wait = tenacity.retry_if_exception_type(PermissionError), tenacity.wait_random(0, 0.05)
    return tenacity.Retrying(retry=refused, wait=wait, stop=tenacity.stop_after_delay(10), reraise=True)(
        action
    )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` once the block ends without an error."""
    draft = path.with_name(f".{secrets.token_hex(4)}.{path.name}")
    try:
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        patiently(lambda: draft.replace(path))
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(folder: Path) -> None:
    """Those that a kill in the middle of `replacing` has left."""
    for draft in folder.glob(f"**/.{'[0-9a-f]' * 8}.*"):
        draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def require_writable(path: Path) -> None:
    """To be asked before the long work whose result the file is to hold."""
    if not path.parent.is_dir():
        raise InputError(f"{path} cannot be written: its folder does not exist")
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{path} cannot be written\nName a file in a folder that you can write to")


def require_format(document: Any, known: int, path: object) -> None:
    version = document.get("format") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} was not written by mnistlab: it has no format version")
    if version > known:
        raise InputError(
            f"{path} has format {version}, and this mnistlab reads up to {known}\nUpgrade mnistlab"
        )

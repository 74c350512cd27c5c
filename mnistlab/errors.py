"""Failures that users are meant to read. Each names the thing, the cause and the next step."""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# How those say so that raise no MemoryError: torch's allocators, C++, mmap, the loader, threads and Rust.
NO_MEMORY = re.compile(
    r"can(no|')t allocate memory|not enough memory|out of memory|bad_alloc|failed to map segment"
    r"|can't start new thread|PyObject pointer is null",
    re.IGNORECASE,
)


class MnistlabError(Exception):
    """A failure that needs no traceback."""

    exit_status = 3


class InputError(MnistlabError):
    """Bad usage, or input that cannot be used."""

    exit_status = 2


def unknown(kind: str, name: str, choices: Iterable[str]) -> InputError:
    """The error for a mistyped name, with the nearest valid one."""
    valid = sorted(choices)
    nearest = get_close_matches(name.lower(), valid, n=1)
    advice = f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(valid)}"
    return InputError(f"unknown {kind} '{name}'\n{advice}")


class Interrupted(MnistlabError):
    """A signal stopped the work."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal


class OutOfMemory(MnistlabError):
    def __init__(self, detail: str = "") -> None:
        super().__init__(
            f"there is not enough memory{detail and f': {detail}'}\n"
            "Free some, or lower the batch size (-b), trainer.eval_batch_size, the image size or the model's"
        )
        self.detail = detail

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return OutOfMemory, (self.detail,)


@contextmanager
def advice_on_memory() -> Iterator[None]:
    """Raise OutOfMemory for a lack of memory, whichever library met it and whatever was blamed since."""
    try:
        yield
    except OutOfMemory, Interrupted, KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # a Rust panic is no Exception
        chain = [error]
        while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
            chain.append(earlier)
        if not (cause := next(filter(_is_lack_of_memory, chain), None)):
            raise
        size = re.search(r"allocate (\d+(?:\.\d+)?)\.? (bytes|[KMGTPE]iB)", str(cause))
        raise OutOfMemory(f"another {size[1]} {size[2]} could not be had" if size else "") from error


def _is_lack_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:
        return error.errno == errno.ENOMEM
    quotes_users = isinstance(error, MnistlabError | ValueError | LookupError)
    return isinstance(error, MemoryError) or bool(not quotes_users and NO_MEMORY.search(str(error)))

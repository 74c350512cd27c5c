"""What the names of files, folders and classes mean, and the order that they come in."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path

from mnistlab.errors import InputError

SPLIT_SPELLINGS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "t10k", "eval", "evaluation"], "test"),
}
RUN_TOGETHER = re.compile(
    rf"(?:public|private)?({'|'.join(SPLIT_SPELLINGS)})(?:set|data|images|imgs|labels)?"
)
NUMBER = re.compile(r"[0-9]{1,100}")


def split_named_in(name: str) -> str | None:
    """The one split that a name such as `Training`, `set-test` or `mnist_train.csv` speaks of."""
    words = re.split(r"[^a-z0-9]+", name.lower())
    named = {SPLIT_SPELLINGS[word] for word in words if word in SPLIT_SPELLINGS}
    return named.pop() if len(named) == 1 else None


def words_in(name: str) -> list[str]:
    """In lower case. Numbers and changes of case part them too: `trainImages2` has three."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\W\d_]+", name)]


def split_of(name: str) -> str | None:
    """As `split_named_in`, and also for names that run words together: `test1`, `PublicTest`, `trainset`."""
    named = {match[1] for match in map(RUN_TOGETHER.fullmatch, words_in(name)) if match}
    return split_named_in(name) or split_named_in(" ".join(named))


def by_split(paths: Iterable[Path]) -> dict[str, Path]:
    """Those of `paths` whose names speak of a split."""
    found: dict[str, Path] = {}
    for path in sorted(paths):
        if (split := split_named_in(path.name)) and found.setdefault(split, path) != path:
            raise InputError(
                f"{found[split]} and {path} are both named as the {split} split\nMove or rename one of them."
            )
    return found


def some_of(names: Sequence[str], most: int) -> str:
    shown = ", ".join(name if len(name) <= 80 else f"{name[:77]}..." for name in names[:most])
    return f"{shown} and {len(names) - most:,} more" if len(names) > most else shown


def normalised(name: str) -> str:
    """One spelling of accents: macOS stores them decomposed, other systems composed."""
    return unicodedata.normalize("NFC", name)


def lookalikes(classes: Iterable[str]) -> tuple[str, str] | None:
    """Two names that are likely one class typed in two ways. Single letters, such as a and A, are not."""
    seen: dict[str, str] = {}
    for name in classes:
        plain = unicodedata.normalize("NFKC", name).casefold().strip().removesuffix(".")
        if len(plain) > 1 and seen.setdefault(plain, name) != name:
            return seen[plain], name
    return None


def storable(name: str) -> str:
    """A file's name may hold bytes that are not text, and so fit in no receipt. They become escapes."""
    return name.encode(errors="backslashreplace").decode()


def natural_order(name: str) -> str:
    """A sort key that puts `2` before `10` and ignores letter case. The order is a stored format.

    It is one string, since a list for each file of a large folder keeps the garbage collector busy.
    After a NUL comes what ends the name, then a number by its length, then a NUL of the name's own.
    """
    name = normalised(name)
    folded = name.casefold().replace("\0", "\0\uffff")
    return f"{NUMBER.sub(_by_length, folded)}\0\0{name}"


def _by_length(number: re.Match[str]) -> str:
    digits = number[0].lstrip("0")
    return f"\0{chr(1 + len(digits))}{digits}"

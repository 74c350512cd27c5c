"""What a table's columns and cells mean: numbers, labels and splits."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

from mnistlab.data.names import some_of, split_of, words_in
from mnistlab.errors import InputError

LARGEST_NUMBER = 2**53
LABEL_NAMES = ("label", "labels", "class", "target", "y", "digit", "category", "character")
SPLIT_NAMES = ("split", "usage", "set", "subset", "partition")
MISSING = re.compile(r"|nan|n/a|#.*[!?]|#n/a", re.IGNORECASE)  # how tools write a missing value


@lru_cache(maxsize=4096)  # most tables hold only 256 different pixels
def number(cell: str) -> float:
    if not abs(value := float(cell.replace(",", "."))) < LARGEST_NUMBER:  # also NaN
        raise ValueError(cell)
    return value


def is_number(cell: str) -> bool:
    try:
        number(cell)
    except ValueError:
        return False
    return True


def are_numbers(cells: Sequence[str]) -> bool:
    return all(is_number(cell) or MISSING.fullmatch(cell) for cell in set(cells))


def is_one_to_one(left: Sequence[object], right: Sequence[object]) -> bool:
    return len(set(left)) == len(set(right)) == len(set(zip(left, right, strict=True)))


def names_labels(name: str) -> bool:
    """Such as `label`, `ClassId` or `category_name`."""
    words = [word for word in words_in(name) if word not in ("id", "name", "idx", "index")]
    return len(words) == 1 and words[0] in (*LABEL_NAMES, "classname", "classid", "labelname")


def column_named(wanted: str, names: Sequence[str]) -> int | None:
    """By its name in any letter case, or by its number from 1."""
    for spelling in (str, str.casefold):
        if spelling(wanted) in (spelled := [spelling(name.strip()) for name in names]):
            return spelled.index(spelling(wanted))
    return int(wanted) - 1 if wanted.isdecimal() and 1 <= int(wanted[:9]) <= len(names) else None


def choose_one(path: Path, cause: str, names: Sequence[str], key: str = "label_column") -> InputError:
    return InputError(f"{path} {cause}; its columns are: {some_of(names, 20)}\nName one: dataset.{key}=NAME")


def could_be_classes(cells: Sequence[str]) -> bool:
    """Not ids, captions or measurements."""
    distinct = {cell for cell in set(cells) if not MISSING.fullmatch(cell)}
    whole = all(number(cell).is_integer() for cell in distinct if is_number(cell))
    return whole and 1 < len(distinct) <= len(cells) / 2


def split_column(
    path: Path, columns: Mapping[int, Sequence[str]], line_of: Callable[[int], int | None]
) -> tuple[int, list[str]] | None:
    """The column, if there is one, whose cells name splits; and each row's split.

    `line_of` gives a row's line, or None for a row that holds no image, whose split does not matter.
    """
    for place, cells in columns.items():
        sample = cells[:: max(1, len(cells) // 20)]
        if 2 * sum(map(_names_split, sample)) <= len(sample):
            continue
        splits = {cell: split_of(cell) for cell in set(cells)}
        if any("private" in cell.lower() for cell in splits) and "validation" not in splits.values():
            splits |= {cell: "validation" for cell in splits if "public" in cell.lower()}  # as in contests
        for row, cell in enumerate(cells):
            if not splits[cell] and (line := line_of(row)):
                raise InputError(
                    f"{path}, line {line}: the split {cell[:40]!r} is not known\n"
                    "Write train, validation or test, or remove the row."
                )
        return place, [splits[cell] or "train" for cell in cells]
    return None


def _names_split(cell: str) -> bool:
    """An id such as `train_17` does not."""
    return bool(split_of(cell)) and len(words_in(cell)) <= 2 and not re.search(r"[\d./\\]", cell)

"""CSV that is safe to open in a spreadsheet."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from mnistlab.files import replacing


def inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    risky = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if risky else text


def write_sheet(path: Path, rows: Iterable[Sequence[object]]) -> None:
    # Without the byte-order mark, Excel misreads names that are not ASCII.
    with (
        replacing(path) as draft,
        draft.open("w", encoding="utf-8-sig", errors="replace", newline="") as file,
    ):
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_cell, row) for row in rows)


def _cell(value: object) -> object:
    if isinstance(value, list):
        value = "; ".join(map(str, map(_cell, value)))
    return inert(" ".join(value.splitlines())) if isinstance(value, str) else value

"""The parts of the benchmark yield rows, which are printed as Markdown as soon as they are measured."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

Rows = Iterator[list[object]]  # the first is the header


class Options(NamedTuple):
    rounds: int
    folder: Path | None
    cases: list[str]


def cell(value: object) -> str:
    """Floats get three significant digits."""
    if not isinstance(value, float):
        return "" if value is None else str(value)
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def against(ours: float, peer: float, unit: str = "s") -> list[object]:
    return [f"{cell(ours)} {unit}", f"{cell(peer)} {unit}", f"{peer / ours:.2f}"]


def print_table(rows: Rows) -> None:
    header = next(rows)
    print("|", " | ".join(map(cell, header)), "|")
    print("| --- |" + " --: |" * (len(header) - 1))
    for row in rows:
        print("|", " | ".join(map(cell, row)), "|", flush=True)

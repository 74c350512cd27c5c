"""The two output streams. Results go to stdout; progress, warnings and errors go to stderr."""

import errno
import json
import logging
import os
import re
import sys
from collections.abc import Sized
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import IO, Annotated, Any, cast

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


class _Stream:
    """sys.stdout or sys.stderr. After `| head`, or once the terminal has closed, the work goes on unseen."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._file, attribute)

    @property
    def _file(self) -> Any:
        file = getattr(sys, self._name)
        return getattr(file, "rich_proxied_file", file)  # under a progress bar, which writes back to here

    def write(self, text: str) -> None:
        try:
            self._file.write(text)
            self._file.flush()
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())


# Markup is off, so that names chosen by users stay text. Style with rich.text.Text.
out, err = (
    Console(file=cast(IO[str], _Stream(name)), markup=False, emoji=False, highlight=False)
    for name in ("stdout", "stderr")
)

UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Json = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]


def print_json(document: Any) -> None:
    def plain(value: Any) -> Any:
        return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)

    print_text(json.dumps(document, indent=2, default=plain))


def print_text(text: str) -> None:
    """As it is, and quickly however long."""
    print(text, file=out.file)


def printable(text: object) -> str:
    """Without what steers a terminal or reorders a line, or the bytes of a file name that are not text."""
    return UNPRINTABLE.sub("?", str(text))


def say(text: str, indent: int = 0) -> None:
    """On a terminal, lines break between words. In a pipe each stays whole."""
    margin = " " * indent
    for line in printable(text).splitlines():
        if out.is_terminal:
            parts = Text(line).wrap(out, max(20, out.width - indent), overflow="fold")
            line = f"\n{margin}".join(part.plain.rstrip() for part in parts)
        out.print(margin + line, soft_wrap=True)


def print_error(message: str, label: str = "error") -> None:
    err.print(Text.assemble((f"{label}: ", "bold red"), printable(message)), soft_wrap=True)
    if "--json" in sys.argv:
        print_json({"error": message})


def print_facts(facts: dict[str, object], console: Console = out) -> None:
    """Labels and values. Long values are left to the terminal, so that they can be copied whole."""
    width = max(map(len, facts), default=0)
    for label, value in facts.items():
        if value is not None:
            console.print(Text.assemble((f"{label:{width}}  ", "dim"), printable(value)), soft_wrap=True)


def print_table(headers: list[str], rows: list[list[object]], text_columns: int = 0) -> None:
    """The first `text_columns` are aligned left, and the rest, which hold numbers, right."""
    columns = [
        Column(header, justify="left" if i < text_columns else "right", overflow="fold")
        for i, header in enumerate(headers)
    ]
    table = Table(*columns, box=None, pad_edge=False, header_style="bold")
    for row in rows:
        table.add_row(*(figure(cell) for cell in row))
    out.print(table)


def suits_table(rows: Sized) -> bool:
    """A table folds long cells, for people to read. Rich takes seconds over thousands of rows."""
    return out.is_terminal and len(rows) <= 200


def figure(value: object) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else printable(value)


def nearby(path: Path) -> str:
    """Relative if it is in the working folder."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = ("warning: ", "yellow") if record.levelno >= logging.WARNING else ""
        err.print(Text.assemble(label, printable(record.getMessage())), soft_wrap=True)

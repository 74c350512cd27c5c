"""The one reader of tables: CSV and its relatives, JSON Lines and JSON, as rows of text."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from mnistlab.data import limits
from mnistlab.data.reading import Reading
from mnistlab.data.text import read_text
from mnistlab.errors import InputError

SHEETS = (".csv", ".tsv")
RECORDS = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*SHEETS, *RECORDS, ".txt")
SEPARATORS = (";", "\t", ",", "|")  # a comma beside one of the first two is a decimal comma
LEADING_LINES = 50  # that are searched for the table's start

Row = tuple[int, list[str]]  # line number, cells


def read_rows(path: Path, reading: Reading) -> tuple[Iterator[Row], int]:
    """The rows that are not empty, and about how many there are. JSON's keys come first, as a header."""
    text = read_text(path, limits.TABLE_BYTES, reading.text_encoding)
    if path.suffix.lower() in RECORDS:
        records = _records(path, text)
        return _tabulated(records), len(records)
    lines = text.splitlines(keepends=True)
    return _separated(path, lines), len(lines)


def _separated(path: Path, lines: list[str]) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=_separator(lines), skipinitialspace=True)
    try:
        for cells in reader:
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}\nCheck its quotation marks.") from error


def _separator(lines: list[str]) -> str:
    """The first that is common in the leading lines. A space counts only if there is no other."""
    leading = [re.sub(r'"[^"]*"', "", line) for line in islice(filter(str.strip, lines), LEADING_LINES)]
    counts = {mark: sum(line.count(mark) for line in leading) for mark in SEPARATORS}
    least = max(len(leading) / 2, max(counts.values()) / 4)
    spaced = 2 * sum(" " in line.strip() for line in leading) >= len(leading)
    return next((mark for mark, count in counts.items() if count >= least), " " if spaced else "\t")


def _records(path: Path, text: str) -> dict[int, dict[str, Any]]:
    """By line, or by place in a JSON document: a list of objects, or one that maps files to labels."""
    records, line = {}, 0
    try:
        one_object = path.suffix.lower() == ".json" and not re.search(r"}\s*\n\s*{", text)
        if one_object or re.match(r"\s*\[", text):
            document = json.loads(text)
            if isinstance(document, dict):
                document = [{"file": file, "label": label} for file, label in document.items()]
            records = dict(enumerate(document if isinstance(document, list) else [document], 1))
        else:
            for line, source in enumerate(re.split(r"\r\n?|\n", text), 1):
                if source.strip():
                    records[line] = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}{f', line {line}' * bool(line)}: {error}\nCorrect the JSON.") from None
    for line, record in records.items():
        if not isinstance(record, dict):
            raise InputError(
                f'{path}, line {line}: it is not an object\nWrite {{"file": ..., "label": ...}}.'
            )
    return records


def _tabulated(records: dict[int, dict[str, Any]]) -> Iterator[Row]:
    keys = [*dict.fromkeys(key for record in records.values() for key in record)]
    if len(keys) * len(records) > limits.TABLE_CELLS:
        raise InputError(f"a JSON table is past the limit of {limits.TABLE_CELLS:,} cells\nRemove some keys.")
    if keys:
        yield 0, keys
    for line, record in records.items():
        if record:
            yield line, ["" if (value := record.get(key)) is None else str(value) for key in keys]

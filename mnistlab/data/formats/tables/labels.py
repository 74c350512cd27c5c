"""Tables that list image files, with their labels or splits."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Self

from mnistlab.data import limits
from mnistlab.data.formats.tables.columns import (
    are_numbers,
    choose_one,
    column_named,
    could_be_classes,
    is_one_to_one,
    names_labels,
    split_column,
)
from mnistlab.data.formats.tables.finder import FileIndex, Finder, Matches, sample
from mnistlab.data.formats.tables.rows import LEADING_LINES, Row, read_rows
from mnistlab.data.images.decode import Absent
from mnistlab.data.images.walk import IMAGE_SUFFIXES
from mnistlab.data.names import split_of, words_in
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

FILE_WORDS = re.compile(r"file|image|img|path|photo|picture|name|id$")
COMMENT = re.compile(r"#.*\d")  # without a number it may be a header
MOST_COLUMNS = 500  # a wider table holds pixels, or features

Cells = list[str]


@dataclass(frozen=True, eq=False)
class FileTable:
    path: Path
    names: list[str]  # without a header, the columns' numbers
    named: bool
    lines: list[int]
    cells: Cells  # that name the files
    matches: list[Matches]  # the files that each row could mean
    splits: list[str] | None
    columns: dict[int, Cells]  # all the others

    @classmethod
    def read(cls, path: Path, finder: Finder, reading: Reading) -> Self | None:
        """None unless it lists some of the images."""
        (rows, _), index = read_rows(path, reading), finder.anywhere
        first = list(islice(rows, LEADING_LINES))
        if not first or (width := _usual_width(first)) > MOST_COLUMNS:
            return None
        header, start = _header(path, first, width, index)
        names = header or [*map(str, range(1, width + 1))]
        lines, columns, too_long = _transposed(chain(first[start:], rows), len(names))
        limits.check_counts(path, len(lines))
        if not lines or (key := _file_column(header, columns, index, reading)) is None:
            return None
        cells = columns.pop(key)
        for line, row in too_long:
            if _have_suffixes(row) or index.matches(row[key].strip()):
                raise InputError(
                    f"{path}, line {line}: {len(row)} columns, where the table has {len(names)}\n"
                    "Put a cell that holds the separator in quotes."
                )

        splits = [split] * len(lines) if (split := split_of(path.stem)) else None
        others = {place: column for place, column in columns.items() if not names_labels(names[place])}
        if found := split_column(path, others, lambda row: lines[row] if index.matches(cells[row]) else None):
            place, splits = found
            del columns[place]
        return cls(
            path, names, bool(header), lines, cells, _matches(path, cells, splits, finder), splits, columns
        )

    @cached_property
    def files(self) -> list[str | None]:
        return [found[0] if len(found) == 1 else None for found in self.matches]

    def every_file(self) -> list[str | Absent]:
        """One for each row."""
        self.require_one_file_a_row()
        rows = zip(self.lines, self.cells, self.files, strict=True)
        return [file or Absent(f"{cell} ({self.path}, line {line})") for line, cell, file in rows]

    def require_one_file_a_row(self) -> None:
        for line, cell, found in zip(self.lines, self.cells, self.matches, strict=True):
            if len(found) > 1:
                raise InputError(
                    f"{self.path}, line {line}: {cell[:80]!r} could be {found[0]} or {found[1]}\n"
                    "Write each file's folder and suffix in the table, or move one of the two away."
                )

    def labels(self, wanted: str | None) -> Cells | None:
        """None if it has none. An error if it is not plain which they are."""
        if wanted:
            place = column_named(wanted, self.names)
            return None if place is None else self.columns.get(place)
        if (plain := self.plain_labels()) or not (likely := self.likely_labels()):
            return plain
        if len(likely) > 1 or (self.named and len(self.columns) > 1):
            raise self.question("does not say which column holds the labels")
        return likely[0]

    def plain_labels(self) -> Cells | None:
        """The labels if a name says where they are, or if they are one-hot."""
        named = [cells for place, cells in self.columns.items() if names_labels(self.names[place])]
        if not named:
            return self._one_hot()
        return min(named, key=are_numbers) if all(is_one_to_one(named[0], n) for n in named[1:]) else None

    def likely_labels(self) -> list[Cells]:
        worded = [cells for cells in self.columns.values() if not are_numbers(cells)]
        if not self.named and 1 in (len(self.columns), len(worded)):  # numbers after a name are its box
            return worded or [*self.columns.values()]
        return [cells for cells in self.columns.values() if could_be_classes(cells)]

    def question(self, cause: str) -> InputError:
        return choose_one(self.path, cause, self.shown_columns())

    def shown_columns(self) -> list[str]:
        firsts = (self.columns.get(place, self.cells)[0] for place in range(len(self.names)))
        return self.names if self.named else [f"{n} ({cell})" for n, cell in enumerate(firsts, 1)]

    def is_class_list(self) -> bool:
        """A list such as `0 cat`, `1 dog` names the files 0.png and 1.png by chance."""
        counts = any(self.cells == [*map(str, range(low, low + len(self.cells)))] for low in (0, 1))
        return (
            counts
            and bool(self.columns)
            and all(len({*cells}) == len(cells) for cells in self.columns.values())
        )

    def _one_hot(self) -> Cells | None:
        marks = {
            self.names[n]: cells for n, cells in self.columns.items() if {*cells} <= {"0", "1", "0.0", "1.0"}
        }
        if len(marks) < 2 or not self.named:
            return None
        rows = zip(*marks.values(), strict=True)
        chosen = [[name for name, cell in zip(marks, row, strict=True) if cell[0] == "1"] for row in rows]
        return [names[0] for names in chosen] if all(len(names) == 1 for names in chosen) else None


def _usual_width(first: list[Row]) -> int:
    counts = Counter(len(cells) for _, cells in first)
    return max(counts, key=lambda width: (counts[width], width))


def _header(path: Path, first: list[Row], width: int, index: FileIndex) -> tuple[Cells | None, int]:
    """The header, if there is one below any title, and the place of the first row of data."""
    rows = [[*map(str.strip, cells)] for _, cells in first]

    def is_plain(cells: Cells) -> bool:
        words = [cell.lower() for cell in cells if not re.search(r"\d", cell)]
        return any(names_labels(word) or FILE_WORDS.search(word) for word in words)

    def is_data(cells: Cells) -> bool:
        return _have_suffixes(cells) or (
            len(cells) >= width and not is_plain(cells) and index.count(cells) > 0
        )

    start = next((place for place, cells in enumerate(rows) if is_data(cells)), len(rows))
    # A header is wider than rows that end in empty cells. Where spaces separate, a wider row is a title.
    widths = range(width, width + 1 if path.suffix.lower() == ".txt" else MOST_COLUMNS)
    above = [
        place
        for place in range(start)
        if len(rows[place]) in widths and not COMMENT.match(" ".join(rows[place]))
    ]
    worded = [place for place in above if not re.search(r"\d", "".join(rows[place]))]
    if headers := [place for place in above if is_plain(rows[place])] or worded:
        return rows[headers[-1]], headers[-1] + 1
    return None, min(above, default=start)


def _file_column(
    header: Cells | None, columns: dict[int, Cells], index: FileIndex, reading: Reading
) -> int | None:
    """The column that names the most different images. Any column of numbers may do so by chance."""
    if reading.image_column:
        return column_named(reading.image_column, header or [""] * len(columns))
    scores = {}
    for place, cells in columns.items():
        some = set(sample(cells))
        found, suffixed = index.count(some), _have_suffixes([*some])
        plain = bool(FILE_WORDS.search("".join(words_in(header[place])))) if header else place == 0
        if found and (suffixed or plain or (2 * found > len(some) and not are_numbers([*some]))):
            scores[place] = (suffixed, found, plain, -place)
    return max(scores, key=scores.__getitem__, default=None)


def _have_suffixes(cells: Sequence[str]) -> bool:
    return any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in cells)


def _transposed(rows: Iterator[Row], width: int) -> tuple[list[int], dict[int, Cells], list[Row]]:
    """The lines, the columns, and the rows that are too wide. Kept rows would busy the garbage collector."""
    lines: list[int] = []
    columns: dict[int, Cells] = {place: [] for place in range(width)}
    too_long: list[Row] = []
    while some := list(islice(rows, 256)):
        lines += [line for line, _ in some]
        too_long += [row for row in some if len(row[1]) > width]
        # Led by a full row, so that a column that is empty throughout is there too.
        transposed = zip_longest([""] * width, *(cells for _, cells in some), fillvalue="")
        for column, cells in zip(columns.values(), transposed, strict=False):
            column += map(str.strip, cells[1:])
    return lines, columns, too_long


def _matches(path: Path, cells: Cells, splits: list[str] | None, finder: Finder) -> list[Matches]:
    if splits is None:
        return finder.matches(path, cells, None)
    found = {
        split: iter(
            finder.matches(path, [c for c, own in zip(cells, splits, strict=True) if own == split], split)
        )
        for split in set(splits)
    }
    return [next(found[split]) for split in splits]

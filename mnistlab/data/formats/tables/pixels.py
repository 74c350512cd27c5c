"""Tables with one image a row: a column for each pixel, or all of them in one cell."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from mnistlab.data.contents import Contents, Label, Part
from mnistlab.data.dataset import Note
from mnistlab.data.formats.arrays import from_arrays, square_shape
from mnistlab.data.formats.streams import spool
from mnistlab.data.formats.tables.columns import (
    LABEL_NAMES,
    MISSING,
    SPLIT_NAMES,
    choose_one,
    column_named,
    could_be_classes,
    is_number,
    names_labels,
    number,
    split_column,
)
from mnistlab.data.formats.tables.rows import LEADING_LINES, Row, read_rows
from mnistlab.data.images.walk import IMAGE_SUFFIXES
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

ROW_NUMBER_NAMES = ("", "id", "imageid", "image_id", "index", "unnamed: 0")
PIXEL_LIST = re.compile(r"[\[\](\s]*(?:[-+\d.eE]+[\[\],;\s]+){3,}[-+\d.eE]*[\])\s]*")
PUNCTUATION = str.maketrans("[](),;", "      ")
MANY_NUMBERS = 64  # in a row, which then is an image whatever else it holds
LAYOUT = (
    "Each row needs a label, then the pixels of a square image. A header may name another column 'label'."
)


@dataclass(frozen=True)
class PixelLayout:
    names: list[str]  # without a header, the columns' numbers
    label: int | None  # if that is plain
    pixels: list[int]  # just one if that cell holds them all
    named: bool

    @property
    def others(self) -> list[int]:
        return sorted(set(range(len(self.names))) - set(self.pixels))


def holds_pixels(path: Path, reading: Reading) -> bool | None:
    """None if its rows have a few numbers, which may be a tiny image, or what is known of a listed file."""
    first = [cells for _, cells in islice(read_rows(path, reading)[0], LEADING_LINES)]
    width, most = max(map(len, first), default=0), max(map(_count_numbers, first), default=0)
    numbered = any(len(numbered_columns(dict(enumerate(cells)))) >= 4 for cells in first)
    if not first or max(width, most) > MANY_NUMBERS or (reading.first_rules and width > 4):
        return True
    lists_files = any(cell.strip().lower().endswith(IMAGE_SUFFIXES) for cells in first for cell in cells)
    return None if numbered or (most >= 4 and not lists_files) else False


def _count_numbers(cells: list[str]) -> int:
    place = _list_cell(cells)
    return sum(map(is_number, cells if place is None else cells[place].translate(PUNCTUATION).split()))


def read(source: Path, files: dict[str, Path], reading: Reading) -> Contents:
    """`files` holds each split's table."""
    parts, notes, label_name = [], [], None
    for split, path in sorted(files.items(), key=lambda item: item[0] != "train"):
        layout, part, columns, lines = _read(path, reading)
        others = {place: cells for place, cells in columns.items() if place != layout.label}
        part = part._replace(split=split)
        if not reading.first_rules and (found := split_column(path, others, lines.__getitem__)):
            del others[found[0]]
            part = part._replace(split=found[1])
        place = layout.label
        if place is None and label_name is None:
            place = _unnamed(path, layout, others, reading)
        elif place is None:  # a contest's test table has the training table's columns, less the labels
            place = next((n for n in others if layout.names[n] == label_name), None)
        if place is not None and (labels := _labels(path, columns[place], lines)):
            part, label_name = part._replace(labels=labels), label_name or layout.names[place]
            if lost := [
                f"{path.name}:{line}" for line, label in zip(lines, labels, strict=True) if label is None
            ]:
                notes.append(Note.left_out(len(lost), "row", "no label", lost))
        parts.append(part)
    contents = from_arrays(source, parts, reading, [source, *files.values()])
    return replace(contents, notes=[*contents.notes, *notes])


def images(path: Path, reading: Reading) -> list[Part]:
    return [_read(path, reading)[1]]


def _read(path: Path, reading: Reading) -> tuple[PixelLayout, Part, dict[int, list[str]], list[int]]:
    """The layout, the images, the cells of the other columns, and each row's line."""
    rows, total = read_rows(path, reading)
    layout, rows = _below_header(path, rows, reading)
    count, pixel_cells = len(layout.names), itemgetter(*layout.pixels)
    columns: dict[int, list[str]] = {place: [] for place in layout.others}
    lines: list[int] = []

    def pixel_rows() -> Iterator[bytes]:
        width = None
        for line, cells in rows:
            if len(cells) > count:
                raise _bad_row(path, line, f"{len(cells)} columns, where the table has {count}")
            cells += [""] * (count - len(cells))
            pixels = pixel_cells(cells)
            if isinstance(pixels, str):
                pixels = pixels.translate(PUNCTUATION).split()
            if len(pixels) != (width := len(pixels) if width is None else width) or not pixels:
                raise _bad_row(path, line, f"{len(pixels)} pixels, where the first row has {width}")
            try:
                yield np.fromiter(map(number, pixels), np.float32).tobytes()
            except ValueError:
                nth, cell = next((nth, cell) for nth, cell in enumerate(pixels) if not is_number(cell))
                found = f"holds {cell[:40]!r}, not a number" if cell else "is empty"
                column = layout.pixels[min(nth, len(layout.pixels) - 1)]
                raise _bad_row(path, line, f"column {column + 1} {found}") from None
            lines.append(line)
            for place, kept in columns.items():
                kept.append(cells[place].strip())
            if len(lines) % 1000 == 1:
                reading.progress(f"reading {path.name}", line - 1, total)

    values = spool(pixel_rows(), np.float32)
    reading.progress(f"reading {path.name}", total, total)
    if not lines:
        raise InputError(f"{path} has a header but no rows\n{LAYOUT}")
    values = values.reshape(len(lines), -1)
    if not layout.named and layout.label == 0 and len(layout.pixels) > 1 and not reading.label_column:
        _refuse_label_last(path, columns[0], values[:, -1].tolist())
    return layout, Part(str(path), values, None), columns, lines


def _below_header(path: Path, rows: Iterator[Row], reading: Reading) -> tuple[PixelLayout, Iterator[Row]]:
    first = list(islice(rows, LEADING_LINES))
    if not first:
        raise InputError(f"{path} is empty\n{LAYOUT}")
    width = max(sum(map(bool, cells)) for _, cells in first)
    for start, (_, cells) in enumerate(first):
        if width < LEADING_LINES and not reading.first_rules and (place := _list_cell(cells)) is not None:
            header = first[start - 1][1] if start and len(first[start - 1][1]) >= len(cells) else None
            return _layout(path, header, len(header or cells), [place], reading), chain(first[start:], rows)
    start = next(place for place, (_, cells) in enumerate(first) if not _is_title(cells, width))
    cells = first[start][1]
    layout = _layout(path, cells if _is_header(cells) else None, len(cells), None, reading)
    return layout, chain(first[start + layout.named :], rows)


def _list_cell(cells: list[str]) -> int | None:
    """The place of the cell that holds a whole image."""
    lists = [place for place, cell in enumerate(cells) if PIXEL_LIST.fullmatch(cell)]
    return max(lists, key=lambda place: len(cells[place]), default=None)


def _is_title(cells: list[str], table_width: int) -> bool:
    """Short, and not a row of pixels that was cut off."""
    return 2 * sum(map(bool, cells)) <= table_width and not (
        len(cells) > 2 and all(map(is_number, cells[1:]))
    )


def _is_header(cells: list[str]) -> bool:
    names = [cell.strip().lower() for cell in cells]
    worded = 2 * sum(not is_number(cell) for cell in cells[1:]) >= len(cells)
    numbered = len(names) > 9 and any(
        names[1:] == [*map(str, range(low, low + len(names) - 1))] for low in (0, 1)
    )
    # A first cell `y` before numbers is a letter's label, not a header.
    return worded or numbered or any(name in LABEL_NAMES and name != "y" for name in names)


def _layout(
    path: Path, header: list[str] | None, count: int, pixels: list[int] | None, reading: Reading
) -> PixelLayout:
    names = [name.strip() for name in header] if header else [*map(str, range(1, count + 1))]
    if reading.label_column:
        labels = [place for place in [column_named(reading.label_column, names)] if place is not None]
    elif header:
        labels = [place for place, name in enumerate(names) if name.lower() in LABEL_NAMES]
    else:
        unlabelled = count >= 4 and square_shape(count) and not square_shape(count - 1)
        labels = [] if pixels or unlabelled else [0]
    if len(labels) > 1:
        raise choose_one(path, "has several columns of labels", [names[place] for place in labels])
    if pixels is None:
        rest = {place: name.lower() for place, name in enumerate(names) if place not in labels}
        pixels = _pixel_columns(rest) if header else [*rest]
        if len(pixels) < 4 or not square_shape(len(pixels)):
            raise InputError(f"{path} has {len(pixels)} pixel columns, which make no square image\n{LAYOUT}")
    return PixelLayout(names, labels[0] if labels and labels[0] not in pixels else None, pixels, bool(header))


def _pixel_columns(names: dict[int, str]) -> list[int]:
    other = (*ROW_NUMBER_NAMES, *SPLIT_NAMES)
    return numbered_columns(names) or [place for place, name in names.items() if name not in other]


def numbered_columns(names: dict[int, str]) -> list[int]:
    """If most names are numbered alike, as `pixel0` and `pixel1` are: those, by number."""
    series: dict[str, list[tuple[int, int]]] = {}
    for place, name in names.items():
        if numbered := re.fullmatch(r"(\D*)(\d{1,9})", name):
            series.setdefault(numbered[1], []).append((int(numbered[2]), place))
    longest = max(series.values(), key=len, default=[])
    return [place for _, place in sorted(longest)] if 2 * len(longest) > len(names) else []


def _unnamed(path: Path, layout: PixelLayout, columns: dict[int, list[str]], reading: Reading) -> int | None:
    """The one column that could hold classes, where no name says so."""
    names = [layout.names[place] for place in columns]
    if reading.label_column:
        raise choose_one(path, f"has no column {reading.label_column!r}", names or ["pixels"])
    places = [place for place, cells in columns.items() if could_be_classes(cells)]
    if len(places := [place for place in places if names_labels(layout.names[place])] or places) > 1:
        raise choose_one(path, "has no column named 'label'", names)
    if not places:
        raise InputError(
            f"{path} has no column named 'label', nor another that holds classes\n"
            "Train on a labelled table. `mnistlab predict` takes this one."
        )
    return places[0]


def _labels(path: Path, cells: list[str], lines: list[int]) -> list[Label] | None:
    """Whole numbers if all of them are, else names. A stray cell never becomes a class."""
    counts = Counter(cells)
    if not (present := [name for name in counts if not MISSING.fullmatch(name)]):
        return None
    words = {name for name in present if not (is_number(name) and number(name).is_integer())}
    for name in sorted(words):
        if counts[name] == 1 and (len(words) == 1 or name.lower() in ("total", "sum")):
            raise _bad_row(path, lines[cells.index(name)], f"the label {name[:40]!r} is not a class")
    labels: dict[str, Label] = {name: name if words else int(number(name)) for name in present}
    return [labels.get(cell) for cell in cells]


def _refuse_label_last(path: Path, first_cells: list[str], last_values: list[float]) -> None:
    def counts_classes(values: set[float]) -> bool:
        return len(values) > 1 and any(values == set(range(low, low + len(values))) for low in (0, 1))

    firsts = {number(cell) if is_number(cell) else -1 for cell in set(first_cells)}
    if counts_classes(set(last_values)) and firsts <= set(range(256)) and not counts_classes(firsts):
        raise InputError(
            f"{path} has no header, and its last column looks more like labels than its first\n"
            "Add a header that names the right column 'label', or give its number: dataset.label_column=N"
        )


def _bad_row(path: Path, line: int, cause: str) -> InputError:
    return InputError(f"{path}, line {line}: {cause}\nCorrect the row, or remove it.")

"""Classes and splits from the tables that lie beside the images."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from mnistlab.data.dataset import Note
from mnistlab.data.formats.folders.areas import Area
from mnistlab.data.formats.tables.columns import (
    MISSING,
    SPLIT_NAMES,
    are_numbers,
    could_be_classes,
    is_one_to_one,
)
from mnistlab.data.formats.tables.finder import Finder
from mnistlab.data.formats.tables.labels import Cells, FileTable
from mnistlab.data.formats.tables.rows import SHEETS, SUFFIXES
from mnistlab.data.names import normalised, some_of, split_of, words_in
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

ANSWERS = {"submission", "submissions", "prediction", "predictions", "preds", "results"}  # not the truth
NOT_TABLES = {"readme", "license", "licence", "requirements"}
MOST_TABLES_IN_A_FOLDER = 30  # more are one for each image


def tables_among(files: Sequence[str]) -> list[Path]:
    paths = [Path(file) for file in files if file.lower().endswith(SUFFIXES)]
    crowds = Counter((path.parent, path.suffix) for path in paths)
    few = [path for path in paths if crowds[path.parent, path.suffix] <= MOST_TABLES_IN_A_FOLDER]
    return [path for path in few if (ANSWERS | NOT_TABLES).isdisjoint(words_in(path.stem))]


class Tables:
    """Those that list images. One that cannot be read is an error only where labels turn out to lack."""

    def __init__(self, paths: Sequence[Path], finder: Finder, reading: Reading) -> None:
        self.are_required = bool(reading.label_column or reading.labels == "tables")
        self._paths, self._wanted = paths, reading.label_column
        self._all: list[FileTable] = []
        self._used: list[FileTable] = []
        self._splitting: list[FileTable] = []
        self._aliases: dict[str, str] = {}  # the folders' names for the tables' labels
        self._problems: dict[Path, InputError] = {}
        for path in paths:
            try:
                table = FileTable.read(path, finder, reading)
            except InputError as error:
                self._problems[path] = error
            else:
                predicted = table and "probability_1" in table.names  # by `mnistlab predict --csv`
                self._all += [table] if table and not predicted and not table.is_class_list() else []
        self._all.sort(key=lambda table: "train" not in (table.splits or ["train"]))
        self._placed: dict[str, set[str]] = {}  # the files that they put in each split
        for table in self._all:
            for file, split in zip(table.files, table.splits or (), strict=False):
                self._placed.setdefault(split, set()).add(file or "")

    def labels(self, files: list[str], folders: dict[str, str], split: str | None) -> dict[str, str]:
        """The class of each of `files` that has one. Nothing if `folders`, the folders' classes, stand."""
        own = set(files)
        tables = [table for table in self._all if any(not own.isdisjoint(found) for found in table.matches)]
        if not split:  # what lies beside the splits is no part of them for having a table of its own
            tables = [table for table in tables if table.splits or table in self._used]
        if folders and not self.are_required and not self._outrank(tables, folders):
            return {}
        found: dict[str, str] = {}
        for table in tables:
            if cells := self._label_cells(table):
                table.require_one_file_a_row()
                self._used += [table] * (table not in self._used)
                self._collect(table, cells, own, found)
        if split == "train" and self._wanted and tables and not found:
            raise tables[0].question(f"has no labels in a column {self._wanted!r}")
        return {file: found[file] for file in files if file in found}

    def split(self, labels: dict[str, str]) -> dict[str, dict[str, str]]:
        """Each file goes where the tables put it, or else to training."""
        if not (held := {split: files for split, files in self._placed.items() if split != "train"}):
            return {"train": labels}
        for table in self._all:
            rows = zip(table.files, table.splits or (), strict=False)
            self._splitting += [table] * any(file in labels and split != "train" for file, split in rows)
        untrained = set().union(*held.values()) - self._placed.get("train", set())
        by_split = {
            split: {f: name for f, name in labels.items() if f in files} for split, files in held.items()
        }
        return by_split | {"train": {file: name for file, name in labels.items() if file not in untrained}}

    def raise_problem(self, area: Area | None = None) -> None:
        """That of a table that could not be read, and is or may be `area`'s."""
        for path, problem in sorted(self._problems.items(), key=lambda item: item[0].suffix not in SHEETS):
            if not area or path.is_relative_to(area.folder.path) or split_of(path.stem) == area.split:
                raise problem

    def findings(self) -> list[str]:
        """Why the tables that are there gave no labels."""
        listing = {table.path: table for table in self._all}
        return [
            f"{path.name} has no column of labels, only: {some_of(listing[path].shown_columns(), 20)}"
            if path in listing
            else f"{path.name} lists none of the images; dataset.image_column names the column that should"
            for path in self._paths[:5]
            if path in listing or path.suffix.lower() not in (".txt", ".json")
        ]

    def notes(self, root: Path) -> Iterator[Note]:
        names = {table: os.path.relpath(table.path, root) for table in self._all}
        if self._used:
            yield Note(f"labels from {some_of([names[table] for table in self._used], 3)}")
        if lists := [names[table] for table in self._splitting if table not in self._used]:
            yield Note(f"splits from {some_of(lists, 3)}")
        for table in self._used:
            for place in (n for n in table.columns if table.names[n].lower() in SPLIT_NAMES):
                yield Note(
                    f"the column {table.names[place]} names no splits", sorted({*table.columns[place]})
                )
            rows = zip(table.lines, table.cells, table.files, strict=True)
            if lost := [f"{cell} ({names[table]}:{line})" for line, cell, file in rows if not file]:
                yield Note.left_out(len(lost), "row", "no file", lost)
        for path, problem in self._problems.items():
            if path.suffix.lower() not in (".txt", ".json"):
                yield Note(f"left out a table: {str(problem).splitlines()[0]}")

    def _outrank(self, tables: list[FileTable], folders: dict[str, str]) -> bool:
        if 2 * sum(file in folders for table in tables for file in table.files) < len(folders):
            return False
        verdicts = [self._outranks(table, folders) for table in tables]
        return any(verdicts)

    def _outranks(self, table: FileTable, folders: dict[str, str]) -> bool:
        """Whether the classes are in the table, though the folders could be classes. It asks if unsure."""
        rows = {row: folders[file] for row, file in enumerate(table.files) if file and file in folders}
        homes, plain = [*rows.values()], table.plain_labels()
        columns = [plain] if plain else [*filter(could_be_classes, table.likely_labels())]
        candidates = [[cells[row] for row in rows] for cells in columns]
        for cells in candidates:
            if is_one_to_one(homes, cells):
                self._aliases |= dict(zip(cells, homes, strict=True))
                return False
        if plain:
            mixed = len(set(zip(homes, candidates[0], strict=True))) > len(set(homes))
            if mixed and set(homes).isdisjoint(candidates[0]):
                return True
        elif all(map(are_numbers, candidates)) and not (candidates and _are_numbered(homes)):
            return False  # sizes, ages and the like
        raise InputError(
            f"{table.path} and the images' folders may each give the classes, and they differ; "
            f"its columns are: {some_of(table.shown_columns(), 20)}\n"
            "Name the column, as in dataset.label_column=NAME, or set dataset.labels=folders."
        )

    def _label_cells(self, table: FileTable) -> Cells | None:
        """A test table has the training table's columns: with its labels, or in a contest without them."""
        wanted = self._wanted
        if not wanted and self._used and (first := self._used[0]).named and {*table.names} <= {*first.names}:
            chosen = first.labels(None)
            wanted = next((first.names[n] for n, cells in first.columns.items() if cells is chosen), None)
        cells = table.labels(wanted)
        return cells if cells and {*cells} - {"", "-1", "?"} else None

    def _collect(self, table: FileTable, cells: Cells, files: set[str], found: dict[str, str]) -> None:
        names = {cell: self._aliases.get(cell) or _class_name(cell) for cell in set(cells)}
        for line, file, cell in zip(table.lines, table.files, cells, strict=True):
            if file and file in files and (name := names[cell]) and found.setdefault(file, name) != name:
                raise InputError(
                    f"{table.path}, line {line}: {file} has the label {name!r}, and also {found[file]!r}\n"
                    "Give each image one label: mnistlab reads no detection or multi-label sets."
                )


def _are_numbered(folders: list[str]) -> bool:
    """As classes may be, and as parts of a download are."""
    return len({name.rstrip("0123456789") for name in folders}) == 1 < len(set(folders))


def _class_name(cell: str) -> str | None:
    """None for a missing label. A column of numbers with gaps is often saved as 1.0, 2.0."""
    return None if MISSING.fullmatch(cell) else normalised(re.sub(r"^(\d+)[.,]0+$", r"\1", cell))

"""Parquet files, as the Hugging Face Hub stores image datasets."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mnistlab.data.contents import NO_LABEL, Contents, Label, Part, labelled
from mnistlab.data.dataset import Note
from mnistlab.data.formats.arrays import from_arrays, shaped, without_placeholders
from mnistlab.data.formats.tables.columns import (
    choose_one,
    column_named,
    could_be_classes,
    is_one_to_one,
    names_labels,
    split_column,
)
from mnistlab.data.names import natural_order, some_of, split_of
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

if TYPE_CHECKING:
    from mnistlab.data.formats.parquet.file import Shard

SUFFIXES = (".parquet", ".pq")

Cells = dict[str, list[Any]]


def holds_images(path: Path) -> bool:
    with _open(path) as shard:
        return bool(shard.image_columns)


def read(source: Path, files: Sequence[Path], reading: Reading) -> Contents:
    by_file, notes = _splits_by_name(source, files)
    parts: list[Part] = []
    column, classes = "", None
    for path, split in by_file.items():
        with _open(path) as shard:
            part, columns = Part(str(path), shard.images(reading), None, split), shard.plain_columns()
        if found := _split_column(shard, columns):
            del columns[found[0]]
            part = part._replace(split=found[1])
        if not parts:
            column = _label_column(shard, columns, reading.label_column)
            classes = shard.class_names.get(column)
        elif shard.class_names.get(column, classes) != classes:
            raise InputError(f"{path} names other classes than {parts[0].source}\nExport both alike.")
        if column in columns and (labels := _labels(path, columns[column], classes)):
            part = part._replace(labels=labels)
            if lost := [f"{path.name}#{row}" for row, label in enumerate(labels, 1) if label is None]:
                notes.append(Note.left_out(len(lost), "row", "no label", lost))
        parts.append(part)

    if len(kinds := {isinstance(part.images, np.ndarray) for part in parts}) > 1:
        raise InputError(f"{source} holds both image files and lists of pixels\nExport all its files alike.")
    if kinds.pop():
        contents = from_arrays(source, parts, reading, (), classes)
    else:
        contents = labelled(source, without_placeholders(parts), reading, classes)
    return replace(contents, sources=[*map(str, files)], notes=[*contents.notes, *notes])


def images(path: Path, reading: Reading) -> list[Part]:
    with _open(path) as shard:
        parts = [Part(str(path), shard.images(reading), None)]
    return shaped(parts, reading)[0] if isinstance(parts[0].images, np.ndarray) else parts


def _open(path: Path) -> AbstractContextManager[Shard]:
    from mnistlab.data.formats.parquet.file import open_shard  # brings in pyarrow

    return open_shard(path)


def _splits_by_name(source: Path, files: Sequence[Path]) -> tuple[dict[Path, str], list[Note]]:
    """Each file's split, by its name or its folder's, with the training set's first."""
    if source in files:
        return {source: "train"}, []
    in_split = {file: split_of(file.parent.name) if file.parent != source else None for file in files}
    if len(homes := {str(file.parents[bool(split)]) for file, split in in_split.items()}) > 1:
        raise InputError(f"{source} holds several Parquet datasets: {some_of(sorted(homes), 10)}\nGive one.")
    ordered = sorted(files, key=lambda file: natural_order(str(file)))
    named = {file: split_of(file.stem) or in_split[file] for file in ordered}
    strays = [file for file in ordered if not named[file] and "train" in named.values()]
    splits = {file: named[file] or "train" for file in ordered if file not in strays}
    names = [file.name for file in strays]
    notes = [Note.left_out(len(names), "file", "no split in the name", names)] if names else []
    return dict(sorted(splits.items(), key=lambda item: item[1] != "train")), notes


def _split_column(shard: Shard, columns: Cells) -> tuple[str, list[str]] | None:
    names = [name for name, cells in columns.items() if isinstance(cells[0], str) and not names_labels(name)]
    texts = {place: [*map(str, columns[name])] for place, name in enumerate(names)}
    found = split_column(shard.path, texts, lambda row: row + 1)
    return found and (names[found[0]], found[1])


def _label_column(shard: Shard, columns: Cells, wanted: str | None) -> str:
    if wanted:
        if (place := column_named(wanted, shard.names)) is None or shard.names[place] not in columns:
            raise choose_one(shard.path, f"has no column {wanted!r} with one label a row", shard.names)
        return shard.names[place]
    declared = [name for name in shard.class_names if name in columns]
    plain = [name for name in columns if names_labels(name)]
    choices = [name for name in declared if name in plain] or declared or plain
    if not choices and len(columns) == 1:
        choices = [name for name, cells in columns.items() if could_be_classes([*map(str, cells)])]
    if not columns:
        raise InputError(f"{shard.path} has no column with one label a row\n`mnistlab predict` takes it.")
    if not choices or not all(is_one_to_one(columns[choices[0]], columns[other]) for other in choices[1:]):
        raise choose_one(shard.path, "does not say which column holds the labels", shard.names)
    return min(choices, key=lambda name: not isinstance(columns[name][0], str))  # names before numbers


def _labels(path: Path, cells: list[Any], classes: list[str] | None) -> list[Label] | None:
    known: dict[Any, Label] = {}
    for cell in dict.fromkeys(cells):
        if cell in (None, "") or (classes and cell == NO_LABEL) or (type(cell) is float and math.isnan(cell)):
            continue
        label = (
            str(cell) if type(cell) is bool else int(cell) if type(cell) is float and cell % 1 == 0 else cell
        )
        if type(label) not in (int, str) or (classes and label not in range(len(classes))):
            raise InputError(
                f"{path}, row {cells.index(cell) + 1}: the label {cell!r:.40} is not a class\n"
                "Correct the row, or name another column: dataset.label_column=NAME"
            )
        known[cell] = label
    return [known.get(cell) for cell in cells] if known else None

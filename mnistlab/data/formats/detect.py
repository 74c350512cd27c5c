"""Choosing the reader for a path."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mnistlab.data.contents import Contents, Part
from mnistlab.data.formats import cifar, dsdl, folders, idx, npz, parquet
from mnistlab.data.formats.arrays import shaped
from mnistlab.data.formats.findings import unknown_file, with_findings
from mnistlab.data.formats.folders.areas import finder_for
from mnistlab.data.formats.folders.classes import LAYOUT
from mnistlab.data.formats.folders.tabled import tables_among
from mnistlab.data.formats.tables import pixels, rows
from mnistlab.data.formats.tables.labels import FileTable
from mnistlab.data.images.walk import Tree, scan
from mnistlab.data.names import by_split, split_named_in
from mnistlab.data.reading import RULES, Reading
from mnistlab.errors import InputError

NUMPY = (".npz", ".npy")
ARCHIVES = (".tar.gz", ".tgz", ".tar")
READABLE = (".npz", *rows.SHEETS, *dsdl.SUFFIXES, *ARCHIVES, *parquet.SUFFIXES)


def read(path: Path, reading: Reading) -> Contents:
    with _readable(path):
        return _read_folder(path, reading) if path.is_dir() else _read_file(path, reading)


def holds_many_images(path: Path) -> bool:
    return path.name.lower().endswith((*NUMPY, *rows.SUFFIXES, *parquet.SUFFIXES)) or idx.is_images(path)


def read_images(path: Path, reading: Reading) -> list[Part]:
    """The images in a file that `holds_many_images`, in their order and without their labels."""
    name = path.name.lower()
    with _readable(path):
        if name.endswith(parquet.SUFFIXES):
            return parquet.images(path, reading)
        if name.endswith(rows.SUFFIXES) and not (holds_pixels := pixels.holds_pixels(path, reading)):
            root = scan(Path(reading.image_root or path.parent)).root
            if table := FileTable.read(path, finder_for(root), reading):
                return [Part(str(path), table.every_file(), None)]
            if holds_pixels is False:
                raise _lists_nothing(path, root.path)
        reader = npz if name.endswith(NUMPY) else pixels if name.endswith(rows.SUFFIXES) else idx
        return shaped(reader.images(path, reading), reading)[0]


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.ENOSPC:  # the cache's trouble, not the source's
            raise
        raise InputError(
            f"{error.filename or path} cannot be read: {error.strerror or error}\n"
            "Check the path and its permissions."
        ) from error


def _read_file(path: Path, reading: Reading) -> Contents:
    name = path.name.lower()
    if name.endswith(".npz"):
        return npz.read(path, reading)
    if name.endswith(dsdl.SUFFIXES):
        return dsdl.read(path, reading)
    if name.endswith(ARCHIVES):
        return cifar.read(path)
    if name.endswith(parquet.SUFFIXES):
        return parquet.read(path, [path], reading)
    if name.endswith(rows.SUFFIXES):
        return _read_table(path, reading)
    if idx.NAME.fullmatch(path.name) and idx.is_images(path):
        return idx.read(path.parent, idx.same_set(path), reading)
    if idx.NAME.fullmatch(path.name) or name.endswith(".npy"):
        raise InputError(f"{path} is one of several files of a dataset\nGive their folder: {path.parent}")
    raise unknown_file(path)


def _read_table(path: Path, reading: Reading) -> Contents:
    if not (holds_pixels := pixels.holds_pixels(path, reading)):
        tree = scan(Path(reading.image_root or path.parent))
        if FileTable.read(path, finder_for(tree.root), reading):
            listed = replace(reading, labels="tables", rules=RULES)
            return _with_folders(folders.read(tree.root, [path], listed), tree)
        if holds_pixels is False:
            raise _lists_nothing(path, tree.root.path)
    return pixels.read(path, {"train": path}, reading)


def _read_folder(path: Path, reading: Reading) -> Contents:
    if files := idx.files_in(path):
        return idx.read(path, files, reading)
    if dsdl.files_in(path, reading):
        return dsdl.read(path, reading)
    tree = scan(path)
    shards = [Path(file) for file in tree.others if file.lower().endswith(parquet.SUFFIXES)]
    refusal = InputError(f"{path} holds no images\n{LAYOUT}")
    # Beside Parquet files of images, any image files only illustrate them.
    illustrations = bool(shards) and not reading.first_rules and parquet.holds_images(shards[0])
    if tree.root.has_images and not illustrations:
        try:
            return _with_folders(folders.read(tree.root, tables_among(tree.others), reading), tree)
        except folders.NoLabels as error:
            refusal = error
    if contents := _read_arrays(tree, reading):
        return _with_folders(contents, tree)
    if shards and (not tree.root.has_images or parquet.holds_images(shards[0])):
        return _with_folders(parquet.read(path, shards, reading), tree)
    raise with_findings(refusal, tree, READABLE)


def _read_arrays(tree: Tree, reading: Reading) -> Contents | None:
    """Tables of pixels or .npy files, in the nearest folder that has one for training."""
    files = [Path(file) for file in tree.others if file.lower().endswith((*rows.SHEETS, ".npy"))]
    files.sort(key=lambda file: (len(file.parts), file.suffix == ".npy"))
    if not (train := next((file for file in files if split_named_in(file.name) == "train"), None)):
        return None
    if train.suffix == ".npy":
        return npz.read(train.parent, reading)
    if pixels.holds_pixels(train, reading) is False:
        return None
    tables = [file for file in files if file.parent == train.parent and file.suffix != ".npy"]
    return pixels.read(train.parent, by_split(tables), reading)


def _with_folders(contents: Contents, tree: Tree) -> Contents:
    return replace(contents, sources=[*tree.visited, *contents.sources])


def _lists_nothing(table: Path, folder: Path) -> InputError:
    return InputError(
        f"{table} holds no pixels, and lists none of the images in {folder}\n"
        "Set dataset.image_root to the images' folder, or dataset.image_column to the column that names them."
    )

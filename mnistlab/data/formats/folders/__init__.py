"""Folders of image files, whose classes are in the folders' names, in tables or in the files' names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mnistlab.data.contents import Contents, Part, labelled
from mnistlab.data.dataset import SPLITS, Note
from mnistlab.data.formats.folders import classes, first_rules
from mnistlab.data.formats.folders.areas import Area, areas_in, finder_for
from mnistlab.data.formats.folders.tabled import Tables
from mnistlab.data.images.walk import Folder
from mnistlab.data.names import natural_order
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

Labels = dict[str, str]  # each file's class, in the files' natural order
FROM_NAMES = Note("labels from the files' names")


class NoLabels(InputError):
    """The folder may yet be a dataset of another kind."""


def read(root: Folder, table_paths: Sequence[Path], reading: Reading) -> Contents:
    if reading.first_rules and (as_it_was := first_rules.read(root)):
        return _contents(root.path, as_it_was, reading)
    paths = table_paths if reading.labels in (None, "tables") else []
    tables = Tables(paths, finder_for(root), reading)
    by_split: dict[str, Labels] = {split: {} for split in SPLITS}
    trained: set[str] = set()
    notes: list[Note] = []
    for area in areas_in(root):
        labels = _labels(area, tables, trained, reading, notes)
        if area.split in ("train", None):
            trained.update(labels.values())
            for split, some in tables.split(labels).items():
                by_split[split] |= some
        else:
            by_split[area.split] |= labels
        notes += _left_out(root.path, area.folder, labels)
    _check_letter_case(root.path, by_split)
    notes = [*tables.notes(root.path), *dict.fromkeys(notes)]
    return replace(_contents(root.path, by_split, reading), sources=[*map(str, paths)], notes=notes)


def _labels(area: Area, tables: Tables, trained: set[str], reading: Reading, notes: list[Note]) -> Labels:
    """From class folders unless a table outranks them, else from a table, else from the files' names."""
    parent, training = classes.unwrapped(area.folder, trained), area.split == "train"
    files = [*parent.all_images()]
    known = any(folder.path.name in trained for folder in parent.folders)
    objection = classes.objection(parent, reading.labels == "folders" or known, training and not trained)
    folders = classes.by_folder(parent) if area.split and not objection and reading.labels != "names" else {}

    if listed := tables.labels(files, folders, area.split):
        return listed
    if training and tables.are_required:
        tables.raise_problem()
        raise NoLabels(
            f"no table lists the images in {area.folder.path} with labels\n"
            "Add one, or say which column names the files: dataset.image_column=NAME"
        )
    if folders:
        return folders
    lone = training and len(parent.folders) == 1 and not parent.images
    pool, insisted = classes.is_pool(parent.folders[0] if lone else parent), reading.labels == "names"
    may_be_named = area.split and (insisted or (pool and not reading.labels))
    if may_be_named and (named := classes.by_name(files, () if training else trained, insisted)):
        notes.append(FROM_NAMES)
        return named

    if area.split:
        tables.raise_problem(None if training else area)
    if not training and (pool or classes.is_unlabelled_folder(area.folder.path.name)):
        return {}
    if not area.split:
        raise InputError(
            f"{area.folder.path} holds images, but it lies beside the training set and is not a split\n"
            "Move it away, or name it train, val or test."
        )
    refusal = str(objection or f"the files' names in {parent.path} hold no classes\n{classes.LAYOUT}")
    cause, _, advice = refusal.partition("\n")
    raise NoLabels("\n  ".join([cause, *tables.findings()]) + f"\n{advice}")


def _left_out(root: Path, folder: Folder, labels: Labels) -> list[Note]:
    if not (files := [file for file in folder.all_images() if file not in labels]):
        return []
    if not labels and folder.path != root:
        return [Note.left_out(len(files), "image", "no label", (f"{folder.path.relative_to(root)}/",))]
    return [Note.left_out(len(files), "image", "no label", tuple(f[len(str(root)) + 1 :] for f in files))]


def _check_letter_case(source: Path, by_split: dict[str, Labels]) -> None:
    trained = {*by_split["train"].values()}
    spellings = {name.casefold(): name for name in trained}
    for split, labels in by_split.items():
        for name in sorted({*labels.values()} - trained):
            if other := spellings.get(name.casefold()):
                raise InputError(
                    f"{name!r} in the {split} split of {source} and {other!r} in the training split "
                    "differ only in letter case\nSpell the class one way."
                )


def _contents(source: Path, by_split: dict[str, Labels], reading: Reading) -> Contents:
    """Images are ordered by class and then by name, however they were labelled."""
    parts = []
    for split, labels in by_split.items():
        by_class: dict[str, list[str]] = {name: [] for name in sorted({*labels.values()}, key=natural_order)}
        for file, name in labels.items():
            by_class[name].append(file)
        if files := [file for some in by_class.values() for file in some]:
            parts.append(Part(str(source), files, [labels[file] for file in files], split))
    return labelled(source, parts, reading)

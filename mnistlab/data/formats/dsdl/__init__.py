"""The classification subset of DSDL 0.5: YAML files, one for each split, that list images and labels."""

import re
from dataclasses import replace
from pathlib import Path

from mnistlab.data import limits
from mnistlab.data.contents import Contents, labelled
from mnistlab.data.dataset import SPLITS
from mnistlab.data.formats.dsdl.documents import SUFFIXES as SUFFIXES
from mnistlab.data.formats.dsdl.samples import read_set
from mnistlab.data.names import SPLIT_SPELLINGS, split_named_in
from mnistlab.data.reading import Reading
from mnistlab.data.text import read_text
from mnistlab.errors import InputError

PLACES = ("*", "set-*/*", "dsdl/*", "dsdl/*/*")


def files_in(folder: Path, reading: Reading) -> list[Path]:
    """The descriptions of training sets, but not their sample lists or anyone's `train.yaml` settings."""
    found = (path for place in PLACES for path in sorted(folder.glob(f"{place}.y*ml")))
    named = (path for path in found if path.name[0] != "." and split_named_in(path.stem) == "train")
    return [
        path for path in named if "sample-type" in read_text(path, limits.YAML_BYTES, reading.text_encoding)
    ]


def read(path: Path, reading: Reading) -> Contents:
    if path.is_dir():
        path, *others = files_in(path, reading)
        if others:
            raise InputError(f"{path} and {others[0]} both describe a training set\nGive one as DATASET.")
    sources: list[Path] = []
    sets = {split: read_set(file, reading, sources) for split, file in _sibling_sets(path, sources).items()}
    classes, _ = next(iter(sets.values()))
    for split, (own_classes, _) in sets.items():
        if own_classes != classes:
            raise InputError(
                f"the {split} set of {path} has other classes\nUse one class domain for all sets."
            )
    parts = [part._replace(split=split) for split, (_, part) in sets.items()]
    return replace(labelled(path, parts, reading, classes), sources=[*map(str, sources)])


def _sibling_sets(path: Path, sources: list[Path]) -> dict[str, Path]:
    """The files whose names, and their folders', differ from `path`'s only in the split."""
    nested = path.parent.name.lower().removeprefix("set").lstrip("-_") in SPLIT_SPELLINGS
    base = path.parent.parent if nested else path.parent

    def pattern(file: Path) -> list[str]:
        words = re.split(r"[\W_]+", str(file.relative_to(base).with_suffix("")).lower())
        return ["*" if word in SPLIT_SPELLINGS else word for word in words]

    found: dict[str, Path] = {}
    for file in [path, *sorted(base.glob("*/*.y*ml" if nested else "*.y*ml"))]:
        if file.name[0] != "." and pattern(file) == pattern(path):
            found.setdefault(
                split_named_in(file.stem) or (nested and split_named_in(file.parent.name)) or "train", file
            )
    sources += sorted({base, *(file.parent for file in found.values())})
    return {split: found[split] for split in SPLITS if split in found} or {"train": path}

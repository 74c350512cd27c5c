"""The config groups, and the options that each has."""

import re
import sys
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from mnistlab import pretrained
from mnistlab.errors import InputError
from mnistlab.files import shipped

GROUPS = ("model", "dataset", "loss", "step", "optimizer", "schedule", "device", "experiment")


class ModelFile(NamedTuple):
    """A model or a step that is named as FILE.py:NAME."""

    root: Path  # from which it is imported
    target: str

    @classmethod
    def named(cls, choice: str) -> ModelFile | None:
        if not (match := re.fullmatch(r"(.+\.py)(?::(.*))?", choice)):
            return None
        file, name = Path(match[1]).expanduser().absolute(), match[2]
        if not file.is_file():
            raise InputError(f"there is no file {file}")
        if not (name and name.isidentifier()):
            raise InputError(
                f"{choice} does not name a class or function\nWrite it as {match[1]}:Net, "
                f"or run a whole script with: mnistlab run {match[1]}"
            )
        if not file.stem.isidentifier() or file.stem in (
            "mnistlab",
            "numpy",
            "torch",
            *sys.stdlib_module_names,
        ):
            raise InputError(
                f"{file.name} cannot be imported under that name\nRename it, for example to my_net.py"
            )
        root, parts = file.parent, [file.stem, name]
        while (root / "__init__.py").is_file() and root.name.isidentifier():  # for its relative imports
            root, parts = root.parent, [root.name, *parts]
        return cls(root, ".".join(parts))


def option_files(group: str, config_dir: Path | None = None) -> list[Path]:
    folders = [shipped("conf"), *filter(None, [config_dir])]
    return [file for folder in folders for file in (folder / group).glob("*.yaml")]


def options(group: str, config_dir: Path | None = None) -> list[str]:
    return sorted({file.stem for file in option_files(group, config_dir)})


@cache
def builtin_options(group: str) -> list[dict[str, Any]]:
    """The settings of mnistlab's own models or losses, without the options that only stand for another."""
    import yaml  # slow, and the command line starts without it

    documents = [yaml.safe_load(file.read_bytes()) for file in sorted(option_files(group))]
    return [document for document in documents if "_target_" in document]


def builtin_targets() -> list[str]:
    shipped_ones = [option["_target_"] for group in ("model", "loss") for option in builtin_options(group)]
    return [*shipped_ones, pretrained.TARGET]

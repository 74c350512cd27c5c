"""A class domain: the classes, and the ways in which a label may name one."""

import re
from dataclasses import dataclass
from pathlib import Path

from mnistlab.data.formats.dsdl.definitions import Definitions
from mnistlab.data.formats.dsdl.documents import required
from mnistlab.data.names import normalised
from mnistlab.errors import InputError, unknown


@dataclass(frozen=True)
class Domain:
    name: str
    index: dict[str, int]  # of each class, by name

    def label(self, value: object) -> int:
        if isinstance(value, str):
            name = normalised(value)
            if name in self.index:
                return self.index[name]
            domain, qualified, name = name.rpartition("::")
            if qualified and domain != self.name:
                raise InputError(f"the label '{value}' is not of the domain {self.name}\nCorrect its prefix.")
            if name in self.index:
                return self.index[name]
            if not (qualified and re.fullmatch("[0-9]{1,18}", name)):
                raise unknown("class", name, self.index)
            value = int(name)
        if type(value) is not int:
            raise InputError("the label is not one name or one number\nGive each sample one class.")
        if not 1 <= value <= len(self.index):
            raise InputError(
                f"the label {value} is outside 1 to {len(self.index)}\n"
                "In DSDL a number is an index that counts from 1. To mean a class's name, put it in quotes."
            )
        return value - 1


def read_domain(path: Path, name: str, definitions: Definitions) -> Domain:
    if name not in definitions:
        raise InputError(
            f"{path}: the label's class domain '{name}' is not defined\n"
            "Define or $import it, and name it in the sample type, as in Sample[cdom=Digits]."
        )
    index: dict[str, int] = {}
    for place, listed in enumerate(required(path, definitions[name], "classes", list)):
        if not isinstance(listed, str | int) or index.setdefault(normalised(str(listed)), place) != place:
            raise InputError(
                f"{path}: class {place + 1} of {name} is a repeat, or not a name\nList each name once."
            )
    return Domain(name, index)

"""Which fields of a sample hold its image and its label."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnistlab.data import limits
from mnistlab.data.formats.dsdl.definitions import Definitions
from mnistlab.data.formats.dsdl.documents import required
from mnistlab.errors import InputError

OTHER_TASKS = {
    "BBox": "object detection",
    "RotatedBBox": "rotated object detection",
    "BBox3D": "3D object detection",
    "Polygon": "segmentation",
    "LabelMap": "semantic segmentation",
    "InstanceMap": "instance segmentation",
    "Keypoint": "keypoint detection",
    "Text": "text recognition",
    "Video": "video",
    "PointCloud": "point clouds",
}
STRUCT_FIELDS = 1000
TYPE_CHARACTERS = 1000

Keys = tuple[str, ...]  # the way to a value in a sample


@dataclass(frozen=True)
class Field:
    keys: Keys
    type: str
    arguments: dict[str, str]
    in_list: bool

    def of(self, sample: Any) -> object:
        for key in self.keys:
            if not isinstance(sample, dict) or sample.get(key) is None:
                raise InputError(f"'{key}' is missing\nEvery sample needs an image and a label.")
            sample = sample[key]
        return sample


def image_and_label(path: Path, sample_type: str, definitions: Definitions) -> tuple[Field, Field]:
    if (struct := _parse_type(sample_type, {})[0]) not in definitions:
        raise InputError(f"{path} has the sample type {struct}, which is not defined\nDefine or $import it.")
    fields: list[Field] = []
    for field in _fields(path, sample_type, {}, definitions, keys=(), in_list=False):
        fields.append(field)
        if len(fields) > STRUCT_FIELDS:
            raise InputError(
                f"{path}: {struct} has more than {STRUCT_FIELDS:,} fields\nRemove those not needed."
            )
    images, labels = ([field for field in fields if field.type == kind] for kind in ("Image", "Label"))

    if other := next((field for field in fields if field.type in OTHER_TASKS), None):
        task = f"{OTHER_TASKS[other.type]} (its samples have a {other.type})"
    elif len(images) != 1 or images[0].in_list or not labels:
        task = f"samples with the field types {', '.join(field.type for field in fields[1:]) or 'none'}"
    elif len(labels) > 1 or labels[0].in_list:
        task = "multi-label classification"
    else:
        return images[0], labels[0]
    raise InputError(
        f"{path} describes {task}\nmnistlab reads image classification: one Image and one Label a sample."
    )


def _parse_type(text: str, scope: dict[str, str]) -> tuple[str, dict[str, str]]:
    """`Label[dom=$cdom]` as its name and arguments, with each `$parameter` looked up in `scope`."""
    name, _, inside = re.sub(r"\s", "", text).partition("[")
    arguments = re.findall(r"(?:^|,)(?:(\w+)=)?([^,\[\]]+(?:\[.*\])?)", inside[:-1])
    return name, {
        key or "etype": re.sub(r"\$(\w+)", lambda match: scope.get(match[1], match[0]), value)
        for key, value in arguments
    }


def _fields(
    path: Path, text: str, scope: dict[str, str], definitions: Definitions, keys: Keys, in_list: bool
) -> Iterator[Field]:
    """Every field of a type, through lists and nested structs."""
    if len(keys) > limits.YAML_DEPTH or len(text) > TYPE_CHARACTERS:
        raise InputError(
            f"{path}: the type of '{keys[0] if keys else 'sample-type'}' has no end\nSimplify it."
        )
    name, arguments = _parse_type(text, scope)
    yield Field(keys, name, arguments, in_list)
    if name == "List":
        yield from _fields(path, arguments.get("etype", ""), scope, definitions, (*keys, "[]"), in_list=True)
    elif name in definitions:
        for key, member in required(path, definitions[name], "$fields", dict).items():
            yield from _fields(path, str(member), arguments, definitions, (*keys, key), in_list)

"""YAML and JSON files as plain data, within limits, and without running anything."""

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from mnistlab.data import limits
from mnistlab.data.text import read_text, yaml_problem
from mnistlab.errors import InputError

SUFFIXES = (".yaml", ".yml")
KINDS: dict[type, str] = {dict: "a mapping", list: "a list", str: "text"}


class Loader(yaml.CSafeLoader):
    """Keeps `no`, `007` and `1.10` as the class names that they are; YAML 1.1 would convert them."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]


for tag, pattern in {"int": r"0|-?[1-9][0-9]{0,17}", "null": r"|~|null", "merge": "<<"}.items():
    Loader.add_implicit_resolver(f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})$"), None)


def read_document(path: Path, encoding: str | None) -> Any:
    text = read_text(path, limits.YAML_BYTES, encoding)
    try:
        if path.suffix.lower() == ".json":
            return json.loads(text)
        _check_limits(path, text)
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        raise InputError(
            f"{yaml_problem(path, error)}\nCorrect the YAML: indent with spaces, and use no custom tags."
        ) from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} cannot be parsed: {error}\nCorrect its syntax.") from error


def required[T](path: Path, mapping: object, key: str, kind: type[T]) -> T:
    if not isinstance(mapping, dict) or not isinstance(value := mapping.get(key), kind):
        raise InputError(
            f"{path}: '{key}' is missing, or is not {KINDS[kind]}\nCheck its spelling and indentation."
        )
    return value


def as_list(value: object) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list) else [value]) if item is not None]


def _check_limits(path: Path, text: str) -> None:
    """Count what aliases would expand to, from the parser's events, before anything is built."""
    nodes = aliased = 0
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, Loader):
        if isinstance(event, yaml.ScalarEvent):
            nodes += 1
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, nodes))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = nodes - start
        elif isinstance(event, yaml.AliasEvent):
            nodes += sizes.get(event.anchor, 1)
            aliased += sizes.get(event.anchor, 1)
        if len(open_collections) > limits.YAML_DEPTH:
            raise InputError(f"{path} is nested past the limit of {limits.YAML_DEPTH} levels\nFlatten it.")
        if aliased > limits.YAML_ALIASED_NODES:
            raise InputError(
                f"the aliases in {path} expand past the limit of {limits.YAML_ALIASED_NODES:,} values\n"
                "Write the values out."
            )

"""Nested settings as dotted keys."""

from collections.abc import Mapping
from typing import Any

import yaml


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def updated(tree: Mapping[str, Any], key: str, value: Any) -> dict[str, Any]:
    """A copy with one dotted key set. A section that is missing is made, and left for the schema to judge."""
    head, _, rest = key.partition(".")
    section = tree[head] if isinstance(tree.get(head), Mapping) else {}
    return {**tree, head: updated(section, rest, value) if rest else value}


def as_yaml(tree: Mapping[str, Any]) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)


def targets(tree: Any) -> list[Any]:
    """Every `_target_`, however deep."""
    if isinstance(tree, Mapping):
        return ([tree["_target_"]] if "_target_" in tree else []) + targets(list(tree.values()))
    return [target for item in tree for target in targets(item)] if isinstance(tree, list | tuple) else []


def reads_environment(tree: Any) -> bool:
    """Whether it may hold `${oc.env:NAME}`, however that is put together."""
    return all(part in repr(tree) for part in ("${", "oc.env"))

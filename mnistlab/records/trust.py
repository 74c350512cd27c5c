"""Telling this user's runs from others, whose configs may neither run code nor read the environment."""

import hmac
import json
import secrets
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from filelock import FileLock
from platformdirs import user_state_path

from mnistlab.config.groups import builtin_targets
from mnistlab.config.tree import flatten, reads_environment, targets
from mnistlab.errors import InputError
from mnistlab.files import replacing

if TYPE_CHECKING:  # listings need the key, and not pydantic
    from mnistlab.records.receipt import Setup


def foreign_targets(config: dict[str, Any]) -> list[Any]:
    """An exact match only: Hydra would follow `mnistlab.os.system`. No built-in takes a nested target."""
    tops = [section.get("_target_") for section in config.values() if isinstance(section, dict)]
    nested = targets([list(section.values()) for section in config.values() if isinstance(section, dict)])
    script = [flatten(config).get("script.file", "a script")] if "script" in config else []
    return (
        script
        + [target for target in tops if target is not None and target not in builtin_targets()]
        + nested
    )


def _environment_keys(config: dict[str, Any]) -> list[str]:
    """A script's arguments are never interpolated."""
    return [
        key for key, value in flatten(config).items() if reads_environment(value) and key != "script.args"
    ]


def _key(create: bool) -> bytes:
    path = user_state_path("mnistlab") / "key"
    if create and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                with replacing(path) as draft:
                    draft.touch(0o600)
                    draft.write_bytes(secrets.token_bytes(32))
    return path.read_bytes()


def signature(document: object, create: bool = False) -> str | None:
    """A mark that only this user can make, or None if there is no key and nowhere to keep one."""
    signed = json.dumps(document, sort_keys=True)
    with suppress(OSError):
        return hmac.new(key, signed.encode(), "sha256").hexdigest() if (key := _key(create)) else None
    return None


def _sealed(setup: Setup) -> list[object]:
    """A script's saved configuration files and variables can select code, so they are sealed too."""
    sealed: list[object] = [(each.config, each.sources) for each in setup.lineage()]
    if setup.script and setup.has_script_context:
        sealed.append(setup.model_dump(include={"inputs", "context"}))
    return sealed


def seal(setup: Setup) -> str | None:
    """It differs from the seals of 0.2.0 and before, whose runs alone may have a verdict without one."""
    return signature({"lineage": _sealed(setup)}, create=True)


def is_own(setup: Setup, mark: str | None) -> bool:
    return mark is not None and mark in map(signature, ({"lineage": _sealed(setup)}, _sealed(setup)))


def needs_code(setup: Setup) -> bool:
    return any(foreign_targets(each.config) for each in setup.lineage())


def admit(setup: Setup, trust_code: bool, replaced: Collection[str] = ()) -> None:
    """Refuse what another's run may not do. `replaced` keys go unused."""
    for each in setup.lineage():
        if keys := [k for k in _environment_keys(each.config) if not (k.startswith("run.") or k in replaced)]:
            raise InputError(f"{keys[0]} comes from the environment, which is only read for your own runs")
        if (foreign := foreign_targets(each.config)) and not trust_code:
            raise InputError(
                f"this run needs code that is not part of mnistlab: {foreign[0]!s:.100}\n"
                "Read it, then pass --trust-code. It runs with your rights, and could forge its own verdict"
            )

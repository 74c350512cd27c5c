"""Flags, each of which is shorthand for one config key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from mnistlab.arguments import plain
from mnistlab.errors import InputError, unknown

KEYS = {
    "max_epoch": "trainer.max_epochs",
    "epochs": "trainer.max_epochs",
    "batch_size": "trainer.batch_size",
    "learning_rate": "optimizer.lr",
    "lr": "optimizer.lr",
    "hidden_size": "model.hidden_size",
    "precision": "precision",
    "device_id": "device.id",
    "disable_graph": "trainer.graph",
    "log_verbosity": "run.verbosity",
    "name": "run.name",
    "seed": "seed",
    "world_size": "distributed.world_size",
}


def is_script(word: str | None) -> bool:
    return word is not None and word.endswith(".py") and "=" not in word


@dataclass(frozen=True)
class Request:
    """A job as the user put it. Model and dataset may be left to an experiment."""

    model: str | None = None
    dataset: str | PathLike[str] | None = None
    overrides: Sequence[str] = ()
    flags: Mapping[str, Any] = field(default_factory=dict)
    config_dir: str | PathLike[str] | None = None

    @property
    def is_script(self) -> bool:
        """Then the other words are its arguments."""
        return is_script(self.model)

    def roots(self) -> list[Path]:
        """Where the user's own modules may lie."""
        return [Path.cwd(), *([Path(self.config_dir).absolute()] if self.config_dir else [])]

    def settings(self) -> dict[str, Any]:
        """The flags that were given, by config key."""
        settings: dict[str, Any] = {}
        for flag, value in self.flags.items():
            if flag == "tags":
                if not isinstance(value or {}, Mapping):
                    raise InputError(f"tags is {value!r:.60}\nGive a dict, such as {{'team': 'a'}}")
                settings |= {"run.tags": {k: plain(v) for k, v in value.items()}} if value else {}
            elif flag not in KEYS:
                raise unknown("option", flag, [*KEYS, "tags"])
            elif flag == "disable_graph":
                settings |= {KEYS[flag]: False} if value else {}
            elif not isinstance(value, str | int | float | None):
                raise InputError(f"{flag} is {value!r:.60}\nGive one number or word")
            elif value is not None and settings.setdefault(KEYS[flag], value) is not value:
                raise InputError(f"{KEYS[flag]} is given twice: as {settings[KEYS[flag]]} and as {value}")
        return settings

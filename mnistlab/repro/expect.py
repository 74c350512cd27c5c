"""What a submission must be, beyond reproducible."""

from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Self, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator

from mnistlab.config.groups import builtin_options, builtin_targets
from mnistlab.config.schema import Config, describe, later_defaults
from mnistlab.config.tree import flatten
from mnistlab.data.limits import MIB
from mnistlab.data.text import read_text, yaml_problem
from mnistlab.errors import InputError
from mnistlab.records.receipt import Receipt, Record, Sha256

ADVICE = "Give dataset_digest, min_accuracy, or config with lines like trainer.max_epochs: {max: 3}"


class Stated(Record):
    @field_validator("*", mode="before")
    @classmethod
    def _not_empty(cls, value: Any) -> Any:
        """A value that was forgotten would let every submission pass."""
        if value is None:
            raise ValueError("it is empty; give a value, or leave the key out")
        return value


class Rule(Stated):
    min: float | None = None
    max: float | None = None
    one_of: Annotated[list[Any], Field(min_length=1)] | None = None

    def broken_by(self, value: Any) -> str | None:
        """What was expected instead."""
        if self.one_of is not None and value not in self.one_of:
            return " or ".join(map(str, self.one_of))
        number = isinstance(value, int | float)
        if self.min is not None and not (number and value >= self.min):
            return f"at least {self.min:g}"
        if self.max is not None and not (number and value <= self.max):
            return f"at most {self.max:g}"
        return None


def _as_rule(value: Any) -> Any:
    return value if isinstance(value, dict) else {"one_of": [value]}


def _declared(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        key, kinds = prefix + (field.alias or name), get_args(field.annotation) or [field.annotation]
        sections: list[Any] = [kind for kind in kinds if hasattr(kind, "model_fields")]
        yield from [inner for kind in sections for inner in _declared(kind, f"{key}.")] or [key]


def _known_keys() -> list[str]:
    """Those of the schema, and those that the built-in models and losses take."""
    options = [(group, option) for group in ("model", "loss") for option in builtin_options(group)]
    taken = [f"{group}.{key}" for group, option in options for key in option]
    taken += [
        f"model.{key}"
        for key in ("in_channels", "num_classes", "image_size", "pretrained", "revision", "digest")
    ]
    taken += [f"loss.{key}" for key in ("weight", "ignore_index", "reduction")]
    return sorted({*_declared(Config), *taken, "script.file", "script.args"} - {"run.tags"})


class Expectations(Stated):
    dataset_digest: Sha256 | None = None
    min_accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    allow_borrowed_weights: bool = False
    config: dict[str, Annotated[Rule, BeforeValidator(_as_rule)]] = Field(default_factory=dict)

    @classmethod
    def read(cls, path: Path, trust_code: bool = False) -> Self:
        try:
            # OmegaConf reads 1e-3 as a number, as it does in the configs; plain YAML does not.
            if not (document := OmegaConf.create(text := read_text(path, MIB))):
                raise InputError(f"{path} is empty\n{ADVICE}")
            expectations = cls.model_validate(OmegaConf.to_container(document))
            # Only this loader tells `seed:`, whose value was forgotten, from `seed: null`.
            typed = yaml.load(text, yaml.BaseLoader).get("config", {})
        except ValidationError as error:
            raise InputError(f"{path} does not hold expectations\n{describe(error)}\n{ADVICE}") from None
        except yaml.MarkedYAMLError as error:
            raise InputError(f"{yaml_problem(path, error)}\nCorrect the YAML, with plain spaces") from None
        except (OSError, yaml.YAMLError, OmegaConfBaseException, AssertionError) as error:
            raise InputError(f"{path} cannot be read as YAML: {error}") from None
        for key in expectations.config:
            if slip := expectations._slip(key, typed.get(key) == "", trust_code):
                raise InputError(f"{path} has a mistake under config, at '{key}'\n{slip}")
        return expectations

    def _slip(self, key: str, blank: bool, trust_code: bool) -> str | None:
        """What would fail every submission, or pass them all."""
        rule, known = self.config[key], _known_keys()
        if blank or not rule.model_fields_set:
            return "It is empty: give a value, or leave the key out"
        if rule.min is not None and rule.max is not None and rule.min > rule.max:
            return "Its min is above its max"
        if key in known or key.startswith("run.tags."):
            return None
        section, _, name = key.partition(".")
        inside = [other for other in known if other == f"{key}.name" or other.endswith(f".{key}")]
        nearest = inside or get_close_matches(key.lower(), known, n=1, cutoff=0.8)
        advice = f"Did you mean {nearest[0]}?" if nearest else "See: mnistlab config MODEL DATASET"
        if section not in ("model", "loss", "step") or not name:
            return f"No run has this key. {advice}"
        pinned = self.config.get(f"{section}._target_", Rule()).one_of or []
        if any(target not in builtin_targets() for target in pinned) or (trust_code and not nearest):
            return None  # the students' own code may take any key
        return f"No built-in {section} has this key. {advice}\nFor your own, give {section}._target_ too"

    def unmet(
        self, record: Receipt, recomputed_accuracy: float | None, recomputed_data: str | None
    ) -> list[str]:
        """Ancestors count too: the result owes as much to their data and settings."""
        found = [text for each in record.lineage() for text in self._broken(each)]
        if record.script and recomputed_data and self.dataset_digest not in (None, recomputed_data):
            found.append(f"it was trained on another dataset ({recomputed_data[:12]})")
        if self.min_accuracy is not None and (recomputed_accuracy or 0) < self.min_accuracy:
            accuracy = "unknown" if recomputed_accuracy is None else f"{recomputed_accuracy:.4f}"
            found.append(f"the recomputed accuracy is {accuracy}, not at least {self.min_accuracy:g}")
        return list(dict.fromkeys(found))

    def _broken(self, receipt: Receipt) -> Iterator[str]:
        if self.dataset_digest not in (None, digest := receipt.dataset.digest):
            yield f"it was trained on another dataset ({digest[:12]})"
        if receipt.parent and receipt.parent.relation == "weights" and not self.allow_borrowed_weights:
            yield "it starts from another run's weights"
        if any(name.endswith(".pt") for name in receipt.sources) and not self.allow_borrowed_weights:
            yield "it starts from a module that was stored with its weights"
        if receipt.pretrained and not self.allow_borrowed_weights:
            yield f"it starts from the pretrained weights {receipt.pretrained:.100}"
        # Either key alone can set a run's length, so both stand for what was really done.
        epochs = max((epoch.get("epoch", 0) for epoch in receipt.epochs), default=0)
        length = {"trainer.max_epochs": epochs or "absent", "trainer.max_steps": len(receipt.digests)}
        values = ({} if receipt.script else later_defaults()) | flatten(receipt.config) | length
        for key, rule in self.config.items():
            if wanted := rule.broken_by(value := values.get(key, "absent")):
                yield f"{key} is {value!s:.100}, not {wanted}"

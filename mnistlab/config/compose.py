"""Composing a config with Hydra: groups, then an experiment, then flags and overrides."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from hydra.initialize import get_gh_backup, restore_gh_from_backup
from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from mnistlab import pretrained
from mnistlab.config.flags import KEYS, Request
from mnistlab.config.groups import GROUPS, ModelFile, options
from mnistlab.config.schema import Config, parse
from mnistlab.config.tree import flatten, reads_environment, updated
from mnistlab.errors import InputError, unknown
from mnistlab.files import shipped

LABELS = ("run.name", "run.tags")
FROM_FILES = ("model", "step")  # the groups that take FILE.py:NAME
_composing = threading.Lock()  # Hydra keeps its state in globals


@dataclass(frozen=True)
class RunSpec:
    """All that a run is built from, whether it is new, resumed, scored or replayed."""

    stored: dict[str, Any]  # what may be written down: values from the environment stay as ${oc.env:...}
    roots: list[Path]  # where the user's own modules lie
    own: bool  # only a config that this user wrote may read the environment
    legacy: bool = False  # whether it keeps the rules of releases before 0.3
    changes: dict[str, Any] = field(default_factory=dict)  # by dotted key; they are never written down
    parsed: Config | None = None  # if the config is at hand already

    @cached_property
    def config(self) -> Config:
        if self.parsed:
            return self.parsed
        values = _resolve(self.stored) if self.own else self.stored
        for key, value in self.changes.items():
            values = updated(values, key, value)
        return parse(values)

    def changed(self, changes: dict[str, Any]) -> RunSpec:
        return replace(self, changes=self.changes | changes, parsed=None)


def compose(request: Request) -> RunSpec:
    config_dir = None if request.config_dir is None else Path(request.config_dir).absolute()
    if config_dir and not config_dir.is_dir():
        raise InputError(f"--config-dir {request.config_dir} is not a folder")
    with _composing, _readable_errors():
        overrides = [_parse(text) for text in request.overrides]
        choices, path = _choices(request, overrides, config_dir)
        edits = [override for override in overrides if not _chooses(override)]
        tree = _with_experiment(choices, edits, config_dir)
        settings = request.settings() | ({"dataset.source": path} if path else {})
        for key, value in settings.items():
            _apply_flag(tree, key, value, edits)
        files = {group: file for group in FROM_FILES if (file := ModelFile.named(choices.get(group, "")))}
        for group, file in files.items():
            OmegaConf.update(tree, f"{group}._target_", file.target, force_add=True)
            choices[group] = file.target.rpartition(".")[2]
        if _is_pretrained("model", choices.get("model", "")):
            _pin(tree, choices["model"].removeprefix(pretrained.PREFIX))
        if "name" not in tree.model:
            OmegaConf.update(tree, "model.name", choices.get("model", "model"), force_add=True)
        raw, resolved = _plain(tree, resolve=False), _plain(tree, resolve=True)
    raw, resolved = _with_labels(raw, settings), _with_labels(resolved, settings)
    _require_text(raw)
    _require_values(raw)
    config = parse(resolved)
    checked = config.model_dump(mode="json", by_alias=True, exclude_unset=True)
    roots = [*(file.root for file in files.values()), *request.roots()]
    return RunSpec(raw if reads_environment(raw) else checked, roots, own=True, parsed=config)


def _is_pretrained(group: str, choice: str) -> bool:
    return group == "model" and choice.startswith(pretrained.PREFIX) and not ModelFile.named(choice)


def _has_no_yaml(group: str, choice: str) -> bool:
    return bool(group in FROM_FILES and ModelFile.named(choice)) or _is_pretrained(group, choice)


def _pin(tree: DictConfig, name: str) -> None:
    """Name the very weights, and prepare the images as they expect, unless the user says otherwise."""

    def suggest(key: str, value: Any) -> None:
        if OmegaConf.select(tree, key) is None:
            OmegaConf.update(tree, key, value, force_add=True)

    keys, card = pretrained.pinned(name, tree.model.get("revision"))
    OmegaConf.update(tree, "model.revision", keys["revision"], force_add=True)  # a branch or tag may move
    for key, value in keys.items():
        suggest(f"model.{key}", value)
    suggest("model.input_size", list(card.input_size[1:]))
    suggest("dataset.fit", "shrink" if tree.dataset.size is None else "crop")
    suggest("dataset.size", tree.model.input_size)
    suggest("dataset.channels", card.input_size[0])
    if tree.dataset.channels == len(card.mean):
        suggest("dataset.mean", list(card.mean))
        suggest("dataset.std", list(card.std))


def _resolve(stored: dict[str, Any]) -> dict[str, Any]:
    """Fill in values from the environment. Labels stay text."""
    if not reads_environment(stored):
        return stored
    labels = {key: stored["run"][key.removeprefix("run.")] for key in LABELS}
    with _readable_errors():
        tree = OmegaConf.create(_with_labels(stored, _literal(labels)))
        return _with_labels(_plain(tree, resolve=True), labels)


def plain_overrides(texts: Sequence[str], allowed: Sequence[str]) -> dict[str, Any]:
    """Overrides for a stored run, whose config may only change in the `allowed` keys."""
    changes = {override.key_or_group: override.value() for override in map(_parse, texts)}
    for key in changes.keys() - set(allowed):
        raise InputError(f"{key} cannot change for a run that exists\nThese can: {', '.join(allowed)}")
    return changes


def _plain(tree: DictConfig, resolve: bool) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(tree, resolve=resolve))


def _with_labels(tree: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """With the name and the tags in `settings` as they are, whatever OmegaConf takes their text for."""
    if "run.name" in settings:
        tree = updated(tree, "run.name", settings["run.name"])
    if "run.tags" in settings:
        tree = updated(tree, "run.tags", tree["run"]["tags"] | settings["run.tags"])
    return tree


def _require_values(tree: dict[str, Any]) -> None:
    for key, value in flatten(tree).items():
        if value == MISSING and not key.startswith(LABELS):
            raise InputError(f"{key} has no value\nGive one as {key}=VALUE")


def _parse(text: str) -> Override:
    if "=" not in text and not text.startswith("~"):
        raise InputError(f"'{text}' is not an override\nOverrides look like KEY=VALUE, for example seed=1")
    try:
        override = OverridesParser.create().parse_overrides([_with_quotes(text)])[0]
    except HydraException:
        raise InputError(
            f"cannot read the override {text}\nQuote an unusual value: \"KEY='VALUE'\""
        ) from None
    if override.is_sweep_override():
        raise InputError(f"{text} gives several values, and one run takes one\nWrite a list as KEY=[A,B]")
    return override


def _with_quotes(text: str) -> str:
    """Hydra wants them round a value that is not ASCII. One that has none of its punctuation gets them."""
    key, _, value = text.partition("=")
    return f"{key}={_quoted(value)}" if not value.isascii() and set(value).isdisjoint("[]{},'\"") else text


def _require_text(tree: dict[str, Any]) -> None:
    """Bytes that are not in the locale's encoding could not be written to the receipt."""
    for key, value in flatten(tree).items():
        if re.search(r"[\ud800-\udfff]", f"{key}{value}"):
            raise InputError(f"{key}={value} is not text in this locale\nRename it, or set PYTHONUTF8=1")


def _chooses(override: Override) -> bool:
    return override.key_or_group in GROUPS and isinstance(override.value(), str | int)


def _choices(
    request: Request, overrides: list[Override], config_dir: Path | None
) -> tuple[dict[str, str], str | None]:
    """The option picked in each group, and DATASET if it is a path."""
    choices = {o.key_or_group: str(o.value()) for o in overrides if _chooses(o)}
    for group, given in (("model", request.model), ("dataset", request.dataset)):
        if given is not None and choices.setdefault(group, os.fspath(given)) != os.fspath(given):
            raise InputError(f"{group} is given twice, as {given} and as {group}={choices[group]}")
        if group not in choices and "experiment" not in choices:
            raise InputError(f"no {group} was given\nTry: mnistlab train cnn mnist-mini")
    path = None
    for group, choice in choices.items():
        if choice in options(group, config_dir) or _has_no_yaml(group, choice):
            continue
        if group != "dataset" or not (
            Path(choice).exists() or Path(choice).suffix or Path(choice).name != choice
        ):
            if config_dir and (other := config_dir / group / f"{choice}.yml").is_file():
                raise InputError(f"Hydra does not read {other}\nRename it to {choice}.yaml")
            if not config_dir and choice in options(group, Path("conf")):
                raise InputError(f"unknown {group} '{choice}', but ./conf has it\nAdd --config-dir conf")
            raise unknown(group, choice, options(group, config_dir))
        path, choices[group] = choice, "mnist"  # any option will do, as its source is replaced
    return choices, path


def _with_experiment(choices: dict[str, str], edits: list[Override], config_dir: Path | None) -> DictConfig:
    """An experiment's settings for its model or optimizer do not carry over to one chosen instead."""
    if "experiment" not in choices:
        return _hydra(choices, edits, config_dir)
    own = _hydra({"experiment": choices["experiment"]}, [], config_dir, choices_only=True)
    replaced = {g for g in ("model", "loss", "optimizer", "schedule") if choices.get(g, own[g]) != own[g]}
    tree = _hydra(choices, [o for o in edits if _group(o) not in replaced], config_dir)
    if replaced:
        plain = {group: choices[group] for group in replaced}
        without = _hydra(plain, [o for o in edits if _group(o) in replaced], config_dir)
        for group in replaced:
            tree[group] = _plain(without, resolve=False)[group]
    return tree


def _group(override: Override) -> str:
    return override.key_or_group.split(".")[0]


def _hydra(
    choices: dict[str, str], edits: list[Override], config_dir: Path | None, choices_only: bool = False
) -> DictConfig:
    entries = {"experiment": "experiment@_global_"}  # so that an experiment's file needs no package header
    listed = {group: choice for group, choice in choices.items() if not _has_no_yaml(group, choice)}
    picks = [f"{entries.get(group, group)}={_quoted(choice)}" for group, choice in listed.items()]
    picks += ["~model"] if "model" in choices.keys() - listed else []
    picks += [f"hydra.searchpath=[{_quoted(f'file://{config_dir}')}]"] if config_dir else []
    host = get_gh_backup()  # the caller may be a Hydra application itself
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(shipped("conf").absolute()), version_base="1.3"):
            try:
                tree = hydra.compose("config", picks + [str(o.input_line) for o in edits], choices_only)
            except HydraException:
                keys = flatten(_plain(hydra.compose("config", picks), resolve=False))
                for o in edits:
                    if not (o.is_add() or o.is_force_add() or o.key_or_group in keys):
                        raise _unknown_key(o.key_or_group, [*keys, *GROUPS]) from None
                raise
    finally:
        restore_gh_from_backup(host)
    return tree.hydra.runtime.choices if choices_only else tree


def _unknown_key(key: str, keys: list[str]) -> InputError:
    """The section is easily left out, as in lr=0.1, and what it holds depends on the option chosen."""
    section, _, name = key.rpartition(".")
    siblings = [other for other in keys if section and other.startswith(f"{section}.")]
    by_name = {other.rpartition(".")[2]: other for other in siblings or keys} | ({} if section else KEYS)
    if nearest := get_close_matches(name.lower(), by_name, n=1):
        advice = f"Did you mean '{by_name[nearest[0]]}'?"
    elif siblings:
        advice = f"Here {section} has {', '.join(by_name)}\nAdd a new key as +KEY=VALUE"
    else:
        advice = "List the keys with: mnistlab config MODEL DATASET\nAdd a new key as +KEY=VALUE"
    return InputError(f"unknown key '{key}'\n{advice}")


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _apply_flag(tree: DictConfig, key: str, value: Any, edits: list[Override]) -> None:
    for override in edits:
        if override.key_or_group == key and override.value() != value:
            raise InputError(f"{key} is given twice: as {value} and as {override.input_line}")
    if key == "model.hidden_size" and "hidden_size" not in tree.model:
        raise InputError("--hidden-size (-H) sets model.hidden_size, which this model does not have")
    OmegaConf.update(tree, key, _literal(value), force_add=True)


def _literal(value: Any) -> Any:
    """A flag's text is never an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


@contextmanager
def _readable_errors() -> Iterator[None]:
    try:
        yield
    except (YAMLError, UnicodeError) as error:
        raise InputError(f"a config file is not valid YAML in UTF-8\n{error}") from None
    except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
        raise InputError(f"the config cannot be composed: {str(error).splitlines()[0]}") from None

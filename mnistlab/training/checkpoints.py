"""Checkpoints: the state, the history and named extra values, in one safetensors file that checks itself."""

import hashlib
import json
import logging
from array import array
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mnistlab.errors import InputError
from mnistlab.files import require_format
from mnistlab.training.events import History, Tally
from mnistlab.training.tensors import Tensors, content_digest, read_tensors, write_tensors

log = logging.getLogger(__name__)

FORMAT = 1
REST = ".attributes.safetensors"
DIGESTS, ATTRIBUTES = "history/digests", "attributes/"


class Snapshot(NamedTuple):
    """What has changed in a model's plain attributes since it was built."""

    changes: dict[str, Any]  # JSON, by the path of what has changed
    arrays: Tensors
    unsaved: dict[str, str]  # what it has no JSON for: the kind of thing at each path
    alive: dict[str, Any]  # those things themselves, which serve only in this process

    def stored(self) -> tuple[Tensors, dict[str, Any]]:
        """As tensors and extras."""
        return {ATTRIBUTES + name: array for name, array in self.arrays.items()}, {"attributes": self.changes}

    @classmethod
    def split_off(cls, tensors: Tensors, extras: dict[str, Any]) -> tuple[Snapshot, Tensors]:
        """The snapshot, and the other tensors."""
        own = {
            name.removeprefix(ATTRIBUTES): array
            for name, array in tensors.items()
            if name.startswith(ATTRIBUTES)
        }
        others = {name: array for name, array in tensors.items() if not name.startswith(ATTRIBUTES)}
        return cls(extras.get("attributes", {}), own, {}, {}), others


class Weights(NamedTuple):
    """A trained model: its state dict in one file and, if it is not built in, the rest in another."""

    tensors: Tensors
    buffers: Tensors  # those that the state dict leaves out
    attributes: Snapshot | None

    def state_dict_only(self) -> Weights:
        """For another run to start from."""
        return Weights(self.tensors, {}, None)

    def save(self, path: Path) -> None:
        write_tensors(path, self.tensors)
        if self.attributes:
            arrays, extras = self.attributes.stored()
            write_tensors(path.with_suffix(REST), self.buffers | arrays, {"mnistlab": json.dumps(extras)})

    @classmethod
    def read(cls, path: Path) -> Weights:
        if not path.with_suffix(REST).is_file():
            return cls(read_tensors(path)[0], {}, None)
        rest, metadata = read_tensors(path.with_suffix(REST))
        attributes, buffers = Snapshot.split_off(rest, json.loads(metadata["mnistlab"]))
        return cls(read_tensors(path)[0], buffers, attributes)


class Checkpoint(NamedTuple):
    tensors: Tensors
    history: History
    extras: dict[str, Any]


def save(folder: Path, checkpoint: Checkpoint, keep: int) -> None:
    """Older checkpoints go only once the new one is whole."""
    tensors, history, extras = checkpoint
    tensors = tensors | {DIGESTS: np.array(history.digests, np.uint64)}
    position = {name: value for name, value in vars(history).items() if name != "digests"}
    text = json.dumps({"format": FORMAT, "history": position, "extras": extras}, default=asdict)
    folder.mkdir(exist_ok=True)
    path = folder / f"step-{history.step:010}.safetensors"
    write_tensors(path, tensors, {"mnistlab": text, "sha256": _checksum(tensors, text)})
    for old in [other for other in _saved(folder) if other <= path][:-keep]:
        old.unlink(missing_ok=True)


def load(path: Path) -> Checkpoint:
    tensors, metadata = read_tensors(path)
    if metadata.get("sha256") != _checksum(tensors, metadata.get("mnistlab", "")):
        raise InputError(f"{path} does not match its own checksum")
    stored = json.loads(metadata["mnistlab"])
    require_format(stored, FORMAT, path)
    position = stored["history"] | {name: Tally(**stored["history"][name]) for name in ("epoch", "recent")}
    return Checkpoint(
        tensors, History(array("Q", tensors.pop(DIGESTS).tolist()), **position), stored["extras"]
    )


def newest(folder: Path) -> Checkpoint | None:
    for path in reversed(_saved(folder)):
        try:
            return load(path)
        except InputError as error:
            log.warning("skipping a damaged checkpoint for the one before it: %s", error)
    return None


def _saved(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.safetensors"))


def _checksum(tensors: Tensors, text: str) -> str:
    return hashlib.sha256((content_digest(tensors) + text).encode()).hexdigest()

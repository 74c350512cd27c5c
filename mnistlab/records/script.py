"""What the receipt of a script's run means, where it differs from that of `train`."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from mnistlab.files import write_text

NOT_RESUMED = "Resuming is the script's own business: run it again, with its option for that if it has one"
# A step's digest has bits for each of these, so it tells in which of them two runs part.
PARTS = {
    "data": (16, "its DataLoaders gave other batches"),
    "forward pass": (16, "the loss differs"),
    "update": (32, "the loss agrees, but the weights after the step do not"),
}
COPIES = "data"  # the directory of a run or a bundle that holds inputs, each under its digest
DIRECTORY_STATE = "directory_state.json"
# These match a name in snake case. A name that is ambiguous, such as `speed`, is settled by experiment.
TIMING_NAME = re.compile(
    r"(^|_)(times?|timestamps?|runtimes?|walltimes?|sec(ond)?s?|elapsed|durations?|latency|throughput|memory)"
    r"(_(per_\w+|mean|avg|max|total|peak|used|usage|allocated|reserved|taken|min(ute)?s?|hours?|[kmg]i?b))*$"
    r"|^(time|timing|memory)_|_m?s$"
)
QUALITY_NAME = re.compile(r"(^|_)(loss|err(or)?|mae|r?mse|mape|acc(uracy)?|f1|auc|r2|score|pred\w*)(_|$)")
TIMING_NAME_IN_FORMAT_2 = re.compile(
    r"(?<![a-z])(time|sec(ond)?s?|elapsed|duration|speed|throughput|eta|memory)(?![a-z])|[_/]m?s$"
)


class Script(NamedTuple):
    file: str  # named as its inputs are
    args: tuple[str, ...]


@dataclass(frozen=True)
class DirectoryState:
    """What a script found without reading a file. Paths are named as its inputs are."""

    states: dict[str, int | None] = field(default_factory=dict)  # a size, -1 for a directory, None if absent
    listings: dict[str, list[str]] = field(default_factory=dict)  # a subdirectory's name ends in a slash

    def map_names(self, function: Callable[[str], str]) -> DirectoryState:
        return DirectoryState(
            {function(name): size for name, size in self.states.items()},
            {function(name): [*map(function, entries)] for name, entries in self.listings.items()},
        )

    def write(self, directory: Path) -> None:
        if self.states or self.listings:
            write_text(directory / DIRECTORY_STATE, json.dumps(vars(self), indent=1) + "\n")

    @classmethod
    def read(cls, directory: Path) -> DirectoryState:
        path = directory / DIRECTORY_STATE
        return cls(**json.loads(path.read_bytes())) if path.is_file() else cls()


def source_base(home: str, file: str) -> str:
    """The folder below which a script's source is named: the working folder, if the script lies in that."""
    return home if Path(file).is_relative_to(home) else str(Path(file).parent)


def step_digest(*hashes: int) -> int:
    digest = 0
    for (bits, _), value in zip(PARTS.values(), hashes, strict=True):
        digest = digest << bits | value % (1 << bits)
    return digest


def first_part_that_differs(a: int, b: int) -> tuple[str, str]:
    rest = 64
    for stage, (bits, detail) in PARTS.items():
        if (a ^ b) >> (rest := rest - bits):
            return stage, detail
    raise ValueError("the digests are the same")


def is_timing(name: str, has_script_context: bool = True) -> bool:
    """Return whether the metric or tensor `name` measures time or memory, and so is no part of the result."""
    if not has_script_context:
        return bool(TIMING_NAME_IN_FORMAT_2.search(name.lower()))
    name = re.sub(r"[\W_]+", "_", name.lower()).strip("_")
    return bool(TIMING_NAME.search(name)) and not QUALITY_NAME.search(name)


def changed_inputs(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    return [name for name in a if b.get(name, a[name]) != a[name]]


def inputs_beyond(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    """Those of `a` that `b` has under no name."""
    contents = set(b.values())
    return [name for name, digest in a.items() if name not in b and digest not in contents]

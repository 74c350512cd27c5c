"""Run folders: creating, finding and listing them. Nothing inside one depends on where it lies."""

import json
import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from mnistlab.errors import InputError, MnistlabError
from mnistlab.files import patiently, replacing, require_format, write_text
from mnistlab.records.script import NOT_RESUMED

log = logging.getLogger(__name__)

FORMAT = 1
ROOT = Path("runs")
REPORT_PAGE = "report.html"
STATUSES = ("running", "finished", "failed", "killed")
RunName = str | os.PathLike[str]
Entry = dict[str, Any]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Summary:
    """run.json: what a listing shows. The receipt, not this, is what gets verified."""

    id: str
    model: str
    dataset: str
    name: str | None = None
    tags: dict[str, str] = field(default_factory=dict)
    status: str = "running"
    created: str = field(default_factory=now)
    ended: str | None = None
    error: str | None = None
    guarantee: str | None = None
    epochs: int = 0
    test_accuracy: float | None = None
    fingerprint: str | None = None
    verdict: str | None = None  # comes from verification.json alone
    source_roots: list[str] = field(default_factory=list)  # where the user's own modules were found
    seal: str | None = None
    is_script: bool = False

    def __post_init__(self) -> None:
        """What listing relies on. Pydantic would take longer to import than the listing to print."""
        datetime.fromisoformat(self.created)
        texts = (self.id, self.model, self.dataset, self.status, self.name or "")
        figure = isinstance(self.test_accuracy, int | float | None)
        if self.status not in STATUSES:
            raise ValueError(f"{self.status!r:.40} is not a status")
        if not (figure and isinstance(self.tags, dict) and all(isinstance(text, str) for text in texts)):
            raise TypeError("a field has the wrong type")

    @property
    def way_on(self) -> str:
        """For one that has not finished."""
        return NOT_RESUMED if self.is_script else f"Continue it with: mnistlab resume {self.id}"


STORED = [each.name for each in fields(Summary) if each.name != "verdict"]


class Journal:
    """A JSON Lines file that grows as the run trains."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._start, self._line = 0, b""  # of the last line that was read

    def append(self, *entries: Entry) -> None:
        with self._path.open("ab") as file:
            file.write(b"".join(map(_encoded, entries)))

    def read(self) -> Iterator[Entry]:
        """The entries since the last read, or all of them if the file has been rewritten."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._start)
            if file.read(len(self._line)) != self._line:
                self._start, self._line = file.seek(0), b""
            for line in file:
                if not line.endswith(b"\n"):  # still being written, or cut short by a crash
                    return
                self._start, self._line = self._start + len(self._line), line
                if entry := _decoded(line):
                    yield entry

    def keep(self, wanted: Callable[[Entry], bool]) -> None:
        with replacing(self._path) as draft, draft.open("wb") as file:
            file.writelines(map(_encoded, filter(wanted, Journal(self._path).read())))


def _encoded(entry: Entry) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _decoded(line: bytes) -> Entry | None:
    with suppress(ValueError, TypeError, KeyError):
        if isinstance((entry := json.loads(line))["step"], int):
            return dict(entry)
    return None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @classmethod
    def create(cls) -> RunFolder:
        # A letter first, or a config would read some ids as numbers.
        path = root() / (secrets.choice("abcdef") + secrets.token_hex(6)[1:])
        with _writing_here():
            path.mkdir()
        return cls(path)

    @property
    def is_here(self) -> bool:
        """Whether it lies in ./runs. mnistlab writes to no other."""
        return self.path.resolve().parent == ROOT.resolve()

    def summary(self) -> Summary:
        """Beside a verdict stands what was checked, whatever run.json says."""
        summary = self._as_stored()
        if not os.access(f"{self.path}/verification.json", os.F_OK):
            return summary
        from mnistlab.records.verdicts import valid_verdict

        return replace(summary, **valid_verdict(self.path, summary.seal))

    def _as_stored(self) -> Summary:
        path = self / "run.json"
        try:
            stored = json.loads(patiently(path.read_bytes))
            require_format(stored, FORMAT, path)
            summary = Summary(**{name: stored[name] for name in STORED if name in stored})
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{path} cannot be read: {error}") from None
        if summary.status == "running" and self._unattended():
            # It may have ended well between the two looks.
            return (
                replace(summary, status="killed")
                if json.loads(patiently(path.read_bytes)) == stored
                else self._as_stored()
            )
        return summary

    def finished(self) -> RunFolder:
        if (summary := self.summary()).status != "finished":
            advice = "" if summary.status == "running" else f"\n{summary.way_on}"
            raise InputError(f"run {summary.id} has not finished: it is {summary.status}{advice}")
        return self

    def write(self, summary: Summary) -> None:
        write_text(self / "run.json", json.dumps({"format": FORMAT, **vars(summary)}, indent=2) + "\n")

    def update(self, **changes: Any) -> None:
        self.write(replace(self._as_stored(), **changes))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """The system frees this lock when its holder dies, which is how a killed run is recognised."""
        try:
            lock = FileLock(self / ".lock", timeout=1).acquire()
        except Timeout:
            raise InputError(f"run {self.path.name} is being trained by another process") from None
        with lock:
            yield

    def await_release(self) -> None:
        """A process that is killed closes its pipes a moment before its lock."""
        self._unattended(seconds=1)

    def _unattended(self, seconds: float = 0) -> bool:
        if not self.path.is_dir():  # the lock would make it anew
            return True
        with suppress(OSError), FileLock(self / ".lock", timeout=seconds):  # Timeout is an OSError
            return True
        return False

    def metrics(self) -> Journal:
        return Journal(self / "metrics.jsonl")

    def layers(self) -> Journal:
        return Journal(self / "layers.jsonl")


def root() -> Path:
    with _writing_here():
        ROOT.mkdir(exist_ok=True)
        if not (ROOT / ".gitignore").exists():
            write_text(ROOT / ".gitignore", "*\n")
    return ROOT


@contextmanager
def _writing_here() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MnistlabError(
            f"runs cannot be kept in {ROOT.absolute()}: {error.strerror}\n"
            "Work in a folder that you can write to"
        ) from None


def all_runs() -> list[tuple[RunFolder, Summary]]:
    """Newest first."""
    runs = []
    for path in ROOT.absolute().glob("*/run.json"):
        try:
            runs.append((folder := RunFolder(path.parent), folder.summary()))
        except InputError as error:
            log.warning("%s", error)
    return sorted(runs, key=lambda run: run[1].created, reverse=True)


class NoSuchRun(InputError):
    pass


def find_run(run: RunName) -> RunFolder:
    """By `latest`, id, folder, name, or a unique prefix of an id."""
    text = os.fspath(run)
    for path in (ROOT / text, Path(text)):
        if text != "latest" and (path / "run.json").is_file():
            return RunFolder(path)
    runs = all_runs()
    if text == "latest":
        matches = runs[:1]
    else:
        matches = [r for r in runs if r[1].name == text] or [
            r for r in runs if text and r[1].id.startswith(text)
        ]
    if len(matches) > 1:
        raise InputError(
            f"'{text}' fits {len(matches)} runs: {', '.join(r[1].id for r in matches[:8])}\nGive an id"
        )
    if not matches:
        advice = "List them with: mnistlab runs" if runs else "Start one with: mnistlab train cnn mnist-mini"
        raise NoSuchRun(f"there is no run '{text}' in {ROOT.absolute()}\n{advice}")
    return matches[0][0]

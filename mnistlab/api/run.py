"""Running a script of the user's own, and recording it."""

import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from mnistlab.api.notebook import Shown
from mnistlab.credentials import Redactor
from mnistlab.errors import InputError, MnistlabError
from mnistlab.files import write_text
from mnistlab.processes import Channel, Worker, WorkerEnded, environment_for_workers, requests
from mnistlab.scripts.path_classifier import PathClassifier
from mnistlab.scripts.recording.access_log import LogSettings
from mnistlab.scripts.recording.syscall_monitor import MonitorProcess

if TYPE_CHECKING:
    from mnistlab.records.folder import RunFolder
    from mnistlab.records.receipt import Setup
    from mnistlab.training.events import Metrics

MOST_OUTPUT = 16 << 20  # bytes that are kept
SECONDS_BETWEEN_WRITES = 0.5


@dataclass(frozen=True)
class ScriptRequest:
    script: str
    args: Sequence[str] = ()
    seed: int = 0
    threads: int | None = None
    name: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    track: bool = True

    def __post_init__(self) -> None:
        if Path(self.script).suffix != ".py":
            raise InputError(f"{self.script} is not a Python script\nName a .py file, then its arguments")
        if not Path(self.script).is_file():
            raise InputError(f"there is no file {Path(self.script).absolute()}")
        if not (0 <= self.seed < 1 << 32 and 1 <= (1 if self.threads is None else self.threads) <= 256):
            raise InputError("--seed must be from 0 to 4,294,967,295, and --threads from 1 to 256")
        if any(0xD800 <= ord(letter) <= 0xDFFF for word in (self.script, *self.args) for letter in word):
            raise InputError("an argument is not text in this locale\nRename it, or set PYTHONUTF8=1")

    def create_config(self, redactor: Redactor) -> dict[str, Any]:
        """Return the config to record. `redactor` keeps the credentials that it removes."""
        path = Path(self.script)
        file = PathClassifier(Path.cwd()).to_name(os.path.abspath(path), not path.is_absolute())  # noqa: PTH100
        run = {"name": self.name, "tags": redactor.redact_tree(dict(self.tags)), "track": self.track}
        args = redactor.redact_arguments(self.args)
        return {"script": {"file": file, "args": args}, "seed": self.seed, "run": run}


@dataclass
class ScriptResult(Shown):
    run_id: str
    run_dir: Path
    exit_status: int  # the script's; below 0, a signal
    steps: int
    fingerprint: str | None = None  # this and what follows are known only if it succeeded
    guarantee: str | None = None
    native_because: str | None = None
    dataset_digest: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # the last value of each
    mlflow_run_id: str | None = None
    redacted: list[str] = field(default_factory=list)  # what held credentials, which were not recorded


def hash_seed(seed: int) -> dict[str, str]:
    """The order of a set of strings follows it, and Python reads it only as it starts."""
    return {"PYTHONHASHSEED": str(seed)}


def run(
    script: str | os.PathLike[str],
    *args: object,
    seed: int = 0,
    threads: int | None = None,
    name: str | None = None,
    tags: Mapping[str, str] | None = None,
    track: bool = True,
) -> ScriptResult:
    """Run `script` with `args` in a process of its own, and record it. Its output goes to stderr."""
    request = ScriptRequest(os.fspath(script), [*map(str, args)], seed, threads, name, tags or {}, track)
    worker = Worker(__name__, env=environment_for_workers() | hash_seed(seed))
    try:
        worker.send(request)
        worker.end_requests()
        answer = worker.answer()
        worker.process.wait()  # until Python has closed the files that the script left open
    except WorkerEnded:
        raise MnistlabError(f"{script} ended abruptly, with status {worker.process.wait()}") from None
    finally:
        worker.stop()
    return ScriptResult(**answer | {"run_dir": Path(answer["run_dir"])})


def script_setup(config: dict[str, Any], threads: int | None, run_id: str | None) -> Setup:
    """What is known before it runs. Its code, libraries and data are filled in afterwards."""
    from mnistlab import numerics
    from mnistlab.records.environment import environment
    from mnistlab.records.receipt import DataFacts, Setup
    from mnistlab.training.threads import default_threads

    return Setup(
        run_id=run_id,
        numerics_version=numerics.VERSION,
        config=config,
        dataset=DataFacts.of_inputs({}),
        sources={},
        environment=environment(threads or default_threads(), {}, git=run_id is not None),
        start="",
        parent=None,
    )


def run_here(request: ScriptRequest) -> ScriptResult:
    """In this process, which is good for nothing else afterwards."""
    from mnistlab.records.folder import RunFolder, root
    from mnistlab.tracking.tracker import Tracker

    root()
    monitor, redactor = MonitorProcess(), Redactor()
    with Tracker() as tracker:
        tracker.start(request.track)
        with (folder := RunFolder.create()).writing():
            setup = script_setup(request.create_config(redactor), request.threads, folder.path.name)
            _begin(folder, setup)
            tracker.follow(folder)
            result = _execute_and_record(folder, setup, request, monitor, redactor)
    result.mlflow_run_id = tracker.mlflow_run_id
    return result


def _begin(folder: RunFolder, setup: Setup) -> None:
    from mnistlab.config.tree import as_yaml
    from mnistlab.records import trust
    from mnistlab.records.folder import Summary
    from mnistlab.records.verdicts import labels

    setup.write(folder / "setup.json")
    write_text(folder / "config.yaml", as_yaml(setup.config))
    folder.write(Summary(id=folder.path.name, **labels(setup.config), seal=trust.seal(setup)))


def _execute_and_record(
    folder: RunFolder, setup: Setup, request: ScriptRequest, monitor: MonitorProcess, redactor: Redactor
) -> ScriptResult:
    from mnistlab.records import trust
    from mnistlab.records.folder import now
    from mnistlab.records.receipt import Setup
    from mnistlab.records.redaction import list_redactions
    from mnistlab.scripts.execute import Execution
    from mnistlab.scripts.instrumentation import ProcessSettings

    assert setup.script
    scratch_directory, journal = Path(mkdtemp(dir=folder.path, prefix=".")), _Journal(folder)
    log_settings = LogSettings(scratch_directory, PathClassifier(Path.cwd(), [folder.path]))
    settings = ProcessSettings(log_settings, monitor.attach(log_settings))
    execution = Execution(setup, settings, on_metrics=journal.add)
    with _copying_output_to(folder / "output.txt"):
        status = execution.run(
            log_settings.classifier.to_path(setup.script.file), [request.script, *request.args]
        )
    receipt, files = execution.create_receipt()
    journal.flush()
    files.save(folder.path)
    execution.log.close()
    shutil.rmtree(scratch_directory, ignore_errors=True)
    redactor.credentials |= files.credentials
    redacted = list_redactions(receipt) + ["output.txt"] * _redact_output(folder / "output.txt", redactor)
    Setup(**{name: getattr(receipt, name) for name in Setup.model_fields}).write(folder / "setup.json")
    folder.update(seal=trust.seal(receipt), source_roots=[*map(str, files.sources.roots)])
    result = ScriptResult(folder.path.name, folder.path, status.code, len(receipt.digests), redacted=redacted)
    if status.code:
        error = redactor.redact_text(str(status.error)).partition("\n")[0]
        folder.update(status="killed" if status.code < 0 else "failed", error=error, ended=now())
        return result
    receipt.write(folder / "receipt.json")
    facts = {"fingerprint": receipt.fingerprint, "guarantee": receipt.guarantee}
    folder.update(status="finished", ended=now(), test_accuracy=receipt.test_accuracy, **facts)
    metrics = {name: value for each in receipt.epochs for name, value in each.items() if name != "step"}
    more = {"native_because": receipt.native_because, "dataset_digest": receipt.dataset.digest}
    return replace(result, metrics=metrics, **facts, **more)  # type: ignore[arg-type]


def _redact_output(path: Path, redactor: Redactor) -> bool:
    """Redact the file in place, and return whether it held a credential."""
    content = path.read_bytes()
    text = redactor.redact_text(content.decode(errors="surrogateescape"))
    if has_changed := (redacted := text.encode(errors="surrogateescape")) != content:
        path.write_bytes(redacted)
    return has_changed


class _Journal:
    """A step may take less time than opening a file."""

    def __init__(self, folder: RunFolder) -> None:
        self._journal, self._written = folder.metrics(), 0.0
        self._waiting: list[Metrics] = []

    def add(self, metrics: Metrics) -> None:
        self._waiting.append({"time": (now := time.time()), **metrics})
        if now - self._written > SECONDS_BETWEEN_WRITES or not any("batch_loss" in name for name in metrics):
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._written = self._waiting, [], time.time()
        with suppress(OSError):  # a full disk is for the script to notice
            self._journal.append(*waiting)


@contextmanager
def _copying_output_to(path: Path) -> Iterator[None]:
    """Below Python's buffers, so that the streams stay what they are, a terminal too."""

    def copying(write: Callable[[Any], int | None]) -> Callable[[Any], int | None]:
        def both(data: Any) -> int | None:
            count = write(data)
            with suppress(OSError, ValueError):  # the disk is full, or the script has ended
                if count and copy.tell() < MOST_OUTPUT:
                    copy.write(bytes(data)[:count])
            return count

        return both

    with path.open("ab", buffering=0) as copy:
        for stream in (sys.stdout, sys.stderr):
            raw: Any = getattr(stream.buffer, "raw", stream.buffer)
            raw.write = copying(raw.write)
        yield


def main() -> None:
    channel = Channel()
    logging.getLogger("mnistlab").addHandler(channel)
    try:
        result = run_here(next(requests()))
        channel.send("done", asdict(result) | {"run_dir": str(result.run_dir)})
    except MnistlabError as error:
        channel.send("error", str(error))

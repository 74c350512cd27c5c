"""Making a job of a stored run, and asking a fresh process to train it again."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pydantic import ConfigDict, Field

from mnistlab.api.run import hash_seed
from mnistlab.config.compose import RunSpec
from mnistlab.config.tree import flatten
from mnistlab.data.catalog import BUILTINS
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError, MnistlabError, OutOfMemory
from mnistlab.processes import Worker, WorkerEnded, environment_for_workers, stop_family
from mnistlab.records.receipt import Receipt, Record, Relation
from mnistlab.records.stored_run import LOCATION, StoredRun
from mnistlab.records.tensor_files import TensorSummary
from mnistlab.repro.expect import Expectations
from mnistlab.repro.limits import Limits, enforced
from mnistlab.repro.packed_dataset import PackedDataset, packed_path


@dataclass(frozen=True)
class Options:
    """What the user asks of a check."""

    steps: int | None = None
    trust_code: bool = False
    changes: dict[str, Any] = field(default_factory=dict)
    limits: Limits | None = field(default_factory=Limits)  # for records that are not the user's own
    expect: Expectations | None = None
    roots: list[Path] = field(default_factory=lambda: [Path.cwd()])  # for the code of a receipt on its own
    at_once: int = 1
    progress: Progress | None = None
    allow_side_effects: bool = False  # in a script's replay, those that the sandbox cannot confine
    checkpoint: Path | None = None  # a file to match to the tensors that a script saved


@dataclass(frozen=True)
class Job:
    """What to train. It holds no result but `expected`, which only says when going on is pointless."""

    spec: RunSpec
    packed: PackedDataset | None = None  # the data, if it came in a bundle
    reread: bool = True  # a check does not take the cache's word for the data
    parent: tuple[Relation, Job] | None = None
    donor: Path | None = None  # a run whose stored weights it starts from, where nothing is being verified
    limits: Limits | None = None
    at_once: int = 1  # replays that share the cores
    avoid_threads: int | None = None  # a thread count that a portable run should not use
    expected: list[int] | None = None
    steps: int | None = None  # stop after this many
    trace: Path | None = None  # where to save every tensor of the last of those steps


@dataclass(frozen=True)
class ScriptJob:
    """What to run. The fields that a `Job` has too mean the same."""

    config: dict[str, Any]
    args: list[str]  # unlike those in `config`, with any credentials that are known
    home: Path  # the directory to run in, which is left as it is
    record: Receipt | None = None  # names the files that it will read and write
    saved: Path | None = None  # holds its source, and perhaps its data
    threads: int | None = None
    limits: Limits | None = None
    at_once: int = 1
    avoid_threads: int | None = None
    expected: list[int] | None = None
    steps: int | None = None
    restores_context: bool = False  # whether it gets the variables, CPU counts and paths of `record`
    allow_side_effects: bool = False
    accelerates_clocks: bool = False


def script_job(run: StoredRun, options: Options) -> ScriptJob:
    run.require_numerics()
    run.admit(options.trust_code)
    record, threads = run.receipt, run.receipt.environment.threads
    if not record.digests:
        raise InputError("the script trained nothing, so there is nothing to reproduce")
    home = Path(options.changes.get("dataset.source") or run.working_folder or Path.cwd())
    if not home.is_dir():
        raise InputError(f"{home} is not a folder\nFor a script, --data names the folder that it ran in")
    assert record.script
    return ScriptJob(
        record.config,
        list(record.script.args),
        home,
        record,
        run.home,
        threads=options.changes.get("device.threads")
        or (None if record.guarantee == "portable" else threads),
        limits=None if run.own else options.limits,
        at_once=options.at_once,
        avoid_threads=threads,
        steps=options.steps,
        restores_context=True,
        allow_side_effects=options.allow_side_effects,
    )


def job_for(run: StoredRun, options: Options) -> Job:
    """The job that trains this run again as it was. Raises if that cannot or may not be done."""
    run.require_numerics()
    run.admit(options.trust_code, [*options.changes, *(LOCATION if _packed(run.receipt, run.home) else ())])
    return replace(_job(run, run.home, options), steps=options.steps)


def _job(run: StoredRun, data_home: Path | None, options: Options) -> Job:
    receipt, spec, parent = run.receipt, run.spec, None
    if receipt.parent and (elder := run.parent):
        changes = options.changes
        if (
            _source(elder.receipt) != _source(receipt)
            and elder.receipt.dataset.digest != receipt.dataset.digest
        ):
            changes = {key: value for key, value in changes.items() if key not in LOCATION}
        parent = (receipt.parent.relation, _job(elder, data_home, replace(options, changes=changes)))
    if not any(root.is_dir() for root in spec.roots):
        spec = replace(spec, roots=options.roots)
    if receipt.guarantee != "portable":
        spec = spec.changed({"device.threads": receipt.environment.threads})
    return Job(
        spec.changed(options.changes),
        packed=None if "dataset.source" in options.changes else _packed(receipt, data_home),
        parent=parent,
        limits=None if run.own else options.limits,
        at_once=options.at_once,
        avoid_threads=receipt.environment.threads,
    )


def _packed(receipt: Receipt, home: Path | None) -> PackedDataset | None:
    facts, builtin = receipt.dataset, BUILTINS.get(_source(receipt))
    if not (home and (path := packed_path(home, facts.digest)).is_file()):
        return None
    if builtin and (builtin.digest, list(builtin.classes)) != (facts.digest, facts.classes):
        return None  # a bundle cannot pass its own data off under a built-in name
    return PackedDataset(path=path.absolute(), classes=facts.classes, pixel_range=facts.pixel_range)


def _source(receipt: Receipt) -> str:
    return str(flatten(receipt.config).get("dataset.source"))


class ScriptDetails(Record):
    """What a script's replay observed, besides its receipt."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")

    restored_names: list[str]  # of the files and directories that had changed since the run
    timing_names: list[str]
    other_outputs: list[
        str
    ]  # the base names of the files that hold no tensors; a directory's may hold a date
    tensor_summaries: dict[str, TensorSummary]
    may_hash_other_paths: bool  # whether a set of strings may hold other absolute paths than in the run


class Replayed(Record):
    receipt: Receipt
    complete: bool
    failure: str | None = None  # why training could not go on
    caveats: list[str] = Field(default_factory=list)  # what is wrong with a legacy run, whatever its bits
    overclaims: bool = False  # whether it is a legacy run that says `portable`, and is not
    also_in_train: dict[str, int] = Field(default_factory=dict)  # how many images of each scored split
    script: ScriptDetails | None = None


Replay = Callable[[Job | ScriptJob], Replayed]


@contextmanager
def fresh_process(
    progress: Progress | None = None, quiet: bool = False, script: ScriptJob | None = None
) -> Iterator[Replay]:
    def replay(job: Job | ScriptJob) -> Replayed:
        with enforced(job.limits, worker.process), suppress(WorkerEnded):
            worker.send((job, Path(scratch)))
            replayed = Replayed.model_validate(worker.answer(progress, quiet))
            if script:  # its worker ends by itself, after the script's processes
                worker.process.wait()
            return replayed
        if (status := worker.process.wait()) == -9:
            raise OutOfMemory("the replay's process was killed, which is how the system frees some")
        raise MnistlabError(f"the replay's process ended with status {status}")

    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        environment = environment_for_workers() | (hash_seed(script.config["seed"]) if script else {})
        worker = Worker(
            "mnistlab.repro.script_worker" if script else "mnistlab.repro.worker", env=environment
        )
        try:
            yield replay
        finally:
            if script:  # which may have processes of its own
                stop_family(worker.process, force=True)
            worker.stop(force=True)


def replay(job: Job | ScriptJob, progress: Progress | None = None) -> Replayed:
    with fresh_process(progress, script=job if isinstance(job, ScriptJob) else None) as run:
        return run(job)

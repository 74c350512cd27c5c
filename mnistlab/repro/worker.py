"""The replay process: it is sent jobs, and answers each with a receipt."""

import logging
import os
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from torch.nn.modules.module import register_module_parameter_registration_hook

from mnistlab.api.active_run import ActiveRun, load_data, open_run
from mnistlab.config.compose import RunSpec
from mnistlab.config.schema import Config
from mnistlab.data.catalog import BUILTINS
from mnistlab.data.dataset import Dataset
from mnistlab.data.progress import Progress
from mnistlab.errors import InputError, MnistlabError, OutOfMemory, advice_on_memory
from mnistlab.processes import Channel, requests
from mnistlab.records.receipt import Parent, Setup
from mnistlab.records.stored_run import StoredRun
from mnistlab.repro.limits import ADVICE, Forecast, Limits
from mnistlab.repro.replay import Job, Replayed
from mnistlab.repro.trace import trace_step
from mnistlab.training.events import Event, Started, Step
from mnistlab.training.tensors import write_tensors
from mnistlab.training.threads import default_threads, other_than


class StopEarly(Exception):
    """The steps that were asked for are taken, or one differs from the record."""


def _replay(job: Job, scratch: Path, progress: Progress) -> Replayed:
    with _started(job, scratch, progress) as (run, setup):
        complete, failure = False, None
        try:
            with suppress(StopEarly):
                _train(job, run, progress)
                complete = True
            if job.trace:
                write_tensors(job.trace, *trace_step(run.trainer))
        except InputError, OutOfMemory:
            raise
        except MnistlabError as error:
            failure = str(error).splitlines()[0]
        return Replayed(
            receipt=run.receipt(setup),
            complete=complete,
            failure=failure,
            caveats=run.trainer.engine.caveats,
            overclaims=run.trainer.engine.overclaims,
            also_in_train=run.trainer.dataset.also_in_train,
        )


def _spec(job: Job) -> RunSpec:
    defaults = {"run.verbosity": 0}
    if job.avoid_threads:
        defaults["device.threads"] = other_than(job.avoid_threads, max(1, default_threads() // job.at_once))
    return job.spec.changed(defaults | job.spec.changes)


def _data(job: Job, config: Config, progress: Progress) -> Dataset:
    source = config.dataset.source
    if source not in BUILTINS and not Path(source).expanduser().exists():
        raise InputError(f"there is no dataset at {source}\nSay where the run's data lies with --data PATH")
    return load_data(config, progress, reread=job.reread)


@contextmanager
def _started(job: Job, scratch: Path, progress: Progress) -> Iterator[tuple[ActiveRun, Setup]]:
    """The run at its first step. A parent is trained again too: nothing stored is taken on trust."""
    spec, parent = _spec(job), None
    if job.parent:
        relation, elder = job.parent
        with _started(elder, scratch, progress) as (before, setup):
            _train(elder, before, progress)
            parent = Parent(relation=relation, receipt=before.receipt(setup))
    with ExitStack() as stack:
        data = job.packed.load(scratch) if job.packed else _data(job, spec.config, progress)
        with _parameters_within(job.limits):
            run = stack.enter_context(open_run(spec, data))
        if parent and parent.relation == "continued":
            run.trainer.restore(before.trainer.checkpoint())
        elif parent:
            weights = before.trainer.weights().state_dict_only()
            run.trainer.load_weights(weights, parent.receipt.guarantee, parent.receipt.is_native)
        elif job.donor:
            run.start_from(StoredRun.open(job.donor, trust_code=True))  # none of its code is run
        yield run, run.setup(parent=parent)


def _parameters_within(limits: Limits | None) -> AbstractContextManager[object]:
    """A layer registers a parameter before it fills it, so a huge one is refused before it takes memory."""
    counts = Counter[bool]()  # a model may be built without memory first

    def on_parameter(_module: object, _name: str, parameter: Any) -> None:
        counts[parameter.is_meta] += parameter.numel()
        if limits and max(counts.values()) > limits.parameters:
            raise InputError(f"it is past the limit of {limits.parameters:,} parameters\n{ADVICE}")

    return register_module_parameter_registration_hook(on_parameter) if limits else nullcontext()


def _train(job: Job, run: ActiveRun, progress: Progress) -> None:
    total, history = run.trainer.total_steps, run.trainer.history
    stop = None if job.steps is None else job.steps - bool(job.trace)  # the traced step is taken apart
    if stop is not None and stop >= total and not job.trace:
        stop = None
    planned = total if stop is None else min(stop, total)
    if job.expected and run.trainer.config.trainer.patience:  # it may stop long before its last epoch
        planned = min(planned, len(job.expected))
    forecast = Forecast(planned, job.limits)

    def observe(event: Event) -> None:
        if isinstance(event, Step):
            progress("replaying", event.number, planned)
            forecast.after(event.number)
            if job.expected is not None and job.expected[event.number - 1 : event.number] != [event.digest]:
                raise StopEarly
        if stop is not None and history.step >= stop and isinstance(event, Started | Step):
            raise StopEarly

    run.trainer.fit(observe, until=stop)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    channel = Channel()
    logging.getLogger("mnistlab").addHandler(channel)
    logging.getLogger("mnistlab").setLevel(logging.INFO)
    for job, scratch in requests():
        try:
            with advice_on_memory():
                replayed = _replay(job, scratch, channel.progress)
                channel.send("done", replayed.model_dump(mode="json"))
        except OutOfMemory as error:
            channel.send("memory", error.detail)
        except BrokenPipeError:
            os._exit(1)
        except Exception as error:
            channel.send(
                "error", str(error) if isinstance(error, MnistlabError) else f"the replay failed: {error!r}"
            )

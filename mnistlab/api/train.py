"""Starting a run."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mnistlab.api.active_run import load_data, open_run
from mnistlab.api.data_parallel import follow_leader
from mnistlab.api.fit import Result, fit_and_record, record_setup
from mnistlab.api.model_lock import model_lock
from mnistlab.api.notebook import ProgressBar
from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.data.progress import Progress
from mnistlab.records.folder import RunFolder, root
from mnistlab.records.stored_run import StoredRun
from mnistlab.tracking.tracker import Tracker
from mnistlab.training.events import Observer
from mnistlab.training.ranks import from_leader, is_follower, joined, launched_size


def train(
    model: str | Callable[..., Any] | None = None,
    dataset: object = None,
    *overrides: str,
    config_dir: str | PathLike[str] | None = None,
    observer: Observer | None = None,
    progress: Progress | None = None,
    trust_code: bool = False,
    **flags: Any,
) -> Result:
    """Train, record the run in ./runs and track it in MLflow.

    `model` is a name, a class, a function that makes a module, or a module, which is left as it is.
    `dataset` is a name, a path, `(images, labels)`, a torch `Dataset`, or a dict of those by split.
    `flags` are the command's long options (`epochs=1`, `batch_size=64`, `seed=3`), and `tags`.
    `observer` receives the training events, and `progress` those of loading the data.
    """
    bar = ProgressBar()
    observer, progress = observer or bar.observe, progress or bar
    request = Request(None, None, overrides, {"world_size": launched_size()} | flags, config_dir)
    with model_lock(), joined(), ExitStack() as stack:
        request = _with_files_for(model, dataset, request, progress, stack)
        if is_follower():
            return follow_leader()
        with Tracker() as tracker:
            if "run.track=false" not in overrides:  # the config has the last word
                tracker.preload()
            spec = compose(request)
            start = spec.config.run.init_from
            donor = StoredRun.open(start, trust_code) if start else None
            data = load_data(spec.config, progress)
            root()  # a folder that cannot be written is refused before torch is loaded
            tracker.start(spec.config.run.track)
            with open_run(spec, data) as run:
                if donor:
                    run.start_from(donor)
                with (folder := RunFolder.create()).writing():
                    setup = record_setup(folder, run, donor, "weights")
                    tracker.follow(folder)
                    result = fit_and_record(folder, run, setup, observer)
        return from_leader(replace(result, mlflow_run_id=tracker.mlflow_run_id))


def _with_files_for(
    model: Any, dataset: Any, request: Request, progress: Progress, stack: ExitStack
) -> Request:
    """What exists only in memory is written down first."""
    request.settings()  # which refuses a wrong flag before any long work
    if not isinstance(model, str | None):
        from mnistlab.api.given_code import write_model

        model, name = write_model(model, Path(stack.enter_context(TemporaryDirectory())))
        request = replace(request, overrides=[f"++model.name='{name}'", *request.overrides])
    if not isinstance(dataset, str | PathLike | None):
        from mnistlab.api.given_data import write_data

        dataset = write_data(dataset, progress)
    return replace(request, model=model, dataset=dataset)

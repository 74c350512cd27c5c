"""What the tracker process can be asked to do. Results are plain JSON."""

import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from mnistlab.errors import InputError
from mnistlab.processes import requests
from mnistlab.records.folder import RunFolder
from mnistlab.tracking.artifacts import download_run, upload_report
from mnistlab.tracking.destination import TRIAL_TAG, experiment_name
from mnistlab.tracking.experiments import all_experiments, experiment_for
from mnistlab.tracking.store import transferring
from mnistlab.tracking.tags import ID_TAG, is_view
from mnistlab.tracking.view import UploadFailed, View, find

INTERVAL = 2.0  # seconds


def follow(client: MlflowClient) -> str | None:
    """Copy the folders that further requests name as they grow, and return MLflow's id of the last.

    Only a failure of the last round is reported.
    """
    views: list[View] = []
    named, closed = threading.Event(), threading.Event()

    def listen() -> None:
        for path in requests():
            views.append(View(client, RunFolder(Path(path))))
            named.set()
        closed.set()
        named.set()

    threading.Thread(target=listen, daemon=True).start()
    named.wait()
    while not closed.is_set():
        with suppress(Exception):  # the next round tries again
            _update([view for view in views if not view.finished])
        closed.wait(INTERVAL)
    for view in views:
        view.folder.await_release()
    return _update(views)


def _update(views: list[View]) -> str | None:
    """A folder that is damaged or gone, or whose files are refused, must not hold up the others."""
    run_id, damaged = None, None
    for view in views:
        try:
            run_id = view.update()
        except (InputError, UploadFailed) as error:
            damaged = error
    if damaged:
        raise damaged
    return run_id


def sync(client: MlflowClient, paths: list[str]) -> list[dict[str, Any]]:
    outcomes: list[dict[str, Any]] = []
    for folder in map(RunFolder, map(Path, paths)):
        try:
            outcomes.append({"run_id": folder.summary().id, "mlflow_run_id": View(client, folder).update()})
        except (InputError, UploadFailed) as error:  # one run must not hold up the others
            outcomes.append({"error": str(error), "bad_input": isinstance(error, InputError)})
    return outcomes


def publish(client: MlflowClient, paths: list[str], home: str, pictures: bool) -> None:
    for path in paths:
        run = client.get_run(View(client, RunFolder(Path(path))).update())
        upload_report(client, run.info, Path(home), pictures)


def download(client: MlflowClient, run_id: str, into: str) -> str | None:
    try:
        run = find(client, run_id) or client.get_run(run_id)
    except MlflowException as error:
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            return None
        raise
    return download_run(client, run.info, into)


def fetch_trials(client: MlflowClient, trials: dict[str, list[str]], into: str) -> dict[str, str]:
    """The receipts of those trials that have finished elsewhere, each in a folder of its own.

    Each trial comes with the ids of the runs that do not count for it.
    """
    experiments, places = all_experiments(client), {}
    for trial, outdated in trials.items():
        query = f"tags.`{TRIAL_TAG}` = '{trial}' and attributes.status = 'FINISHED'"
        runs = client.search_runs(experiments, query, order_by=["attributes.start_time"])
        for run in [run for run in runs if is_view(run) and run.data.tags[ID_TAG] not in outdated][:1]:
            (place := Path(into, trial)).mkdir(exist_ok=True)
            with transferring():
                client.download_artifacts(run.info.run_id, "receipt.json", str(place))
            places[trial] = str(place)
    return places


def experiment_id(client: MlflowClient) -> str | None:
    experiment = client.get_experiment_by_name(experiment_name())
    active = experiment and experiment.lifecycle_stage == "active"
    return experiment_for(client, experiment_name()) if active else None


JOBS: dict[str, Callable[..., Any]] = {
    job.__name__: job for job in (follow, sync, publish, download, fetch_trials, experiment_id)
}

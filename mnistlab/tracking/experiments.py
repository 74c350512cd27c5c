"""MLflow's experiments: the one that new runs go to, and those that a moved working folder has left behind.

MLflow stores the path of a run's artifacts absolute, and has no call to change it. So after a move each run
is copied to an experiment whose path is right. Each step can be repeated, and no other run is touched.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Experiment, Param, Run
from mlflow.exceptions import MlflowException

from mnistlab.errors import MnistlabError
from mnistlab.tracking import local
from mnistlab.tracking.destination import LOCAL_URI, tracking_uri
from mnistlab.tracking.tags import PARENT_TAG, is_sweep, is_view

OWN_FOLDER = "mnistlab"  # in ./mlruns
KIND = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens its pages for language models
FORMER_NAME_TAG, ORIGINAL_TAG = "mnistlab.former_name", "mnistlab.moved_from"


def experiment_for(client: MlflowClient, name: str) -> str:
    """The one of that name or, if a move has left its artifacts' path behind, a numbered successor."""
    candidates = (_named(client, name if number == 1 else f"{name} ({number})") for number in count(1))
    return str(next(each for each in candidates if not is_left_behind(each)).experiment_id)


def _named(client: MlflowClient, name: str) -> Experiment:
    if not (experiment := client.get_experiment_by_name(name)):
        place = local.location(local.ARTIFACTS / OWN_FOLDER) if tracking_uri() == LOCAL_URI else None
        try:
            client.create_experiment(name, place, KIND)
        except MlflowException as error:
            if error.error_code != "RESOURCE_ALREADY_EXISTS":  # another run was first
                raise
        experiment = client.get_experiment_by_name(name)
    if not experiment:
        raise MnistlabError(f"the experiment '{name}' is not yours. Name another in MLFLOW_EXPERIMENT_NAME")
    if experiment.lifecycle_stage != "active":
        raise MnistlabError(
            f"its experiment '{name}' is deleted. Name another in MLFLOW_EXPERIMENT_NAME, "
            f"or run: mlflow experiments restore -x {experiment.experiment_id}"
        )
    return experiment


def is_own(experiment: Experiment) -> bool:
    """Whether mnistlab made it in the default store. 0.2.0 and before left the folder's name to MLflow."""
    folder = local.folder_at(experiment.artifact_location).name
    earlier = (experiment.name, folder) == ("mnistlab", experiment.experiment_id)
    return KIND.items() <= experiment.tags.items() and (folder == OWN_FOLDER or earlier)


def is_left_behind(experiment: Experiment) -> bool:
    """Whether its artifacts' path leads to where the working folder was moved or copied from."""
    there = local.folder_at(experiment.artifact_location or "")
    if tracking_uri() != LOCAL_URI or not there.is_absolute() or there.parent.name != local.ARTIFACTS.name:
        return False
    here = local.ARTIFACTS / there.name
    return there.resolve() != here.resolve() and (is_own(experiment) or here.is_dir())


def all_experiments(client: MlflowClient) -> list[str]:
    return [experiment.experiment_id for experiment in every(client.search_experiments)]


def every(search: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """The results of a search, from all of its pages."""
    yield from (page := search(*arguments))
    while page.token:
        yield from (page := search(*arguments, page_token=page.token))


def catch_up(client: MlflowClient) -> None:
    """Show mnistlab's runs anew, if the working folder has been moved or copied."""
    for experiment in list(filter(is_left_behind, every(client.search_experiments))):
        runs = list(every(client.search_runs, [experiment.experiment_id]))
        own = sorted((run for run in runs if is_view(run) or is_sweep(run)), key=is_view)  # sweeps first
        name = experiment.tags.get(FORMER_NAME_TAG, experiment.name)
        if is_own(experiment) and own and len(own) == len(runs):
            _free_name(client, experiment, name)
        with suppress(MnistlabError):  # its successor is deleted, which a run that needs it will say
            _move(client, own, name)


def _free_name(client: MlflowClient, experiment: Experiment, name: str) -> None:
    number = experiment.experiment_id
    client.set_experiment_tag(number, FORMER_NAME_TAG, name)
    client.rename_experiment(number, f"{name} (before the move, {number})")


def _move(client: MlflowClient, runs: list[Run], name: str) -> None:
    if not runs:
        return
    experiment = experiment_for(client, name)
    copies = {run.data.tags.get(ORIGINAL_TAG): run for run in every(client.search_runs, [experiment])}
    for run in runs:
        info, tags = run.info, run.data.tags | {ORIGINAL_TAG: run.info.run_id}
        if parent := PARENT_TAG in tags and copies.get(tags[PARENT_TAG]):
            tags[PARENT_TAG] = parent.info.run_id
        if info.run_id not in copies:
            copies[info.run_id] = client.create_run(experiment, info.start_time, tags)
        _fill(client, copies[info.run_id], run)
        client.delete_run(info.run_id)


def _fill(client: MlflowClient, copy: Run, run: Run) -> None:
    old, new = run.info, copy.info
    metrics = [point for key in run.data.metrics for point in client.get_metric_history(old.run_id, key)]
    client.log_batch(new.run_id, metrics, [Param(*entry) for entry in run.data.params.items()])
    if run.inputs and run.inputs.dataset_inputs:
        client.log_inputs(new.run_id, run.inputs.dataset_inputs)
    if old.status != "RUNNING":
        client.set_terminated(new.run_id, old.status, old.end_time)
    there, target = local.folder_at(old.artifact_uri), local.folder_at(new.artifact_uri)
    if (here := local.ARTIFACTS.joinpath(*there.parts[-3:])).is_dir():  # EXPERIMENT/RUN/artifacts
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(here, target)
    elif there.is_dir():
        shutil.copytree(there, target, dirs_exist_ok=True)

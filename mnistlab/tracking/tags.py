"""The tags that tell mnistlab's MLflow runs from others, and that nest a sweep's trials under a parent."""

from mlflow import MlflowClient
from mlflow.entities import Run

from mnistlab.tracking.destination import SWEEP_NAME_TAG, SWEEP_TAG

ID_TAG, SWEEP_ID_TAG = "mnistlab.run_id", "mnistlab.sweep_id"
SOURCE = {"mlflow.source.name": "mnistlab", "mlflow.source.type": "LOCAL"}
PARENT_TAG = "mlflow.parentRunId"


def is_view(run: Run) -> bool:
    """The id alone is no sign: users may tag runs of their own with it."""
    return ID_TAG in run.data.tags and SOURCE.items() <= run.data.tags.items()


def is_sweep(run: Run) -> bool:
    return SWEEP_ID_TAG in run.data.tags


def parent_tags(client: MlflowClient, experiment: str, tags: dict[str, str], start: int) -> dict[str, str]:
    """What nests a run with these tags under its sweep, if it has one."""
    if not (sweep := tags.get(SWEEP_TAG, "")).removeprefix("sweep-").isalnum():
        return {}

    def oldest() -> list[str]:
        query, order = f"tags.`{SWEEP_ID_TAG}` = '{sweep}'", ["attributes.start_time"]
        return [run.info.run_id for run in client.search_runs([experiment], query, order_by=order)]

    if not (found := oldest()):
        made = client.create_run(
            experiment, start, {SWEEP_ID_TAG: sweep}, tags.get(SWEEP_NAME_TAG)
        ).info.run_id
        if (found := oldest())[0] != made:  # a worker on another machine was first
            client.delete_run(made)
    return {PARENT_TAG: found[0]}


def update_parent(client: MlflowClient, experiment: str, parent: str) -> None:
    def any_trial(status: str) -> bool:
        query = f"tags.`{PARENT_TAG}` = '{parent}' and attributes.status = '{status}'"
        return bool(client.search_runs([experiment], query, max_results=1))

    run = client.get_run(parent)
    if not is_sweep(run) or run.info.lifecycle_stage != "active":  # MLflow takes no changes to a deleted one
        return
    if any_trial("RUNNING"):
        client.update_run(parent, "RUNNING")
    else:
        client.set_terminated(parent, next(filter(any_trial, ("FAILED", "KILLED")), "FINISHED"))

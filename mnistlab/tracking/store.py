"""Opening the MLflow store, and saying why it cannot be used."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING

from filelock import FileLock

from mnistlab.errors import MnistlabError
from mnistlab.records.folder import root
from mnistlab.tracking.destination import LOCAL_URI, redacted, shown_uri, tracking_uri

if TYPE_CHECKING:
    from mlflow import MlflowClient

TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# MLflow's own defaults keep trying a dead server for minutes.
SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    TIMEOUT: "5",
    "MLFLOW_CONFIGURE_LOGGING": "false",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def load_mlflow() -> None:
    for name, value in SETTINGS.items():
        os.environ.setdefault(name, value)
    import_module("mlflow")


def open_store() -> MlflowClient:
    load_mlflow()
    from mlflow import MlflowClient

    if not tracking_uri().startswith("sqlite:"):
        return MlflowClient(tracking_uri())
    from mnistlab.tracking import experiments, local

    with FileLock(root() / ".mlflow.lock"):  # processes that create or upgrade one store at once crash
        if tracking_uri() != LOCAL_URI:
            return MlflowClient(tracking_uri())
        local.prepare()
        experiments.catch_up(client := MlflowClient(LOCAL_URI))
        return client


@contextmanager
def transferring() -> Iterator[None]:
    """A server may answer for a large file only once it has passed it on."""
    before = os.environ[TIMEOUT]
    os.environ[TIMEOUT] = str(max(60, int(before)))
    try:
        yield
    finally:
        os.environ[TIMEOUT] = before


def cause(error: BaseException) -> str:
    return f"{shown_uri()}: {reason(error)}"


def reason(error: BaseException) -> str:
    """MLflow wraps it in several layers of text."""
    while not isinstance(error, MnistlabError) and (inner := error.__cause__ or error.__context__):
        error = inner
    return redacted((str(error).strip() or type(error).__name__).splitlines()[0])[:300]

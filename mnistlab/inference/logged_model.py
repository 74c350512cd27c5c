"""Logging an exported file as an MLflow model of its run."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx

from mnistlab.errors import MnistlabError
from mnistlab.inference.card import Card
from mnistlab.inference.runner import Port, Runner
from mnistlab.records.folder import RunFolder
from mnistlab.tracking.store import cause, open_store, transferring

if TYPE_CHECKING:
    from mlflow.types import Schema


def log_model(path: Path, runner: Runner, card: Card, folder: RunFolder) -> str:
    """Return the URI for `mlflow.pyfunc.load_model`."""
    try:
        return _log(path, runner, card, folder)
    except Exception as error:
        raise MnistlabError(f"{path} is written, but MLflow did not take it: {cause(error)}") from error


def _log(path: Path, runner: Runner, card: Card, folder: RunFolder) -> str:
    """Through the client, because `mlflow.start_run` would reopen the run and change the caller's globals."""
    client = open_store()
    import mlflow.onnx
    from mlflow.entities import LoggedModelOutput
    from mlflow.models import Model, ModelSignature

    from mnistlab.tracking.view import View

    run = client.get_run(View(client, folder).update()).info
    tags = {"mnistlab.fingerprint": card.fingerprint, "mnistlab.weights": card.weights}
    logged = client.create_logged_model(run.experiment_id, f"onnx-{card.precision}", run.run_id, tags)
    with tempfile.TemporaryDirectory() as saved:
        mlflow.onnx.save_model(
            onnx.load(path),
            saved,
            mlflow_model=Model(run_id=run.run_id, model_id=logged.model_id),
            signature=ModelSignature(_schema(runner.inputs), _schema(runner.outputs)),
            pip_requirements=["onnx", "onnxruntime"],
            onnx_execution_providers=["CPUExecutionProvider"],
            metadata={"classes": card.classes},
            save_as_external_data=False,
        )
        with transferring():
            client.log_model_artifacts(logged.model_id, saved)
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run.run_id, [LoggedModelOutput(logged.model_id, step=0)])
    return str(logged.model_uri)


def _schema(ports: list[Port]) -> Schema:
    from mlflow.types import Schema, TensorSpec

    shapes = [[side if isinstance(side, int) else -1 for side in port.shape] for port in ports]
    return Schema(
        [TensorSpec(np.dtype(p.dtype), shape, p.name) for p, shape in zip(ports, shapes, strict=True)]
    )

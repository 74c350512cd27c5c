"""Keeping a replay from making a second entry in a tracking service, or changing anything on a server."""

import os
import random
import re
import socket
from pathlib import Path
from types import ModuleType
from typing import Any

from mnistlab.scripts.patching import Wrapper, run_after_import, wrap_function
from mnistlab.scripts.recording.access_log import AccessLog

OFFLINE_VARIABLES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}
# The Hugging Face Hub answers the query paths-info to a POST.
MODIFYING_REQUEST = re.compile(
    rb"(POST|PUT|PATCH|DELETE) (?!\S*/paths-info/)\S+ HTTP/1.*?\r\nhost: *([^\r]+)", re.DOTALL | re.IGNORECASE
)


def name_mlflow_runs_independently(module: ModuleType) -> None:
    """A local store would name a run with the script's `random`, which a server does not advance."""
    module.random = random.SystemRandom()  # type: ignore[attr-defined]


def isolate_services(log: AccessLog, scratch_directory: Path, allow_requests: bool) -> None:
    """Disable W&B, give MLflow a store in `scratch_directory`, and refuse HTTP requests that may modify."""
    os.environ.update(OFFLINE_VARIABLES)
    for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):  # these exist only in the real store
        os.environ.pop(name, None)
    local_uri = f"sqlite:///{(scratch_directory / 'mlflow.db').as_posix()}"

    def get_local_store(get_store: Wrapper, registry: object, uri: str, *args: Any) -> Any:
        if re.match(r"(?!sqlite:|file:)[\w+.-]{2,}:|databricks", uri):
            run_after_import("mlflow.utils.name_utils", name_mlflow_runs_independently)
            # The store of traces, or that of a model registry's runs, has the same URI by default.
            uri, args = local_uri, tuple(local_uri if other == uri else other for other in args)
        return get_store(registry, uri, *args)

    def patch_registry(package: str, class_name: str) -> None:
        run_after_import(
            f"mlflow.tracking.{package}.registry",
            lambda module: wrap_function(
                getattr(module, class_name), "_get_store_with_resolved_uri", get_local_store
            ),
        )

    def send_unless_modifying(send: Wrapper, connection: socket.socket, data: Any, *args: Any) -> Any:
        if isinstance(data, bytes) and (match := MODIFYING_REQUEST.match(data, endpos=4096)):
            request = f"a {match[1].decode()} request to {match[2].decode(errors='replace')}"
            log.add_note("denied request", request)
            raise PermissionError(f"a replay may not send {request}")
        return send(connection, data, *args)

    patch_registry("_tracking_service", "TrackingStoreRegistry")
    patch_registry("_model_registry", "ModelRegistryStoreRegistry")
    run_after_import("wandb", _disable_wandb)
    if not allow_requests:
        for name in ("send", "sendall"):
            wrap_function(socket.socket, name, send_unless_modifying)
        run_after_import("ssl", lambda module: wrap_function(module.SSLSocket, "send", send_unless_modifying))


def _disable_wandb(module: ModuleType) -> None:
    """A script's own `mode` would take precedence over the variable."""
    if hasattr(module, "init"):  # W&B's directory of logs has the same name as its package
        wrap_function(
            module, "init", lambda init, *args, **kwargs: init(*args, **kwargs | {"mode": "disabled"})
        )
        wrap_function(module, "login", lambda *_, **__: True)

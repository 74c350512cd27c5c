"""Serving the MLflow UI."""

import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from mnistlab.errors import MnistlabError
from mnistlab.processes import stop_family
from mnistlab.tracking import local
from mnistlab.tracking.destination import redacted, shown_uri, tracking_uri
from mnistlab.tracking.tracker import ask

HOST = "127.0.0.1"


class Address(NamedTuple):
    url: str
    runs_url: str  # the UI's first page is about language models


def serve(port: int, ready: Callable[[Address], None]) -> None:
    """Serve a store until interrupted. A server has a UI of its own, whose address is all that is needed."""
    if tracking_uri().startswith(("http:", "https:")):
        ready(Address(shown_uri(), shown_uri()))
        return
    _require_free(port)
    url = f"http://{HOST}:{port}"
    experiment = ask("experiment_id")  # which also makes the store, or moves its runs
    page = f"/#/experiments/{experiment}/runs?workflowType=machine_learning" if experiment else ""
    # One worker and no jobs, where MLflow would start fifteen processes.
    command = [sys.executable, *f"-m mlflow ui --host {HOST} --port {port} --workers 1".split()]
    # Or an experiment that is made in the UI would take artifacts only through this server.
    command += ["--default-artifact-root", local.location(local.ARTIFACTS)]
    settings = {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(),
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "PYTHONSAFEPATH": "1",  # or its children would import from the working folder
    }
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as chatter:
        server = subprocess.Popen(command, env=os.environ | settings, stdout=chatter, stderr=chatter)
        try:
            if _starts(server, port):
                ready(Address(url, url + page))
            if server.wait():
                chatter.seek(0)
                raise MnistlabError(f"the MLflow UI stopped\n{redacted(''.join(chatter.readlines()[-3:]))}")
        finally:
            stop_family(server)  # MLflow leaves its children behind


def _require_free(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise MnistlabError(
            f"port {port} cannot be used: {os.strerror(error.errno or 0)}\nChoose another with --port"
        ) from None


def _starts(server: subprocess.Popen[bytes], port: int) -> bool:
    while server.poll() is None:
        with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
            return True
        with suppress(subprocess.TimeoutExpired):
            server.wait(0.1)
    return False

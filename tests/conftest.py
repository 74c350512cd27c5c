import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import mnistlab
from tests.runs import UNTRACKED, outcome

os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="", ORT_DISABLE_TELEMETRY="1")
os.environ["OMP_WAIT_POLICY"] = "passive"  # torch's idle threads would spin on the other worker's core
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children would ignore it

settings.register_profile(
    "quick", max_examples=40, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """No test sees the real mirrors, the user's cache or the user's tracking server."""
    home = tmp_path_factory.mktemp("offline")
    (home / "mirrors.txt").touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MNISTLAB_MIRRORS", str(home / "mirrors.txt"))
        patch.setenv("MNISTLAB_CACHE", str(home / "cache"))
        patch.setenv("PYTHONPATH", str(Path(__file__).with_name("offline")), prepend=os.pathsep)
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        patch.setenv("TMPDIR", str(home))
        patch.setattr("tempfile.tempdir", None)
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


class Cli:
    """The real command, in a process of its own."""

    def __init__(self, folder, prefix=()):
        """`prefix` is a command that runs the rest, such as `taskset`."""
        self.folder, self.prefix = folder, prefix

    def start(self, *args, env=None):
        return subprocess.Popen(
            [*self.prefix, sys.executable, "-m", "mnistlab", *map(str, args)],
            cwd=self.folder,
            env=os.environ | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __call__(self, *args, status=0, env=None):
        process = self.start(*args, env=env)
        stdout, stderr = process.communicate(timeout=600)
        assert process.returncode == status, stdout + stderr
        assert "Traceback" not in stderr, stderr
        return subprocess.CompletedProcess(args, status, stdout, stderr)

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def run_json(self, *args, **options):
        """After a script's name, --json would be the script's."""
        return json.loads(self("run", "--json", *args, **options).stdout)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Cli(tmp_path)


@pytest.fixture(scope="session")
def original(tmp_path_factory, offline):
    with chdir(tmp_path_factory.mktemp("original")):
        return mnistlab.train(*UNTRACKED)


@pytest.fixture(scope="session")
def uninterrupted(original):
    return outcome(original.run_dir)


@pytest.fixture
def finished(original, cli):
    """The folder of a finished run in ./runs."""
    return shutil.copytree(original.run_dir, cli.folder / "runs" / original.run_id)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """mnistlab.train in an empty folder, without MLflow."""
    monkeypatch.chdir(tmp_path)
    return lambda model, *overrides, dataset="mnist-mini", **flags: mnistlab.train(
        model, dataset, "run.track=false", *overrides, **flags
    )

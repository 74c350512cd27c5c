"""A real `mlflow server`, and servers that are down, hang or die."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import requests
from mlflow import MlflowClient

import mnistlab
from mnistlab.tracking.sync import download
from tests.runs import GATED, TRACKED, assert_mirrored, free_port, held, outcome, wait_for
from tests.scripts.conftest import MANUAL_STEP

pytestmark = pytest.mark.extended


class Server:
    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = MlflowClient(self.url)

    def start(self):
        command = [
            sys.executable,
            *f"-m mlflow server --host 127.0.0.1 --port {self.port} --workers 1".split(),
        ]
        settings = {
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
            "MLFLOW_BACKEND_STORE_URI": "sqlite:///server.db",
        }
        self.process = psutil.Popen(
            command, cwd=self.folder, env=os.environ | settings, stderr=subprocess.DEVNULL
        )
        wait_for(self.answers, self.process)
        self.client.search_experiments()

    def answers(self):
        with suppress(requests.ConnectionError):
            return requests.get(f"{self.url}/health", timeout=120).ok

    def kill(self):
        for process in [*self.process.children(recursive=True), self.process]:
            process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    (server := Server(tmp_path_factory.mktemp("server"))).start()
    yield server
    server.kill()


@pytest.fixture
def server(running, cli, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", running.url.replace("//", "//ann:s3cret@"))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "120")  # the machine may be busy
    return running


def test_the_server_gets_the_whole_run(cli, server):
    git = ["git", "-c", "user.name=x", "-c", "user.email=x@example.test"]
    Path("notes").write_text("one")
    for arguments in ("init -q", "add notes", "commit -qm start"):
        subprocess.run([*git, *arguments.split()], check=True)
    Path("notes").write_text("two")
    printed = cli("train", *TRACKED, "-m", 1, "-n", "first", "-t", "owner=ann", "--json")
    result = json.loads(printed.stdout)
    assert f"tracking to {server.url}\n" in printed.stderr and "s3cret" not in printed.stdout + printed.stderr
    assert not Path("mlflow.db").exists()

    run = assert_mirrored(server.client, result["run_dir"])
    assert run.info.run_id == result["mlflow_run_id"]
    assert run.info.run_name == "first"
    assert {
        "batch_loss",
        "batch_accuracy",
        "test_accuracy",
        "elapsed_s",
        "images_per_s",
    } <= run.data.metrics.keys()
    assert {"trainer.batch_size": "64", "model.name": "mlp", "seed": "0"}.items() <= run.data.params.items()
    assert {
        "owner": "ann",
        "mnistlab.fingerprint": result["fingerprint"],
        "mnistlab.dataset_digest": result["dataset_digest"],
        "mnistlab.libraries.mnistlab": mnistlab.__version__,
        "mnistlab.git.dirty": "True",
        "mlflow.source.git.commit": subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip(),
    }.items() <= run.data.tags.items()
    assert run.data.tags["mnistlab.hardware.cpu"]
    assert outcome(download(result["run_id"], Path("copy").absolute()).path) == outcome(result["run_dir"])
    assert download("nosuchrun", Path("copy")) is None


def test_a_loss_that_is_not_finite_fails_the_run(cli, server):
    stderr = cli("train", *TRACKED, "-l", "1e30", status=3).stderr
    assert "the loss at step 2 is" in stderr
    (run,) = mnistlab.list_runs(status="failed")
    assert assert_mirrored(server.client, run["run_dir"]).info.status == "FAILED"


def test_own_pictures_are_sent_only_on_request(cli, server):
    images, labels = np.random.default_rng(0).integers(0, 256, (40, 8, 8), np.uint8), np.arange(40) % 4
    np.savez("own.npz", x_train=images[:20], y_train=labels[:20], x_test=images[20:], y_test=labels[20:])
    run_id = mnistlab.train("mlp", "own.npz").mlflow_run_id
    for asked in (False, True):
        assert "<figure>" in mnistlab.report(upload_pictures=asked).path.read_text(encoding="utf-8")
        page = Path(server.client.download_artifacts(run_id, "report/report.html")).read_text(
            encoding="utf-8"
        )
        assert "Confusion matrix" in page and ("<figure>" in page) == asked


@pytest.mark.parametrize("listening", [False, True], ids=["down", "hanging"])
def test_a_server_that_never_answers_costs_a_warning(cli, uninterrupted, listening):
    with socket.socket() as mute:
        mute.bind(("127.0.0.1", 0))
        if listening:
            mute.listen()
        env = {"MLFLOW_TRACKING_URI": f"http://ann:s3cret@127.0.0.1:{mute.getsockname()[1]}?key=s3cret"}
        printed = cli("train", *TRACKED, "--json", env=env)
        refusal = cli("sync", status=3, env=env).stderr
    assert outcome(json.loads(printed.stdout)["run_dir"]) == uninterrupted
    assert "mnistlab sync" in printed.stderr and ("timed out" if listening else "refused") in refusal
    assert "s3cret" not in printed.stdout + printed.stderr + refusal
    assert not any(b"s3cret" in path.read_bytes() for path in cli.folder.rglob("*") if path.is_file())


def test_sync_fills_the_gap_that_a_dying_server_leaves(cli, server, uninterrupted):
    def live():
        experiments = [experiment.experiment_id for experiment in server.client.search_experiments()]
        return server.client.search_runs(experiments, "attributes.status = 'RUNNING' and metrics.epoch = 1")

    with held(cli, "train", *TRACKED, GATED, "--json") as process:
        (run,) = wait_for(live)
        server.kill()
    stdout, stderr = process.communicate()
    server.start()
    run_dir = json.loads(stdout)["run_dir"]
    assert outcome(run_dir) == uninterrupted and "mnistlab sync" in stderr
    assert live()
    for _ in range(2):
        assert cli.json("sync")["runs"][0]["mlflow_run_id"] == run.info.run_id
        assert_mirrored(server.client, run_dir)


def test_replay_of_a_script_makes_no_second_run_on_the_server(cli, running):
    Path("s.py").write_text(
        f"""{MANUAL_STEP}
import mlflow, random
mlflow.set_tracking_uri("{running.url}")
mlflow.set_experiment("script")
with mlflow.start_run():
    model.weight.data *= random.random()
    step()
    mlflow.log_text("note", "note.txt")
"""
    )
    cli.run_json("--no-track", "s.py")
    assert cli.json("verify-repro")["verdict"] == "reproduced"
    experiment = running.client.get_experiment_by_name("script")
    assert len(running.client.search_runs([experiment.experiment_id])) == 1

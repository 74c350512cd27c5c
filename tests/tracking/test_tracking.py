"""The default store, SQLite in the working folder."""

import json
import shutil
import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import requests

import mnistlab
from mnistlab.tracking.destination import redacted, shown_uri
from tests.runs import GATED, TRACKED, assert_mirrored, free_port, held, outcome, store, wait_for


@pytest.mark.extended
def test_four_runs_at_once_in_an_empty_folder(cli):
    processes = [cli.start("train", *TRACKED, "-m", 1, f"seed={seed}", "--json") for seed in range(4)]
    for process, (stdout, stderr) in [(process, process.communicate()) for process in processes]:
        assert process.returncode == 0 and "warning" not in stderr and "tracking to" not in stderr, stderr
        assert_mirrored(store(cli.folder), json.loads(stdout)["run_dir"])


def test_a_run_stays_one_mlflow_run_through_a_kill_and_a_signal(cli, uninterrupted):
    def status():
        return [run.info.status for run in store(cli.folder).search_runs(["1"])]

    with held(cli, "train", *TRACKED, GATED) as process:
        wait_for((cli.folder / "mlflow.db").exists)
        (run,) = wait_for(lambda: [r for r in store(cli.folder).search_runs(["1"]) if r.data.metrics])
        assert run.info.status == "RUNNING"
        (tracker,) = psutil.Process(process.pid).children()
        process.kill()
        process.communicate()
    wait_for(lambda: status() == ["KILLED"])
    with suppress(psutil.NoSuchProcess):
        wait_for(lambda: tracker.status() == psutil.STATUS_ZOMBIE)

    with held(cli, "resume", env={"GATE_STEP": "94"}) as process:
        wait_for(lambda: status() == ["RUNNING"])
        process.send_signal(signal.SIGTERM)
    process.communicate()
    assert status() == ["KILLED"]

    result = mnistlab.resume()
    assert outcome(result.run_dir) == uninterrupted
    assert (
        result.mlflow_run_id
        == run.info.run_id
        == assert_mirrored(store(cli.folder), result.run_dir).info.run_id
    )


def test_sync_rebuilds_a_deleted_store_and_mends_a_moved_one(cli, finished, monkeypatch):
    (old := cli.folder / "old %41").mkdir()
    shutil.move("runs", old)
    monkeypatch.chdir(old)
    mnistlab.report()
    mnistlab.sync()
    assert list(Path("mlruns").rglob("receipt.json")) and list(cli.folder.iterdir()) == [old]
    Path("mlflow.db").unlink()
    shutil.rmtree("mlruns")
    (rebuilt,) = mnistlab.sync()

    monkeypatch.chdir(new := old.rename(cli.folder / "new %20 #1? 地方"))
    shutil.copytree(new / "runs" / finished.name, damaged := new / "runs/damaged")
    (damaged / "setup.json").write_text("{")
    with pytest.raises(mnistlab.InputError, match=r"1 of 2 runs were left out\n.*setup\.json"):
        mnistlab.sync()
    run = assert_mirrored(store(new), new / "runs" / finished.name)
    assert run.data.tags["mnistlab.moved_from"] == rebuilt["mlflow_run_id"]
    assert "<figure>" in Path(store(new).download_artifacts(run.info.run_id, "report/report.html")).read_text(
        "utf-8"
    )
    assert list(cli.folder.iterdir()) == [new]


def test_values_from_the_environment_are_in_no_stored_byte(cli, monkeypatch):
    monkeypatch.setenv("PRIVATE_RATE", "0.0123456789")
    monkeypatch.setenv("PRIVATE_WORD", "swordfish")
    monkeypatch.setenv("UNRELATED_TOKEN", "hunter2hunter2")
    job = ["run.name=${oc.env:PRIVATE_WORD}", "+run.tags.owner=${oc.env:PRIVATE_WORD}"]
    result = mnistlab.train(*TRACKED, *job, "optimizer.weight_decay=${oc.env:PRIVATE_RATE}", max_epoch=1)
    assert mnistlab.report().in_mlflow
    run = assert_mirrored(store(cli.folder), result.run_dir)
    assert run.data.params["optimizer.weight_decay"] == "${oc.env:PRIVATE_RATE}"
    assert Path(run.info.artifact_uri, "report/loss.png").exists()
    for path in filter(Path.is_file, cli.folder.rglob("*")):
        assert not any(word in path.read_bytes() for word in (b"0.0123456789", b"swordfish", b"hunter2")), (
            path
        )


@pytest.mark.extended
def test_ui_serves_the_store_and_leaves_no_process(cli, finished):
    (synced,) = mnistlab.sync()
    url = f"http://127.0.0.1:{(port := free_port())}"
    Path("uvicorn.py").write_text("raise SystemExit(1)")
    process = cli.start("ui", "--port", port, "--json")
    try:
        address = json.loads("".join(process.stdout.readline() for _ in range(4)))
        found = requests.post(
            f"{url}/api/2.0/mlflow/runs/search", json={"experiment_ids": ["1"]}, timeout=120
        )
        assert [run["info"]["run_id"] for run in found.json()["runs"]] == [synced["mlflow_run_id"]]
        assert f"port {port} cannot be used" in cli("ui", "--port", port, status=3).stderr
        made = requests.post(f"{url}/api/2.0/mlflow/experiments/create", json={"name": "new"}, timeout=120)
        place = store(cli.folder).get_experiment(made.json()["experiment_id"]).artifact_location
        assert Path(place).parent == cli.folder / "mlruns"
        family = psutil.Process(process.pid).children(recursive=True)
    finally:
        process.terminate()
    assert process.communicate() == ("", "")
    assert address == {"url": url, "runs_url": f"{url}/#/experiments/1/runs?workflowType=machine_learning"}
    assert family and all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in family)


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://ann:s3cret@example.test/x", "https://example.test/x"),
        ("https://ann:s3cret@/?#s3cret@example.test", "https://example.test"),
        ("postgresql://example.test/db?password=s3cret", "postgresql://example.test/db"),
        ("ann:s3cret@example.test:5000", "example.test:5000"),
    ],
)
def test_credentials_are_cut_from_the_uri(monkeypatch, uri, shown):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    assert shown_uri() == shown
    assert redacted(f"{uri} has the port 's3cret'") == f"{shown} has the port '***'"

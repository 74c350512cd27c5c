"""What a view sends to a real SQLite store, and how that store is made."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest

from mnistlab import InputError, MnistlabError
from mnistlab.records.folder import RunFolder
from mnistlab.tracking import experiments, jobs, local, view
from mnistlab.tracking.destination import SWEEP_TAG
from mnistlab.tracking.store import TIMEOUT, cause
from mnistlab.tracking.tags import PARENT_TAG
from mnistlab.tracking.view import UploadFailed, View
from tests.runs import assert_mirrored, store


@pytest.fixture
def client(cli, monkeypatch):
    monkeypatch.setenv(TIMEOUT, "5")
    local.prepare()
    return store(cli.folder)


@pytest.fixture
def folder(finished):
    return RunFolder(finished)


def sql(statement, *rows):
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        return database.executemany(statement, rows) if rows else database.execute(statement).fetchall()


def test_each_round_reads_only_what_is_new(client, folder):
    for step in range(200, 1300):
        folder.metrics().append({"step": step, "time": 1.0, "batch_loss": 0.5})
    (followed := View(client, folder)).update()
    folder.metrics().append(last := {"step": 1300, "time": 2.0, "batch_loss": 0.25})
    assert list(followed._journal.read()) == [last]
    View(client, folder).update()
    assert_mirrored(client, folder.path)


def test_a_stopped_run_is_uploaded_once(client, folder):
    folder.update(status="failed")
    run_id = (followed := View(client, folder)).update()
    Path(client.get_run(run_id).info.artifact_uri, "config.yaml").unlink()
    followed.update()
    assert "config.yaml" not in [file.path for file in client.list_artifacts(run_id)]


def test_a_removed_folder_stays_removed(client, folder):
    (followed := View(client, folder)).update()
    shutil.rmtree(folder.path)
    folder.await_release()
    with pytest.raises(InputError):
        followed.update()
    assert not folder.path.exists()


def test_a_tag_that_mlflow_would_refuse_is_fitted(client, folder):
    folder.update(tags={"विचार": "1"})
    assert client.get_run(View(client, folder).update()).data.tags["व_च_र"] == "1"


def test_a_run_is_found_beyond_the_first_page_of_experiments(client, folder):
    run_id = View(client, folder).update()
    columns = "name, artifact_location, lifecycle_stage, creation_time, last_update_time"
    sql(
        f"INSERT INTO experiments ({columns}) VALUES (?, 's3://b', 'active', 1e15, 1e15)",
        *((f"other {i}",) for i in range(1001)),
    )
    assert view.find(client, folder.path.name).info.run_id == run_id


def test_a_deleted_run_comes_back_and_a_deleted_experiment_is_named(client, folder, monkeypatch):
    client.delete_run(View(client, folder).update())
    View(client, folder).update()
    client.delete_experiment(assert_mirrored(client, folder.path).info.experiment_id)
    with pytest.raises(MnistlabError) as refusal:
        View(client, folder).update()
    assert "mlflow experiments restore -x 1" in cause(refusal.value)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "other")
    assert client.get_run(View(client, folder).update()).info.experiment_id == "2"


def test_a_sweep_takes_its_trials_status_and_may_be_deleted(client, folder):
    folder.update(tags={SWEEP_TAG: "sweep-1"})
    (failed := RunFolder(shutil.copytree(folder.path, folder.path.with_name("b")))).write(
        replace(folder.summary(), id="b", status="failed")
    )
    parent = client.get_run(View(client, folder).update()).data.tags[PARENT_TAG]
    assert client.get_run(parent).info.status == "FINISHED"
    run_id = View(client, failed).update()
    assert client.get_run(parent).info.status == "FAILED"
    client.delete_run(parent)
    assert View(client, failed).update() == run_id


def test_a_new_store_is_a_copy_of_a_blank_one_unless_that_is_damaged(client, cli, monkeypatch):
    def new_store():
        Path("mlflow.db").unlink()
        local.prepare()
        assert sql("SELECT * FROM experiments") == []
        return Path("mlflow.db").read_bytes()

    assert client.get_experiment("0").artifact_location == str(cli.folder / "mlruns/0")
    shutil.copytree(
        local.user_cache_path("mnistlab") / (name := f"mlflow-{mlflow.__version__}"), Path("cache", name)
    )
    monkeypatch.setattr(local, "user_cache_path", lambda _: cli.folder / "cache")
    blanks = list(Path("cache").glob("*/*.db"))
    assert new_store() in [blank.read_bytes() for blank in blanks]
    for blank in blanks:
        blank.write_bytes(blank.read_bytes()[:500_000])
    assert len(new_store()) > 500_000


def test_a_failed_upload_leaves_no_run_running(client, folder, monkeypatch):
    Path("blocked").touch()
    experiment = client.create_experiment("mine", "blocked/artifacts")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "mine")
    with pytest.raises(UploadFailed, match="without its files"):
        View(client, folder).update()
    assert [run.info.status for run in client.search_runs([experiment])] == ["FINISHED"]
    Path("blocked").unlink()
    assert "receipt.json" in [file.path for file in client.list_artifacts(View(client, folder).update())]


def test_an_experiment_from_plain_mlflow_ui_takes_runs(client, folder, cli):
    client.create_experiment("mnistlab", "mlflow-artifacts:/1")
    run_id = View(client, folder).update()
    receipt = (folder / "receipt.json").read_bytes()
    assert Path("mlartifacts/1", run_id, "artifacts/receipt.json").read_bytes() == receipt
    assert Path(jobs.download(client, folder.path.name, "copy"), "receipt.json").read_bytes() == receipt


def test_a_users_run_that_names_ours_or_holds_it_is_left_alone(client, folder):
    theirs = client.create_run("0", tags={"mnistlab.run_id": folder.path.name}).info.run_id
    before = client.get_run(theirs).to_dictionary()
    folder.update(tags={PARENT_TAG: theirs, "mnistlab.verdict": "reproduced"})
    ours = client.get_run(View(client, folder).update())
    assert client.get_run(theirs).to_dictionary() == before
    assert ours.data.tags[PARENT_TAG] == theirs and "mnistlab.verdict" not in ours.data.tags


@pytest.mark.parametrize("shared", [False, True], ids=["alone", "beside a run of the user's"])
def test_a_copied_folder_shows_its_own_runs_anew_and_touches_no_other(
    client, folder, cli, monkeypatch, tmp_path_factory, shared
):
    """The experiment is as 0.2.0 made it."""
    earlier = client.create_experiment("mnistlab", tags=experiments.KIND)
    users = [client.create_experiment("mine", str(tmp_path_factory.mktemp("far") / "mlruns/2"))]
    theirs = [client.create_run(each).info.run_id for each in users + [earlier] * shared]
    for run_id in theirs:
        client.log_text(run_id, "kept", "note.txt")
    folder.update(tags={SWEEP_TAG: "sweep-1"})
    client.set_tag(original := View(client, folder).update(), "mlflow.note.content", "a remark")

    monkeypatch.chdir(copy := shutil.copytree(cli.folder, tmp_path_factory.mktemp("copy") / "work"))
    for _ in range(2):
        experiments.catch_up(moved := store(copy))
    for run_id in theirs:
        assert moved.get_run(run_id).to_dictionary() == client.get_run(run_id).to_dictionary()
    run = assert_mirrored(moved, copy / "runs" / folder.path.name, "mnistlab (2)" if shared else "mnistlab")
    assert (
        Path(run.info.artifact_uri).is_relative_to(copy)
        and run.data.tags["mlflow.note.content"] == "a remark"
    )
    assert moved.get_run(run.data.tags[PARENT_TAG]).info.experiment_id == run.info.experiment_id
    assert View(moved, RunFolder(copy / "runs" / folder.path.name)).update() == run.info.run_id
    assert assert_mirrored(client, folder.path).info.run_id == original

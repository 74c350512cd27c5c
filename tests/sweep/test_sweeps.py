"""Sweeps through real launchers, processes and signals."""

import csv
import io
import json
import os
import shutil
import signal
import zipfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import torch
from mlflow import MlflowClient
from scipy import stats

import mnistlab
from mnistlab.config.flags import Request
from mnistlab.data.load import load_dataset
from mnistlab.sweep.grid import combinations
from mnistlab.sweep.plan import expand, find_finished
from mnistlab.sweep.status import StatusFolder
from mnistlab.sweep.trial import Task
from mnistlab.tracking.destination import SWEEP_TAG
from tests.conftest import Cli
from tests.runs import OWN_MODELS, receipt_in, wait_for

SHORT = ("mlp", "mnist-mini", "trainer.max_steps=20")
GRID = (*SHORT, "dataset.validation=0.1", "seed=0,1,2", "optimizer.lr=0.002,0.05")
OWN = (*SHORT, "run.track=false", "model._target_=own.Own")
SOURCE = (OWN_MODELS / "own.py").read_text()


@pytest.fixture(scope="module")
def swept(tmp_path_factory, offline):
    cli = Cli(tmp_path_factory.mktemp("swept"))
    return cli, cli.json("sweep", *GRID, "-j", 2, "-n", "rates", "--csv", "rates.csv")


@pytest.fixture
def grid(swept, monkeypatch):
    monkeypatch.chdir(swept[0].folder)
    return swept


@pytest.fixture
def own(cli):
    Path("own.py").write_text(SOURCE)
    return cli


def held_worker(process):
    return int(wait_for(lambda: Path("pid").exists() and Path("pid").read_text(), process))


def all_bytes(archive):
    with zipfile.ZipFile(archive) as opened:
        members = {name: opened.read(name) for name in opened.namelist()}
    return b"".join(
        all_bytes(io.BytesIO(each)) if name.endswith(".zip") else each for name, each in members.items()
    )


def accuracies(result, setting):
    return [trial["validation_accuracy"] for trial in result["trials"] if trial["setting"] == setting]


def test_a_trial_has_the_fingerprint_of_train(swept, cli):
    alone = mnistlab.train(*GRID[:4], "seed=2", "optimizer.lr=0.05", "run.track=false")
    fingerprints = [trial["fingerprint"] for trial in swept[1]["trials"]]
    assert fingerprints[-1] == alone.fingerprint
    assert len(set(fingerprints)) == 6


def test_summary_and_csv(grid):
    result = grid[1]
    assert [setting["rank"] for setting in result["settings"]] == [2, 1]
    values, spread = accuracies(result, 1), result["settings"][0]["validation_accuracy"]
    assert spread["std"] == pytest.approx(stats.tstd(values))
    assert (spread["low"], spread["high"]) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval()
    )
    row = next(csv.DictReader(Path("rates.csv").read_text("utf-8-sig").splitlines()))
    assert row["optimizer.lr"] == "0.002"
    assert float(row["validation_accuracy_mean"]) == spread["mean"]


def test_trials_are_nested_in_mlflow(grid):
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    runs = client.search_runs([client.get_experiment_by_name("mnistlab").experiment_id])
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert parent.info.run_name == "rates"
    assert {run.info.status for run in runs} == {"FINISHED"}
    fingerprints = sorted(run.data.tags["mnistlab.fingerprint"] for run in children)
    assert fingerprints == sorted(trial["fingerprint"] for trial in grid[1]["trials"])


def test_the_same_command_trains_nothing(grid):
    again = mnistlab.run_sweep(*GRID)
    assert [(t.run_id, t.reused) for t in again.trials] == [(t["run_id"], True) for t in grid[1]["trials"]]


def test_compare_is_welchs_test(grid):
    cli, result = grid
    one, two = (f"{result['sweep_id']}:{number}" for number in (1, 2))
    differing, same = cli.json("compare", one, two, one)["comparisons"]
    welch = stats.ttest_ind(accuracies(result, 2), accuracies(result, 1), equal_var=False)
    assert (differing["low"], differing["high"]) == pytest.approx(welch.confidence_interval())
    assert differing["exceeds_noise"] is True
    assert same["exceeds_noise"] is False
    with pytest.raises(mnistlab.InputError, match="is not a setting"):
        mnistlab.compare_settings(one, f"{result['sweep_id']}:3")


@pytest.mark.extended
def test_failures_leave_the_rest_and_the_bundle_verifies(own):
    result = own.json("sweep", *OWN, "+model.fault=die,/home/zaphod/zaphod-raise,none", "-j", 1, status=3)
    died, raised, good = result["trials"]
    assert "process died" in died["error"]
    assert "no such model" in raised["error"]
    assert good["status"] == "finished"
    assert "setting 1 lacks seeds 0" in result["notes"]
    assert any(note.startswith("not ranked") for note in result["notes"])
    assert [setting["rank"] for setting in result["settings"]] == [None] * 3

    mnistlab.bundle_sweep(result["sweep_id"], "zaphod.zip")
    assert json.loads(zipfile.Path("zaphod.zip", "summary.json").read_bytes())["trials"] == result["trials"]
    assert b"zaphod" in all_bytes("zaphod.zip")
    words = ("bundle", f"runs/sweeps/{result['sweep_id']}", "-o", "zaphod.zip", "--anonymous")
    printed = own(*words, env={"LOGNAME": "zaphod"}).stdout
    assert "summary.json, trials/\n" in printed and "--run zaphod.zip --trust-code" in printed
    assert b"zaphod" not in (content := all_bytes("zaphod.zip")) and b"anonymous-raise" in content
    (check,) = mnistlab.verify(run="zaphod.zip", trust_code=True).checks
    assert check.subject == "setting-3-seed-0.zip"
    assert check.verdict == "reproduced"

    shutil.unpack_archive("zaphod.zip", "unpacked")
    whole, trial = mnistlab.verify(run=["zaphod.zip", "unpacked"]).checks
    assert "holds several runs" in whole.message and "--trust-code" in trial.message


@pytest.mark.extended
def test_a_model_that_turns_out_native_has_the_fingerprint_of_train(cli, monkeypatch, request):
    """Its module lies beside the calling script, and the folder's name means something to Hydra."""
    (beside := cli.folder / "scripts").mkdir()
    (beside / "own.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(beside)
    (home := cli.folder / "实验 ${x} it's").mkdir()
    monkeypatch.chdir(home)
    monkeypatch.setattr("loky.cpu_count", lambda: 2)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)

    words = (*OWN, "+model.native_at=1,5", "run.name=mine")
    result = mnistlab.run_sweep(*words, jobs=2)
    assert [run["name"] for run in mnistlab.list_runs()] == ["mine"] * 3  # only the late one is repeated
    alone = [mnistlab.train(*OWN, f"+model.native_at={step}").fingerprint for step in (1, 5)]
    assert [trial.fingerprint for trial in result.trials] == alone
    assert mnistlab.run_sweep(*words).trials == [replace(trial, reused=True) for trial in result.trials]


def test_a_trial_that_has_gone_native_resumes_on_its_own_threads(own):
    (trial,) = expand(Request(*OWN[:2], [*OWN[2:], "+model.native_at=3", "run.checkpoint_seconds=0"]))
    (status := StatusFolder(own.folder / "sweeps/sweep/launch")).path.parent.mkdir(parents=True)
    status.create()
    Path("fail").touch()
    Task(replace(trial, threads=1), {}, own.folder, status)()
    assert "not now" in status.read(trial)["error"]
    Path("fail").unlink()
    Task(replace(trial, threads=2), {}, own.folder, status)()
    assert status.read(trial)["error"] is None


def test_an_interrupted_sweep_resumes(own):
    words = ("sweep", *OWN, "seed=0,1", "-j", 1)
    Path("hold").touch()
    process = own.start(*words)
    held_worker(process)
    process.send_signal(signal.SIGINT)
    wait_for(lambda: list(Path("runs/sweeps").glob("*/*/stop")), process)
    Path("hold").unlink()
    assert "same command" in process.communicate(timeout=300)[1]
    assert process.returncode == 130
    (stopped,) = mnistlab.list_runs()
    assert stopped["status"] == "killed"
    with pytest.raises(mnistlab.InputError, match="has not finished"):
        mnistlab.bundle_sweep(str(next(Path("runs/sweeps").glob("sweep-*"))), "all.zip")

    first, second = own.json(*words)["trials"]
    assert first["run_id"] == stopped["run_id"]
    assert second["status"] == "finished"
    assert "training from step 10" in Path(stopped["run_dir"], "log.txt").read_text()
    assert first["fingerprint"] == mnistlab.train(*OWN).fingerprint


def test_a_killed_sweep_leaves_its_trial_saved_and_no_worker(own):
    Path("hold").touch()
    process = own.start("sweep", *OWN, "seed=0,1", "hydra.launcher.n_jobs=1")
    worker = psutil.Process(held_worker(process))
    process.kill()
    process.communicate()
    wait_for(lambda: list(Path("runs/sweeps").glob("*/*/stop")))
    Path("hold").unlink()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    (stopped,) = mnistlab.list_runs()
    assert stopped["status"] == "killed"
    assert "is saved at step 10" in stopped["error"]


@pytest.mark.extended
def test_a_preempted_submitit_job_resumes(own):
    Path("hold").touch()
    words = (*OWN, "device.threads=1", "--launcher", "submitit-local", "--json")
    process = own.start("sweep", *words, env={"SUBMITIT_PREEMPT_SIGNAL": "USR1"})
    os.kill(held_worker(process), signal.SIGUSR1)
    Path("hold").unlink()
    (trial,) = json.loads(process.communicate(timeout=300)[0])["trials"]
    assert "training from step 10" in Path("runs", trial["run_id"], "log.txt").read_text()
    assert trial["fingerprint"] == mnistlab.train(*OWN).fingerprint


def test_a_worker_without_the_disk_reports_through_mlflow(swept, cli, monkeypatch):
    store = cli.folder / "shared.db"
    store.write_bytes((swept[0].folder / "mlflow.db").read_bytes())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{store}")
    (trial,), home = expand(Request(*SHORT[:2], SHORT[2:])), cli.folder / "home"
    (home / "status").mkdir(parents=True)  # as Hydra does on every worker
    Task(trial, {SWEEP_TAG: "sweep-0"}, home, StatusFolder(home / "status"))()
    (run,) = mnistlab.list_runs()
    monkeypatch.chdir(home)
    fetched = find_finished([trial], home, through_mlflow=True)[trial.id]
    assert receipt_in(fetched)["fingerprint"] == run["fingerprint"]


def test_identity_follows_what_decides_the_result(own):
    request = Request(*OWN[:2], OWN[2:])
    (before,) = expand(request)
    assert expand(replace(request, flags={"tags": {"a": "b"}}))[0].id == before.id
    assert expand(replace(request, flags={"batch_size": 32}))[0].id != before.id
    Path("own.py").write_text(SOURCE + "# edited\n")
    assert expand(request)[0].id != before.id


@pytest.mark.extended
def test_a_trial_is_known_by_the_weights_that_its_constructor_reads(own):
    def swept(bias):
        Path("bias.txt").write_text(bias)
        (trial,) = mnistlab.run_sweep(*OWN, "+model.bias=bias.txt").trials
        return trial

    first = swept("0.5")
    with pytest.raises(mnistlab.InputError, match="not now"):  # an interrupted run of the same trial
        Path("bias.txt").write_text("2.0")
        Path("fail").touch()
        mnistlab.train(*OWN, "+model.bias=bias.txt", tags=mnistlab.list_runs()[0]["tags"])
    Path("fail").unlink()
    second = swept("1.0")
    assert not second.reused and [run["status"] for run in mnistlab.list_runs()] == [
        "finished",
        "failed",
        "finished",
    ]
    assert first.fingerprint != second.fingerprint == mnistlab.train(*OWN, "+model.bias=bias.txt").fingerprint
    assert swept("0.5") == replace(first, reused=True)


def test_models_sweep_and_lists_do_not(cli):
    trials = expand(Request("mlp,cnn", "mnist-mini", ["dataset.mean=[0.1]", "seed=range(3,4)"]))
    assert [trial.label for trial in trials] == ["model=mlp seed=3", "model=cnn seed=3"]


def test_names_and_values_are_shown_as_they_were_typed():
    points = combinations(Request("mlp", "猫 图,it's", ["+model.x=true,'a b'"]))
    assert points[-1][0].overrides == [r"dataset='it\'s'", "+model.x='a b'"]
    assert [values for _, values in points[:2]] == [
        {"dataset": "猫 图", "model.x": x} for x in ("true", "a b")
    ]


def test_a_dataset_is_opened_once(cli, monkeypatch):
    opened = Mock(wraps=load_dataset)
    monkeypatch.setattr("mnistlab.data.load.load_dataset", opened)
    assert len(expand(Request(*SHORT[:2], ["seed=0,1"]))) == 2
    assert opened.call_count == 1


@pytest.mark.parametrize(
    ("override", "options", "message"),
    [
        ("optimizer.lr=0.1,-1", {}, "greater than 0"),
        ("seed=1,1", {}, "would be the same"),
        ("seed=range(1000000000)", {}, "1 to 1,000 trials"),
        ("optimizer.lr=interval(0,1)", {}, "not a list of values"),
        ("seed=0", {"launcher": "slrum"}, "Did you mean 'slurm'"),
        ("seed=range(0,3,0)", {}, "must not be zero"),
        ("seed=0", {"csv": "."}, "cannot be written"),
        ("seed=0", {"jobs": 0}, "above 0"),
        ("hydra.launcher.timeout_min=5", {}, "the local launcher does not take"),
    ],
)
def test_mistakes_stop_it_before_it_starts(cli, override, options, message):
    with pytest.raises(mnistlab.InputError, match=message):
        mnistlab.run_sweep(*SHORT, override, **options)
    assert not Path("runs").exists()

import json
import shutil
import sqlite3
from pathlib import Path

import numpy as np
import pytest

import mnistlab
from mnistlab.records.folder import RunFolder
from mnistlab.training.tensors import read_tensors, write_tensors


def test_the_latest_finished_run_is_replayed_on_other_threads_and_keeps_its_verdict(lab, cli):
    run, newer = lab.train(), lab.train("seed=1")
    RunFolder(newer).update(status="killed")
    done = cli("verify-repro", "--json")
    result = json.loads(done.stdout)
    assert result["verdict"] == "reproduced"
    assert result["reproduced"] is True
    assert result["first_divergence"] is None
    assert result["subject"] == run.name
    assert result["steps_checked"] == 8
    assert result["replay_threads"] != result["recorded_threads"]
    assert f"the newer run {newer.name} is unfinished" in done.stderr
    assert json.loads((run / "verification.json").read_text())["verdict"] == "reproduced"
    assert RunFolder(run).summary().verdict == "reproduced"


def test_without_runs_the_sample_is_trained_twice(cli):
    done = cli("verify-repro", "device.threads=1", "--steps", 2)
    assert "cnn is trained on mnist-mini twice" in done.stderr
    assert "prefix-matches" in done.stdout and "first 2 steps of 2 fresh runs" in done.stdout


def test_the_verdict_is_tagged_and_a_run_that_only_mlflow_has_is_checked(lab, cli):

    run = mnistlab.train("mlp", "tiny.npz").run_dir
    assert mnistlab.verify().reproduced
    database = sqlite3.connect("mlflow.db")
    assert ("reproduced",) in database.execute("SELECT value FROM tags WHERE key LIKE '%verdict'").fetchall()
    database.close()
    shutil.rmtree(run)
    result = mnistlab.verify(run=run.name)
    assert result.verdict == "reproduced"
    assert result.notes == []


def test_a_prefix_says_that_it_is_one_and_vouches_for_no_accuracy(lab):
    receipt = lab.forge(lab.train(), "r.json", {"epochs/-1/test_accuracy": 0.999})
    result = mnistlab.verify(run=receipt, steps=3)
    assert result.verdict == "prefix-matches"
    assert result.reproduced is False
    assert result.exit_status == 0
    assert "first 3 of 8 steps" in result.message
    assert result.recomputed_accuracy is result.fingerprint is None


def test_a_receipt_alone_replays_with_its_data_elsewhere(lab, cli, monkeypatch):
    run = lab.train()
    lab.forge(run, "empty/r.json")
    Path("tiny.npz").rename("moved.npz")
    monkeypatch.chdir("empty")
    lost = mnistlab.verify(run="r.json")
    assert (lost.verdict, lost.exit_status) == ("cannot-check", 2) and "--data PATH" in lost.message
    assert mnistlab.verify(run="r.json", data="../moved.npz").verdict == "reproduced"
    assert [path.name for path in Path().iterdir()] == ["r.json"]


def test_one_changed_pixel_is_found_though_the_cache_takes_the_file_for_unchanged(lab, cli, monkeypatch):
    from mnistlab.data import cache, entry, load

    run = lab.train()
    stale = load.load_dataset("tiny.npz")
    lab.write_data("tiny.npz", pixel=1)
    write = entry.write
    monkeypatch.setattr(load, "stamp", lambda files, *_: cache.stamp(files))
    monkeypatch.setattr(  # the old pixels under the new file's stamp
        entry,
        "write",
        lambda path, name, _, *rest: write(path, name, entry.Contents.of(stale.splits, stale.classes), *rest),
    )
    assert load.load_dataset("tiny.npz", reread=True).digest == stale.digest
    monkeypatch.setattr(entry, "write", None)
    assert load.load_dataset("tiny.npz").digest == stale.digest
    result = cli.json("verify-repro", "--run", run.name, status=1)
    assert result["verdict"] == "diverged"
    assert result["first_divergence"]["stage"] == "data"
    assert result["causes"][0].startswith("data: other pixels")


def test_a_changed_weights_file_diverges(lab):
    run = lab.train()
    weights, _ = read_tensors(run / "weights.safetensors")
    weights["head.bias"][0] = np.nextafter(weights["head.bias"][0], np.float32(9))
    write_tensors(run / "weights.safetensors", weights)
    result = mnistlab.verify()
    assert result.verdict == "diverged"
    assert result.first_divergence.stage == "weights file"


def test_a_run_is_replayed_from_the_source_that_it_saved(lab):
    lab.train(model="net")
    lab.edit_model("1.5", "1.25")
    result = mnistlab.verify()
    assert result.verdict == "reproduced" and "net.py has changed since" in result.notes[0]


def test_a_native_run_on_other_threads_cannot_be_checked_and_shows_its_metrics(lab):
    # The model stands in for a kernel whose sums depend on the thread count, which not every CPU shows.
    lab.edit_model("1.5", "1 + __import__('torch').get_num_threads()")
    lab.train("numerics=native", model="net")
    assert mnistlab.verify().verdict == "reproduced"
    result = mnistlab.verify(None, None, "device.threads=1")
    assert result.verdict == "cannot-check"
    assert result.exit_status == 2
    assert result.causes == ["threads: 2 -> 1"]
    assert result.first_divergence.layer == "scale"
    assert None not in (result.claimed_accuracy, result.recomputed_accuracy)


def test_another_numerics_version_cannot_be_checked(lab):
    result = mnistlab.verify(run=lab.forge(lab.train(), "r.json", {"numerics_version": 99}))
    assert result.verdict == "cannot-check" and "numerics version 99" in result.message


def test_reference_receipts_are_replayed(lab, monkeypatch):
    run = lab.train()
    lab.forge(run, "reference/good.json")
    lab.forge(run, "reference/off.json", {"config/optimizer/lr": 0.5})
    monkeypatch.setattr("mnistlab.repro.verify.REFERENCE", Path("reference"))
    result = mnistlab.verify(reference=True)
    assert [check.verdict for check in (*result.checks, result)] == ["reproduced", "diverged", "diverged"]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("mlp", "tiny.npz"), {"run": "x"}, "only one of"),
        (("mlp", "tiny.npz"), {"runs": 1}, "at least 2"),
        (("mlp", "tiny.npz"), {"update": True}, "needs --against"),
        (("mlp", "tiny.npz"), {"data": "x"}, "for recorded runs"),
        (("mlp", "tiny.npz"), {"against": "net.py", "update": True}, "cannot be a baseline"),
        ((), {"against": "b.json"}, "need MODEL and DATASET"),
        (("my run.json",), {}, "--run 'my run.json'"),
        (("latest",), {}, "--run latest"),
        ((), {"csv": "conf"}, "cannot be written"),
        ((), {"steps": 0}, "above 0"),
        ((), {"time_limit": float("nan")}, "above 0"),
        ((), {"csv": "nowhere/a.csv"}, "does not exist"),
        ((None, None, "seed=1"), {"run": "x"}, "seed cannot change"),
    ],
)
def test_bad_usage_is_refused_before_any_work(lab, arguments, options, message):
    with pytest.raises(mnistlab.InputError, match=message):
        mnistlab.verify(*arguments, **options)

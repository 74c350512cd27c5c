"""What stands beside a verdict is what was checked, whichever file is edited afterwards."""

import json
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import pytest

import mnistlab
from mnistlab.records import trust, verdicts
from mnistlab.records.folder import RunFolder
from mnistlab.records.receipt import Receipt
from mnistlab.tracking import local
from mnistlab.tracking.store import TIMEOUT
from mnistlab.tracking.view import View
from tests.runs import receipt_in, store

FORGED = {"model": "resnet50", "dataset": "cifar10", "test_accuracy": 0.999, "name": "best", "epochs": 9}


@pytest.fixture(scope="module")
def checked(original, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("checked")):
        run = shutil.copytree(original.run_dir, Path("runs", original.run_id).absolute())
        assert mnistlab.verify().reproduced
    return run


@pytest.fixture
def run(checked, cli):
    return shutil.copytree(checked, cli.folder / "runs" / checked.name, copy_function=shutil.copyfile)


@pytest.fixture
def in_mlflow(run, cli, monkeypatch):
    monkeypatch.setenv(TIMEOUT, "5")
    local.prepare()
    client = store(cli.folder)
    return lambda: client.get_run(View(client, RunFolder(run)).update())


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def listed():
    (row,) = mnistlab.list_runs()
    return row


def test_an_edited_summary_changes_nothing(run, cli):
    honest = listed()
    edit(run / "run.json", **FORGED, id="other", verdict="diverged", tags={"a": "b"})
    assert listed() == honest and honest["verdict"] == "reproduced"
    assert f"mlp mnist-mini reproduced {honest['test_accuracy']:.4f}" in " ".join(cli("runs").stdout.split())
    script = "import mnistlab, sys; mnistlab.list_runs(); assert not {'pydantic', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    "name", ["receipt.json", "setup.json", "config.yaml", "metrics.jsonl", "weights.safetensors"]
)
def test_an_edited_record_loses_its_verdict(run, name):
    content = (run / name).read_bytes()
    (run / name).write_bytes(content.replace(b"0", b"9", 1))
    assert listed()["verdict"] is None
    (run / name).write_bytes(content)
    assert listed()["verdict"] == "reproduced"


def test_a_verdict_cannot_be_typed(run):
    stored = json.loads((run / verdicts.FILE).read_text())
    edit(run / "run.json", verdict="reproduced")
    edit(run / verdicts.FILE, facts=stored["facts"] | FORGED)
    assert listed()["verdict"] is None
    del stored["seal"]  # as an earlier release wrote it
    (run / verdicts.FILE).write_text(json.dumps(stored))
    assert listed()["verdict"] is None
    (run / verdicts.FILE).unlink()
    assert listed()["verdict"] is None
    edit(run / "run.json", status="reproduced")
    assert mnistlab.list_runs() == []


def test_a_verdict_of_an_earlier_release_stands_while_the_receipt_is_the_same(run):
    honest, receipt = listed(), Receipt.read(run / "receipt.json")
    stored = json.loads((run / verdicts.FILE).read_text())
    (run / verdicts.FILE).write_text(
        json.dumps({k: stored[k] for k in stored.keys() - {"seal", "facts", "files"}})
    )
    edit(run / "run.json", seal=trust.signature([(receipt.config, receipt.sources)]), **FORGED)
    assert listed() == honest
    for change in (
        {"epochs": [receipt.epochs[-1] | {"test_accuracy": 0.999}]},
        {"config": receipt.config | {"seed": 1}},
    ):
        receipt.model_copy(update=change).write(run / "receipt.json")
        assert listed()["verdict"] is None


def test_one_built_in_model_cannot_pass_for_another(run):
    receipt = receipt_in(run)
    receipt["config"]["model"]["name"] = "resnet50"
    assert verdicts.facts(receipt)["model"] == "mlp"


@pytest.mark.parametrize("name", ["run.json", "setup.json", "metrics.jsonl"])
def test_mlflow_shows_a_run_anew_that_it_got_from_an_edited_record(run, in_mlflow, name):
    honest = {each: (run / each).read_text() for each in (name, verdicts.FILE)}
    accuracy = listed()["test_accuracy"]
    (run / verdicts.FILE).unlink()
    (run / name).write_text(honest[name].replace('"mlp"', '"resnet50"').replace(str(accuracy), "0.999"))
    forged = in_mlflow()
    for each, text in honest.items():
        (run / each).write_text(text)
    shown = in_mlflow()
    assert "mnistlab.verdict" not in forged.data.tags and shown.data.tags["mnistlab.verdict"] == "reproduced"
    assert shown.info.run_name.startswith("mlp-") and shown.data.params["model.name"] == "mlp"
    assert shown.data.metrics["test_accuracy"] == accuracy


def test_mlflow_takes_a_verdict_back(run, in_mlflow):
    first = in_mlflow()
    RunFolder(run).metrics().append({"step": 999, "time": 1.0, "test_accuracy": 0.999})
    assert "mnistlab.verdict" in first.data.tags and "mnistlab.verdict" not in in_mlflow().data.tags
    facts = verdicts.facts(receipt_in(run))
    verdicts.keep(run, {"verdict": "reproduced"}, facts, verdicts.snapshot(run))  # a replay does not read it
    assert "mnistlab.verdict" not in in_mlflow().data.tags


def test_a_report_goes_by_the_receipt(run):
    (run / verdicts.FILE).unlink()
    edit(run / "run.json", **FORGED)
    page = mnistlab.report().path.read_text(encoding="utf-8")
    assert "mlp on mnist-mini" in page and "steps in 2 epochs" in page and "resnet50" not in page

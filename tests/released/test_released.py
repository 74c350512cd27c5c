"""What any release stored opens whole with today's code. The readers' results are held against plain JSON."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import mnistlab
from mnistlab.records.stored_run import StoredRun
from mnistlab.training import checkpoints
from mnistlab.training.events import Started

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
PUBLIC_KEY = bytes(32)


def read(path):
    return json.loads(Path(path).read_bytes())


def stored_runs():
    return {path.parent: read(path) for path in Path("runs").glob("*/run.json")}


def folder_of(name):
    (folder,) = [folder for folder, summary in stored_runs().items() if summary["name"] == name]
    return folder


def outcome(run):
    return {"fingerprint": run.fingerprint, "test_accuracy": run.epochs[-1]["test_accuracy"]}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name, autouse=True)
def expected(request, tmp_path, monkeypatch):
    """Each test works in a copy of the release's folder, as someone who did not train its runs."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "work"))
    return read("expected.json")


@pytest.fixture
def receipt():
    return read(folder_of("finished") / "receipt.json")


def test_every_run_is_listed_with_all_its_fields():
    listed = {run["run_id"]: run for run in mnistlab.list_runs()}
    assert len(listed) == len(stored_runs()) > 2
    for summary in stored_runs().values():
        shown = summary.keys() - {"format", "id", "seal", "source_roots"}
        assert {key: listed[summary["id"]][key] for key in shown} == {key: summary[key] for key in shown}


def test_the_runs_are_still_their_owners(tmp_path, monkeypatch):
    """Or an upgrade would have users pass --trust-code for their own models."""
    assert not StoredRun.open("finished").own
    (state := tmp_path / "state").mkdir()
    (state / "key").write_bytes(PUBLIC_KEY)
    monkeypatch.setattr("mnistlab.records.trust.user_state_path", lambda _: state)
    assert StoredRun.open("finished").own


def test_the_finished_run_is_reproduced(receipt):
    result = mnistlab.verify(run="finished")
    assert result.verdict == "reproduced"
    assert result.fingerprint == receipt["fingerprint"]
    assert result.recomputed_accuracy == receipt["epochs"][-1]["test_accuracy"]


def test_the_final_and_the_best_weights_score_what_was_stored(receipt):
    last, best = receipt["epochs"][-1], max(receipt["epochs"], key=lambda each: each["validation_accuracy"])
    scores = mnistlab.evaluate("finished")
    assert scores.accuracy == last["test_accuracy"]
    assert scores.loss == last["test_loss"]
    assert mnistlab.evaluate("finished", split="validation", best=True).loss == best["validation_loss"]


def test_the_last_checkpoint_holds_the_final_state(receipt):
    tensors, history, extras = checkpoints.load(max(folder_of("finished").glob("checkpoints/*")))
    weights = load_file(folder_of("finished") / "weights.safetensors")
    assert all((tensors[name] == array).all() for name, array in weights.items())
    assert [f"{digest:016x}" for digest in history.digests] == " ".join(receipt["digests"]).split()
    assert extras["run_id"] == receipt["run_id"]


def test_the_interrupted_run_resumes_in_the_middle_of_its_epoch(expected):
    saved_at = int(max(folder_of("interrupted").glob("checkpoints/*")).stem.removeprefix("step-"))
    events = []
    assert outcome(mnistlab.resume(observer=events.append)) == expected["resumed"]
    (started,) = [event for event in events if isinstance(event, Started)]
    assert started.step == saved_at and saved_at % started.steps_per_epoch  # step 0 gives the same bits


def test_the_finished_run_is_continued(expected, receipt):
    child = mnistlab.resume("finished", max_epoch=len(receipt["epochs"]) + 1)
    assert outcome(child) == expected["continued"]
    assert child.parent_id == receipt["run_id"]


def test_the_report_is_whole(receipt, caplog):
    page = mnistlab.report("finished").path.read_text(encoding="utf-8")
    first_layer = json.loads((folder_of("finished") / "layers.jsonl").read_text().splitlines()[0])["layers"]
    accuracy = f"{100 * receipt['epochs'][-1]['test_accuracy']:.2f} %"
    for fact in (receipt["fingerprint"], accuracy, *first_layer):
        assert fact in page
    assert "No confusion matrix" not in page
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_runs_are_synced_to_mlflow(receipt):
    from mlflow import MlflowClient

    ids = {run["run_id"]: run["mlflow_run_id"] for run in mnistlab.sync(["finished", "interrupted"])}
    client = MlflowClient(f"sqlite:///{Path('mlflow.db').absolute()}")
    assert client.get_run(ids[folder_of("interrupted").name]).info.status == "KILLED"
    run = client.get_run(ids[receipt["run_id"]])
    assert run.info.status == "FINISHED"
    assert run.data.tags["mnistlab.fingerprint"] == receipt["fingerprint"]
    assert [point.value for point in client.get_metric_history(run.info.run_id, "test_accuracy")] == [
        epoch["test_accuracy"] for epoch in receipt["epochs"]
    ]


def test_the_bundle_is_reproduced_from_its_own_code_and_data(expected):
    Path("digits.npz").unlink()
    result = mnistlab.verify(run="bundle.zip", trust_code=True)
    assert result.verdict == "reproduced"
    assert {"fingerprint": result.fingerprint, "test_accuracy": result.recomputed_accuracy} == expected[
        "bundle"
    ]


def test_the_bundles_of_a_script_and_of_a_module_are_reproduced(expected):
    if "other bundles" not in expected:
        pytest.skip("that release had neither")
    Path("digits.npz").unlink()
    for name, fingerprint in expected["other bundles"].items():
        result = mnistlab.verify(run=name, trust_code=True)
        assert (result.verdict, result.fingerprint) == ("reproduced", fingerprint)


def test_the_sweeps_settings_are_compared(expected):
    name = expected["sweep"]["id"]
    (gap,) = mnistlab.compare_settings(f"{name}:1", f"{name}:2")
    assert [gap.low, gap.difference, gap.high] == pytest.approx(expected["sweep"]["interval"])


def test_the_onnx_file_predicts(expected):
    (prediction,) = mnistlab.predict("model.onnx", "digit.png").predictions
    assert prediction.classes == expected["prediction"]["classes"]
    assert prediction.probabilities == pytest.approx(expected["prediction"]["probabilities"], abs=1e-4)

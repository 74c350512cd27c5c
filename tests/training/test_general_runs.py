"""A run on the general engine is a run like any other."""

import json
import shutil
from pathlib import Path

import pytest

import mnistlab
from mnistlab.errors import InputError, Interrupted
from tests.runs import OLD_TORCH_KERNELS, receipt_in, stop_at

MODEL, SETTINGS = "models/attending.py:Net", ("trainer.max_steps=12", "optimizer=adam")


@pytest.fixture(autouse=True)
def model_file(cli):
    Path("models").mkdir()
    shutil.copy(Path(__file__).with_name("own") / "attending.py", "models")


def edited(path, library, version):
    record = json.loads(path.read_bytes())
    record["environment"]["libraries"][library] = version
    return record


def test_a_file_and_a_class_are_all_that_it_takes(cli, train):
    run = cli.json("train", MODEL, "mnist-mini", *SETTINGS, "+model.width=8", "run.track=false")
    receipt = receipt_in(run["run_dir"])
    assert (run["guarantee"], receipt["engine"], list(receipt["sources"])) == (
        "portable",
        "general",
        ["attending.py"],
    )
    assert receipt["config"]["model"] == {
        "_target_": "attending.Net",
        "name": "Net",
        "input_size": None,
        "width": 8,
    }
    assert (
        cli.json("verify-repro", "device.threads=7", "-g", env=OLD_TORCH_KERNELS)["verdict"] == "reproduced"
    )
    assert mnistlab.evaluate().loss == run["epochs"][-1]["test_loss"]
    assert mnistlab.export().largest_difference < 1e-4
    page = mnistlab.report().path.read_text("utf-8")
    assert "block.self_attn.in_proj_weight" in page and "No confusion matrix" not in page


def test_a_models_annotations_need_not_resolve(train):
    Path("typed.py").write_text(
        "from torch import nn\n"
        "def net(num_classes: Count) -> Model:\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(784, num_classes))\n"
    )
    assert train("typed.py:net", "trainer.max_steps=1").guarantee == "portable"


def test_it_has_the_same_bits_on_any_threads_and_after_an_interrupt(train):
    with pytest.raises(Interrupted):
        train(MODEL, *SETTINGS, observer=stop_at(5))
    fingerprints = {train(MODEL, *SETTINGS, f"device.threads={n}").fingerprint for n in (1, 3)}
    assert fingerprints == {mnistlab.resume().fingerprint}


@pytest.mark.extended
def test_another_version_of_torch_excuses_a_difference_and_stops_a_resume(train):
    run = train(MODEL, *SETTINGS)
    record = edited(run.run_dir / "receipt.json", "torch", "2.1.0")
    record["digests"][0] = "0" * 16 + record["digests"][0][16:]
    Path("other.json").write_text(json.dumps(record))
    result = mnistlab.verify(run="other.json", trust_code=True, config_dir="models")
    assert result.verdict == "cannot-check" and "other versions (torch 2.1.0 -> " in result.message
    (run.run_dir / "receipt.json").write_text(
        json.dumps(edited(run.run_dir / "receipt.json", "torch", "2.1.0"))
    )
    with pytest.raises(InputError, match=r"began on other versions \(torch 2.1.0 -> "):
        mnistlab.resume(run.run_id, max_epoch=2)


def test_a_difference_is_traced_to_its_layer(train):
    first = train(MODEL, *SETTINGS)
    file = Path("models/attending.py")
    file.write_text(file.read_text().replace("0.1, batch_first=True", "0.1, 'gelu', batch_first=True"))
    (found,) = mnistlab.compare(first.run_id, train(MODEL, *SETTINGS).run_id)
    assert (found.first_divergence.stage, found.first_divergence.layer) == ("forward pass", "block.dropout")


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("models/attending.py", "Write it as models/attending.py:Net"),
        ("models/absent.py:Net", "there is no file"),
        ("models/attending.py:Other", "attending.Other cannot be imported"),
        ("my-net.py:Net", "Rename it"),
        ("mine", "./conf has it\nAdd --config-dir conf"),
    ],
)
def test_a_slip_in_naming_the_model_gets_advice(train, model, message):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/mine.yaml").touch()
    Path("my-net.py").touch()
    with pytest.raises(InputError, match=message):
        train(model)

"""A run claims only what holds. own/claims.py has the models."""

import shutil
import signal
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file

import mnistlab
from mnistlab.data.load import load_dataset
from mnistlab.errors import InputError, Interrupted, MnistlabError
from mnistlab.training.events import Step
from tests.runs import receipt_in, stop_at


@pytest.fixture
def run(train):
    """Train a class of claims.py."""
    shutil.copy(Path(__file__).with_name("own") / "claims.py", ".")
    for group in ("model", "loss"):
        Path("conf", group).mkdir(parents=True)
    Path("conf/loss/learned.yaml").write_text("_target_: claims.LearnedLoss\n")

    def run(name, *overrides, module="claims", steps=20, **flags):
        Path("conf/model/own.yaml").write_text(f"_target_: {module}.{name}\n")
        return train("own", f"trainer.max_steps={steps}", *overrides, config_dir="conf", **flags)

    return run


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("Plain", ["+model.outputs=1000"], "gives 1000 scores for an image, and the data has 10 classes"),
        ("Plain", ["loss=nll"], "takes log-probabilities, and the model gives raw scores"),
        ("Plain", ["loss=nll", "numerics=native"], "raw scores"),
        ("EndsInSoftmax", ["loss=nll"], "the model gives probabilities"),
        ("AliasesAParameter", [], "model.offsets shares memory with a parameter"),
        ("KeepsAGradient", [], "kept from an earlier step"),
    ],
)
def test_what_would_mean_nothing_is_refused(run, name, overrides, message):
    with pytest.raises(InputError, match=message):
        run(name, *overrides)


def test_a_wider_head_that_is_asked_for_and_log_probabilities_are_accepted(run):
    assert run("Plain", "+model.num_classes=12").epochs[0]["test_accuracy"] > 0.6
    assert run("EndsInLogSoftmax", "loss=nll").epochs[0]["test_accuracy"] > 0.6


def test_a_model_that_ends_in_softmax_is_told_so_and_shows_its_own_probabilities(run, caplog):
    result = run("EndsInSoftmax", steps=150)
    assert "ends in softmax" in caplog.text
    data = load_dataset("mnist-mini")
    Image.fromarray(image := data.test.images[0, ..., 0]).save("digit.png")
    standardised = (torch.tensor(image) / 255 - data.mean[0]) / data.std[0]
    expected = mnistlab.load_model(result.run_id)(standardised[None]).max().item()
    (prediction,) = mnistlab.predict(result.run_id, "digit.png", redraw="never").predictions
    assert prediction.probabilities[0] == pytest.approx(expected, abs=1e-4) and expected > 0.5


def test_a_constructor_that_seeds_torch_gets_the_same_weights_for_any_seed(run):
    first, second, unseeded = (
        mnistlab.load_model(run(name, "optimizer.lr=1e-30", f"seed={seed}", steps=1).run_id).head.weight
        for name, seed in (("SeedsItself", 0), ("SeedsItself", 7), ("Plain", 0))
    )
    assert torch.equal(first, second) and not torch.equal(first, unseeded)


def test_attributes_and_the_losss_parameters_are_resumed_continued_and_evaluated(run):
    settings = ("loss=learned", "dataset.validation=0.1", "trainer.batch_size=500")
    whole = run("WarmsUp", *settings, steps=18)
    with pytest.raises(Interrupted):
        run("WarmsUp", *settings, steps=9, observer=stop_at(4, signal.SIGTERM))
    child = mnistlab.resume(mnistlab.resume().run_id, max_epoch=2)
    assert (child.fingerprint, child.guarantee) == (whole.fingerprint, "portable")
    assert load_file(child.run_dir / "weights.safetensors")["criterion/.sharpness"] > 1
    assert mnistlab.evaluate(child.run_id).loss == whole.epochs[-1]["test_loss"]
    assert mnistlab.evaluate(child.run_id, best=True).loss == whole.best_epoch["test_loss"]
    model = mnistlab.load_model(child.run_id)
    assert (model.calls, model.seen, model.training) == (18, 18, False)
    assert run("Plain", f"run.init_from={run('Plain', 'loss=learned').run_id}").guarantee == "portable"


def test_what_cannot_be_saved_is_named_at_once_and_never_resumed_wrongly(run, caplog):
    def observe(event):
        if isinstance(event, Step):
            assert "model.counter is an iterator, which cannot be saved" in caplog.text
        stop_at(5, signal.SIGTERM)(event)

    with pytest.raises(Interrupted, match="could not be saved at step 5"):
        run("CountsWithAnIterator", observer=observe)
    assert mnistlab.resume().fingerprint == run("CountsWithAnIterator").fingerprint


def test_a_model_that_is_not_what_was_trained_is_noticed(run):
    Path("gain.txt").write_text("1")
    result = run("ReadsAFile")
    recorded = result.epochs[-1]["test_accuracy"]
    assert mnistlab.evaluate(result.run_id).accuracy == recorded
    Path("gain.txt").write_text("-1")
    np.savez("other.npz", x=np.zeros((40, 28, 28), np.uint8), y=np.arange(40) % 10)
    for use in (
        mnistlab.evaluate,
        lambda run_id: mnistlab.evaluate(run_id, split="train"),
        lambda run_id: mnistlab.evaluate(run_id, dataset="other.npz"),
        lambda run_id: mnistlab.export(run_id, "model.onnx"),
    ):
        with pytest.raises(MnistlabError, match=f"where the run recorded {recorded:.4f}"):
            use(result.run_id)
    assert not Path("model.onnx").exists()
    verification = mnistlab.verify(run=result.run_id)
    assert verification.verdict == "diverged" and "edited" not in "".join(verification.causes)


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A distribution as `pip install --target` leaves it, on Python's path."""
    home = tmp_path / "vendor"
    files = {
        "blocklib/__init__.py": "import torch\nfrom torch.nn import Linear\nGAIN = torch.ones(1)\n",
        "block_lib-1.2.dist-info/METADATA": "Metadata-Version: 2.1\nName: block-lib\nVersion: 1.2\n",
        "block_lib-1.2.dist-info/INSTALLER": "pip\n",
    }
    files["block_lib-1.2.dist-info/RECORD"] = "".join(f"{name},,\n" for name in files)
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    shutil.copy(Path(__file__).with_name("own") / "uses_library.py", tmp_path)
    monkeypatch.syspath_prepend(home)


def test_a_library_is_recorded_by_its_version_and_not_copied(run, library):
    result = run("Net", module="uses_library")
    receipt = receipt_in(result.run_dir)
    assert (list(receipt["sources"]), result.guarantee) == (["uses_library.py"], "portable")
    assert receipt["environment"]["libraries"]["block-lib"] == "1.2"
    with zipfile.ZipFile(mnistlab.bundle(result.run_id, "run.zip").path) as bundle:
        assert "block-lib==1.2" in bundle.read("requirements.txt").decode().splitlines()
    scaled = run("Scaled", module="uses_library")
    assert scaled.native_because == "a tensor that blocklib makes at import"

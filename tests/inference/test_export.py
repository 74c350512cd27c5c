import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mnistlab
from mnistlab.api.evaluate import predict_split
from mnistlab.errors import InputError, MnistlabError
from mnistlab.records.stored_run import StoredRun
from tests.runs import receipt_in

BARE_SCRIPT = """
import json, os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import numpy, onnxruntime
session, images = onnxruntime.InferenceSession("alone.onnx"), numpy.load("images.npy")
logits = [session.run(None, {"images": part})[0] for part in numpy.split(images, [1, 4])]
print(json.dumps([session.get_modelmeta().custom_metadata_map, numpy.concatenate(logits).tolist()]))
"""
OWN_MODEL = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(12 * 10 * 3, 3)

    def forward(self, x):
        scores = super().forward(x.flatten(1))
        return {}
"""


def run_logits(run):
    return predict_split(StoredRun.open(run)).logits


@pytest.fixture
def colours(cli):
    """The test images of a tiny colour dataset in colours.npz, whose channels differ in brightness."""
    images = np.random.default_rng(0).integers(0, [80, 160, 256], (24, 12, 10, 3)).astype(np.uint8)
    labels = np.arange(24) % 3
    np.savez("colours.npz", x_train=images[:18], y_train=labels[:18], x_test=images[18:], y_test=labels[18:])
    return images[18:]


def train_on_colours(model, *overrides):
    return mnistlab.train(model, "colours.npz", "trainer.max_steps=2", "run.track=false", *overrides)


def test_the_file_works_alone_in_a_bare_script_at_any_batch_size(cli, digits):
    shutil.copy(digits.file, "alone.onnx")
    np.save("images.npy", digits.images[:50])
    metadata, logits = json.loads(subprocess.check_output([sys.executable, "-c", BARE_SCRIPT]))
    np.testing.assert_allclose(logits, run_logits(digits.run)[:50], atol=1e-3)
    assert metadata["fingerprint"] == receipt_in(digits.run)["fingerprint"]
    assert json.loads(metadata["classes"]) == list("0123456789")
    assert json.loads(metadata["input_size"]) == [28, 28]
    assert str(Path(mnistlab.__file__).parent).encode() not in digits.file.read_bytes()


@pytest.mark.parametrize(
    "job",
    [
        ("mlp", "precision=bfloat16"),
        ("simpleconv3",),  # too small for it, so every batch is enlarged
        ("resnet18", "model.width=8", "dataset.size=7", "model.input_size=9"),
        ("mlp", "dataset.channels=1", "dataset.size=[6,8]"),
    ],
    ids=" ".join,
)
def test_image_files_get_the_runs_own_probabilities(colours, job):
    train_on_colours(*job)
    for number, image in enumerate(colours):
        Image.fromarray(image).save(f"{number}.png")
    result = mnistlab.predict(mnistlab.export().path, *(f"{number}.png" for number in range(6)))
    found = [np.array(each.probabilities)[np.argsort(each.classes)] for each in result.predictions]
    weights = np.exp(run_logits("latest").astype(np.float64))
    tolerance = 0.02 if "precision=bfloat16" in job else 1e-4
    np.testing.assert_allclose(found, weights / weights.sum(1, keepdims=True), atol=tolerance)
    assert not any(each.redrawn for each in result.predictions)


def test_best_exports_the_best_epochs_weights(colours):
    mnistlab.train("mlp", "colours.npz", "run.track=false", "dataset.validation=0.2", max_epoch=6)
    best = predict_split(StoredRun.open("latest"), best=True).logits
    assert not np.allclose(best, run_logits("latest"), atol=1e-4)
    with mnistlab.Runner(mnistlab.export(best=True).path) as runner:
        np.testing.assert_allclose(runner.run(colours), best, atol=1e-4)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("scores + 3 * torch.rand_like(scores)", "differs from run"),
        ("scores if x.sum() > 0 else -scores", "no ONNX form"),
    ],
)
def test_a_model_that_does_not_carry_over_leaves_the_old_file(colours, result, message):
    Path("own_net.py").write_text(OWN_MODEL.format(result))
    Path("own/model").mkdir(parents=True)
    Path("own/model/own.yaml").write_text("name: own\n_target_: own_net.Net\n")
    mnistlab.train("own", "colours.npz", "trainer.max_steps=1", "run.track=false", config_dir="own")
    Path("model.onnx").write_text("the old one")
    with pytest.raises(MnistlabError, match=message):
        mnistlab.export("latest", "model.onnx")
    assert [file.read_text() for file in Path().glob("*.onnx")] == ["the old one"]


@pytest.mark.extended
def test_int8_is_compared_with_float_and_logged_to_mlflow(cli, digits):
    shutil.copytree(digits.run, Path("runs", digits.run.name))
    shown = cli("export", "latest", "-o", "small.onnx", "--int8", "--max-accuracy-loss", 2, "--mlflow").stdout
    with mnistlab.Runner("small.onnx") as runner:
        logits = runner.run(digits.images)
        assert runner.metadata["precision"] == "int8"
    rows = [line.split()[:2] for line in shown.splitlines()[1:3]]
    accuracies = mnistlab.evaluate().accuracy, np.mean(logits.argmax(1) == digits.labels)
    assert rows == [["float32", f"{accuracies[0]:.4f}"], ["int8", f"{accuracies[1]:.4f}"]]
    assert "than float32 on this CPU" in shown
    assert Path("small.onnx").stat().st_size < digits.file.stat().st_size / 3
    assert (Path("runs", digits.run.name) / "receipt.json").read_bytes() == (
        digits.run / "receipt.json"
    ).read_bytes()

    np.save("images.npy", digits.images[:5])
    script = (
        "import sys, mlflow, numpy; model = mlflow.pyfunc.load_model(sys.argv[1]);"
        "assert model.metadata.signature.inputs.inputs[0].shape == (-1, 28, 28, 1);"
        "assert mlflow.get_run(model.metadata.run_id).info.status == 'FINISHED';"
        "numpy.save('logits.npy', model.predict({'images': numpy.load('images.npy')})['logits'])"
    )
    subprocess.run([sys.executable, "-c", script, shown.split()[-1]], check=True)
    np.testing.assert_allclose(np.load("logits.npy"), logits[:5], atol=1e-4)


def test_int8_that_loses_accuracy_is_refused(cli):
    """One outlier stretches the calibrated range until the pixel that tells the class rounds to zero."""
    labels = np.arange(200) % 2
    images = np.zeros((200, 1, 2, 3), np.uint8)
    images[:, 0, 0, 0], images[0, 0, 1, 1] = labels, 255
    np.savez("fine.npz", x_train=images, y_train=labels, x_test=images[1:], y_test=labels[1:])
    scale = ("dataset.mean=[0,0,0]", "dataset.std=[0.004,0.0001,1]", "trainer.clip_norm=1", "run.track=false")
    mnistlab.train("mlp", "fine.npz", *scale, max_epoch=3, batch_size=10, learning_rate=0.05)
    with pytest.raises(MnistlabError, match=r"int8 loses .* past the limit of 0\.5"):
        mnistlab.export(int8=True)
    assert not list(Path().glob("*.onnx"))


@pytest.mark.parametrize(
    ("output", "message"), [("receipt.json", "not the name"), ("no/m.onnx", "folder does not exist")]
)
def test_a_bad_destination_is_refused(cli, digits, output, message):
    with pytest.raises(InputError, match=message):
        mnistlab.export(digits.run, output)


def test_a_folder_that_cannot_be_written_to_is_refused_before_the_work(cli, digits, monkeypatch):
    monkeypatch.setattr("os.access", lambda path, mode: False)  # permissions would not stop root
    with pytest.raises(InputError, match="a folder that you can write to"):
        mnistlab.export(digits.run, "model.onnx")


def test_a_missing_extra_gets_a_one_line_hint(cli, digits, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    for attempt in (lambda: mnistlab.export(digits.run), lambda: mnistlab.Runner(digits.file)):
        with pytest.raises(
            InputError, match=r"^onnxruntime is not installed: pip install 'mnistlab\[onnx\]'$"
        ):
            attempt()

"""Write the folder of the installed mnistlab's version. README.md says when and how to run it."""

import json
import os
import shutil
import signal
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image
from torch import nn

import mnistlab
from mnistlab.data.load import load_dataset
from mnistlab.errors import Interrupted
from mnistlab.training.events import Step

HERE = Path(__file__).resolve().parent
OWN_MODEL = HERE.parents[1] / "examples" / "own_model"
PUBLIC_KEY = bytes(32)  # seals the runs, so that a test can be the user who trained them
SMALL = ("trainer.batch_size=16", "dataset.validation=0.2", "run.log_every=4", "run.track=false")
# Batch norm has buffers and Adam has state. Dropout and the crop draw random numbers.
VGG = ("vgg", "digits.npz", *SMALL, "model.stages=[[4],[8]]", "model.dropout=0.1", "optimizer=adam")
VGG += ("optimizer.lr=0.02", "augment.crop=1")
SCRIPT = """\
import sys
import numpy as np
import torch
import mnistlab

digits = np.load("digits.npz")
images = torch.tensor(digits["x_train"]).view(-1, 1, 16, 16) / 255
data = torch.utils.data.TensorDataset(images, torch.tensor(digits["y_train"]))
layers = torch.nn.Conv2d(1, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Dropout(), torch.nn.Flatten()
model = torch.nn.Sequential(*layers, torch.nn.Linear(4 * 14 * 14, 10))
optimizer = torch.optim.AdamW(model.parameters(), np.random.default_rng().uniform(0.001, 0.002))
for _ in range(int(sys.argv[1])):
    for x, y in torch.utils.data.DataLoader(data, 50, shuffle=True):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
    mnistlab.log(loss=loss)
"""


def write_data():
    mini = load_dataset("mnist-mini", size=(16, 16))
    train, test = mini.train, mini.test
    np.savez_compressed(
        "digits.npz",
        x_train=train.images[:200],
        y_train=train.labels[:200],
        x_test=test.images[:50],
        y_test=test.labels[:50],
    )
    Image.fromarray(test.images[0, ..., 0]).save("digit.png")


def outcome(run):
    """What is to be remembered of a run whose folder is not kept."""
    shutil.rmtree(run.run_dir)
    return {"fingerprint": run.fingerprint, "test_accuracy": run.epochs[-1]["test_accuracy"]}


def finished_run():
    run = mnistlab.train(*VGG, max_epoch=2, name="finished", tags={"kind": "fixture"})
    mnistlab.export(run.run_id, "model.onnx")
    (prediction,) = mnistlab.predict("model.onnx", "digit.png").predictions
    return {
        "continued": outcome(mnistlab.train(*VGG, max_epoch=3)),
        "prediction": {"classes": prediction.classes, "probabilities": prediction.probabilities},
    }


def interrupted_run():
    def press_ctrl_c(event):
        if isinstance(event, Step) and event.number == 15:  # of 10 an epoch
            signal.raise_signal(signal.SIGINT)

    words = (*VGG, "seed=1", "schedule=cosine")
    with suppress(Interrupted):
        mnistlab.train(*words, max_epoch=2, name="interrupted", observer=press_ctrl_c)
    return {"resumed": outcome(mnistlab.train(*words, max_epoch=2))}


def bundle():
    """Of a child run with the user's own code and data, so that it has every kind of member."""
    shutil.copytree(OWN_MODEL, "own")
    shutil.copy("digits.npz", "own")
    with chdir("own"):
        words = ("gated", "digits.npz", *SMALL, "model.width=4", "loss=focal")
        parent = mnistlab.train(*words, max_epoch=1, config_dir="conf")
        child = mnistlab.resume(parent.run_id, max_epoch=2)
        mnistlab.bundle(child.run_id, "../bundle.zip", with_data=True)
        facts = outcome(child)
    shutil.rmtree("own")
    return {"bundle": facts}


def from_memory():
    """Bundles of a script, and of a module with arrays."""
    Path("train.py").write_text(SCRIPT)
    script = mnistlab.run("train.py", 3, track=False)
    with np.load("digits.npz") as digits:
        data = digits["x_train"], digits["y_train"]
    module = mnistlab.train(nn.Sequential(nn.Flatten(), nn.Linear(256, 10)), data, *SMALL, epochs=1)
    for name, run in (("script", script), ("module", module)):
        mnistlab.bundle(run.run_id, f"{name}.zip", with_data=True)
        shutil.rmtree(run.run_dir)
    shutil.rmtree("runs/data")
    Path("train.py").unlink()
    return {"other bundles": {"script.zip": script.fingerprint, "module.zip": module.fingerprint}}


def sweep():
    grid = ("seed=0,1", "optimizer.lr=0.01,0.1", "dataset.size=6")
    name = mnistlab.run_sweep("mlp", "digits.npz", *SMALL, *grid, max_epoch=1, hidden_size=8, jobs=1).sweep_id
    (gap,) = mnistlab.compare_settings(f"{name}:1", f"{name}:2")
    return {"sweep": {"id": name, "interval": [gap.low, gap.difference, gap.high]}}


def main():
    if (folder := HERE / mnistlab.__version__).exists():
        raise SystemExit(f"{folder} exists, and is never made again")
    with TemporaryDirectory() as state, TemporaryDirectory() as work, chdir(work):
        os.environ.update(XDG_STATE_HOME=state, MNISTLAB_CACHE=str(Path(state, "cache")))
        Path(state, "mnistlab").mkdir()
        Path(state, "mnistlab", "key").write_bytes(PUBLIC_KEY)
        write_data()
        expected = finished_run() | interrupted_run() | bundle() | from_memory() | sweep()
        Path("expected.json").write_text(json.dumps(expected, indent=2) + "\n")
        # runs/.gitignore would hide the runs from git, and a launcher's logs hold paths.
        shutil.copytree(work, folder, ignore=shutil.ignore_patterns(".*", "launch-*"))


if __name__ == "__main__":
    main()

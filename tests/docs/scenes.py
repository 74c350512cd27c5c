"""What a page takes for granted: files in the working folder, and names in Python."""

import shutil
import signal
from pathlib import Path

import pytest
from PIL import Image, ImageOps

import mnistlab
from mnistlab.data.load import load_dataset
from mnistlab.errors import Interrupted
from mnistlab.training.events import Logged
from tests.docs.markdown import PROJECT


def digits(label, count):
    test = load_dataset("mnist-mini").test
    return [Image.fromarray(image[..., 0]) for image in test.images[test.labels == label][:count]]


def image_folder(path, classes):
    for label, name in enumerate(classes):
        Path(path, name).mkdir(parents=True)
        for number, image in enumerate(digits(label, 8), 1):
            image.save(Path(path, name, f"{number}.png"))


def ablations():
    from torch import nn

    shutil.copy(PROJECT / "examples" / "steps" / "distil.py", ".")
    shutil.copytree(mnistlab.train("cnn", "mnist-mini", "trainer.max_steps=3").run_dir, "teacher")
    return {"nn": nn}


def inference():
    (seven,), (two,), (four,) = (digits(label, 1) for label in (7, 2, 4))
    seven.save("digit.png")
    ImageOps.invert(seven.resize((280, 280))).save("photo.jpg")
    Path("scans").mkdir()
    two.save("scans/a.png")
    four.save("scans/b.png")


def models():
    shutil.copytree(PROJECT / "examples" / "own_model", ".", dirs_exist_ok=True)


def numerics():
    from mnistlab.numerics.general import primitives

    # Registering the example would change the bits of later tests.
    return vars(primitives) | {"primitive": lambda: lambda function: function}


def own_data():
    image_folder("photos", ["cat", "dog"])


def recipes():
    image_folder("cifar10-jpeg", ["airplane", "automobile"])


def resuming():
    import torch

    def press_ctrl_c(event):
        if isinstance(event, Logged):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted):
        mnistlab.train("mlp", "mnist-mini", observer=press_ctrl_c)
    image_folder("other-digits", "012")
    (run,) = mnistlab.list_runs()
    return {"run": Path(run["run_dir"]), "images": torch.zeros((2, 1, 28, 28), dtype=torch.uint8)}


def scripts():
    shutil.copytree(PROJECT / "examples" / "scripts", ".", dirs_exist_ok=True)


SCENES = {
    "ablations": ablations,
    "inference": inference,
    "models": models,
    "numerics": numerics,
    "own-data": own_data,
    "recipes": recipes,
    "resuming": resuming,
    "scripts": scripts,
}

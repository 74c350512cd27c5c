import contextlib
from types import SimpleNamespace

import pytest

import mnistlab
from mnistlab.data.load import load_dataset


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A cnn trained on mnist-mini, its export, and the test split."""
    home = tmp_path_factory.mktemp("digits")
    with contextlib.chdir(home):
        mnistlab.train("cnn", "mnist-mini", "run.track=false", "optimizer=adam", max_epoch=2)
        exported = mnistlab.export("latest", home / "model.onnx")
    test = load_dataset("mnist-mini").test
    return SimpleNamespace(
        run=home / "runs" / exported.run_id,
        file=exported.path,
        exported=exported,
        images=test.images,
        labels=test.labels,
    )

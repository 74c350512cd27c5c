"""Models and data that exist only in memory."""

import copy
import inspect
import random
import sys
import threading
from functools import partial
from pathlib import Path

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import mnistlab
from mnistlab.data.load import load_dataset

CELLS = """
import numpy as np, torch, mnistlab
import torch.nn.functional as F
from torch import nn
from mnistlab.data.load import load_dataset
data = load_dataset("mnist-mini").test
x = (each for each in "a name that the model only seems to use")
WIDTH, SCALE = 24, torch.tensor(0.5)
---
%time 1
class Gate(nn.Tanh):
    pass

class Net(nn.Module):
    def __init__(self, num_classes, width=WIDTH):
        super().__init__()
        hidden = nn.Flatten(), nn.Linear(784, width), Gate()
        self.layers = nn.Sequential(*hidden, nn.Linear(width, num_classes))

    def forward(self, x):
        return scaled(self.layers(x))

def scaled(x):
    return F.leaky_relu(x) * SCALE
---
WIDTH = 1000
result = mnistlab.train(Net, (data.images, data.labels), "run.track=false", epochs=np.int64(1))
result
---
mnistlab.verify(run=result.run_id)
---
with mnistlab.portable():
    torch.manual_seed(0)
    print(torch.randn(1000).sum().item().hex())
"""


def test_in_a_real_kernel(cli):
    notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, CELLS.split("---"))])
    NotebookClient(
        notebook,
        resources={"metadata": {"path": cli.folder}},
        extra_arguments=["--HistoryManager.enabled=False"],
    ).execute()
    shown = [
        [each.data["text/html"] for each in cell.outputs if "data" in each and "text/html" in each.data]
        for cell in notebook.cells
    ]
    bar, table = shown[2]
    assert ("<progress" in bar, "epoch 1: " in bar, "fingerprint" in table) == (True, True, True)
    assert "reproduced" in shown[3][-1]
    (run,) = mnistlab.list_runs()
    assert run["model"] == "Net"
    assert mnistlab.load_model(run["run_id"]).state_dict().popitem()[1].shape == (10,)
    assert "(24,)" in Path(run["run_dir"], "source", "given_model.py").read_text()
    with mnistlab.portable():
        torch.manual_seed(0)
        assert torch.randn(1000).sum().item().hex() == notebook.cells[4].outputs[0].text.strip()


@pytest.fixture(scope="module")
def digits(offline):
    test = load_dataset("mnist-mini").test
    return np.array(test.images[:300]), np.array(test.labels[:300])


def linear(num_classes=10, bias=True):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, num_classes, bias))


def test_the_same_pixels_give_the_same_run_in_any_form(train, digits):
    images, labels = digits
    tensors = torch.tensor(images).permute(0, 3, 1, 2), torch.tensor(labels)
    forms = [digits, tensors, TensorDataset(*tensors), {"train": (list(images[..., 0]), labels.tolist())}]
    assert len({train(linear, dataset=form, epochs=1).fingerprint for form in forms}) == 1
    assert train(linear, dataset=(digits, (images[:9] // 2, labels[:9])), epochs=1).sizes == {
        "train": 300,
        "test": 9,
    }
    assert train(partial(linear, bias=False), dataset=(images / 255, labels), lr=np.float32(0.01)).epochs


def test_a_module_is_left_as_it_was_and_its_bundle_replays(train, digits, tmp_path_factory, monkeypatch):
    slope = 0.1

    class Leaky(nn.Module):
        def forward(self, x):
            return nn.functional.leaky_relu(x, slope)

    module = nn.Sequential(
        nn.Flatten(), nn.Linear(784, 16), nn.BatchNorm1d(16), Leaky(), nn.Linear(16, 10)
    ).eval()
    module[1].register_forward_hook(lambda _, __, y: y * 2)
    weights, states = copy.deepcopy(module.state_dict()), (torch.get_rng_state(), random.getstate())
    result = train(module, dataset=digits, epochs=1)
    torch.testing.assert_close(
        (module.state_dict(), torch.get_rng_state()), (weights, states[0]), atol=0, rtol=0
    )
    assert (module.training, random.getstate(), "given_model" in sys.modules) == (False, states[1], False)
    assert train(module, dataset=digits, epochs=1).fingerprint == result.fingerprint
    module[1].bias.data += 1
    assert train(module, dataset=digits, epochs=1).fingerprint != result.fingerprint
    made = mnistlab.bundle(result.run_id, "run.zip", with_data=True, anonymous=True)
    monkeypatch.chdir(tmp_path_factory.mktemp("reader"))
    assert mnistlab.verify(run=made.path, trust_code=True).fingerprint == result.fingerprint


def test_what_cannot_be_stored_is_said_at_once(train, digits):
    class Noisy(Dataset):
        def __len__(self):
            return 9

        def __getitem__(self, index):
            return torch.rand(1, 28, 28), index % 2

    locked, typed = linear(), {}
    locked.lock = threading.Lock()
    exec("from torch import nn\nclass Net(nn.Flatten):\n    def forward(self, x): return x", typed)
    for model, dataset, message in [
        (locked, digits, "Sequential cannot be stored for a replay: .*lock"),
        (typed["Net"], digits, "the source of Net cannot be found"),
        (linear, Noisy(), "draws random numbers"),
        (linear, DataLoader(Noisy()), r"Give its \.dataset"),
        (linear, digits[0], "without labels"),
        (linear, (digits[0], digits[1][:5]), "one label for each image"),
        (linear, {"val": digits}, "unknown split 'val'"),
    ]:
        with pytest.raises(mnistlab.InputError, match=message):
            train(model, dataset=dataset)
    assert mnistlab.list_runs() == []


def is_error(name):
    return inspect.isclass(found := getattr(mnistlab, name)) and issubclass(found, Exception)


@pytest.mark.parametrize(
    "name", [name for name in dir(mnistlab) if name != "__version__" and not is_error(name)]
)
def test_no_wrong_argument_gives_a_type_error(name, cli):
    function = getattr(mnistlab, name)
    parameters = inspect.signature(function).parameters.values()
    words = ["latest"] * sum(
        each.default is each.empty and each.kind == each.POSITIONAL_OR_KEYWORD for each in parameters
    )
    calls = [((object(),) * 9, {}), (words, {"misspelt": object()})]
    calls += [(words, {each.name: object()}) for each in parameters if each.default is not each.empty]
    for args, keywords in calls:
        with pytest.raises(mnistlab.InputError):
            function(*args, **keywords)

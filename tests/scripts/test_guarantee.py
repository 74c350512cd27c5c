"""`portable` is claimed only where it holds: with NumPy, with the CPU count, and in every process."""

import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from matplotlib.figure import Figure
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import mnistlab
from mnistlab.numerics.numpy_monitor import monitor_numpy
from tests.conftest import Cli
from tests.runs import OLD_TORCH_KERNELS
from tests.scripts.conftest import needs_linux

OLD_NUMPY = {"NPY_DISABLE_CPU_FEATURES": "X86_V3", "OPENBLAS_CORETYPE": "Prescott"}
X = np.random.default_rng(0).random((20, 4), "float32")


def find_inexact_call(function):
    reasons = []
    with monitor_numpy(lambda frame: frame.f_code is function.__code__, reasons.append):
        sys.monitoring.restart_events()
        result = function()
    return result, reasons


@pytest.mark.parametrize(
    ("function", "operation"),
    [
        (lambda: np.exp(X), "numpy.exp"),
        (lambda: [*map(np.tanh, X)], "numpy.tanh"),
        (lambda: X**0.3, "numpy.power"),
        (lambda: X.T @ X, "numpy.matmul"),
        (lambda: X.T.dot(X), "numpy.dot"),
        (lambda: np.dot(X.T, X), "numpy.dot"),
        (lambda: np.einsum("ij,ij", X, X), "numpy.einsum"),
        (lambda: np.linalg.norm(X), "numpy.dot"),
        (lambda: np.linalg.pinv(X), "numpy.linalg.svd"),
        (lambda: np.argsort(X.round(), axis=None), "numpy.argsort"),
        (lambda: scipy.linalg.svdvals(X), "scipy.linalg"),
        (lambda: scipy.special.expit(X), "scipy.special.expit"),
        (lambda: PCA(2).fit_transform(X), ""),
    ],
)
def test_inexact_call_is_named_and_keeps_its_result(function, operation):
    result, (reason,) = find_inexact_call(function)
    assert reason.startswith(operation)
    assert reason.endswith(f" in test_guarantee.py, line {function.__code__.co_firstlineno}")
    np.testing.assert_array_equal(result, function())


@pytest.mark.parametrize(
    "function",
    [
        lambda: ((X - X.mean(0)) / X.std(0)) ** 2 + np.sqrt(X).clip(0, 0.5).cumsum(0),
        lambda: np.arange(6).reshape(2, 3) @ np.arange(3),
        lambda: (
            np.argsort(X),
            np.argsort(X.round(), kind="stable"),
            np.unique(X.round(), return_inverse=True),
        ),
        lambda: StandardScaler().fit_transform(X),
        lambda: train_test_split(X, stratify=np.arange(20) % 2, random_state=0),
        lambda: Figure().subplots().semilogy(X)[0].figure.draw_without_rendering(),
    ],
)
def test_exact_preprocessing_and_plots_are_not_reported(function):
    assert find_inexact_call(function)[1] == []


def test_inexact_call_in_a_librarys_thread_is_reported():
    _, reasons = find_inexact_call(lambda: ThreadPoolExecutor().submit(np.exp, X).result())
    assert reasons == ["numpy.exp in a library's thread or process"]


@pytest.mark.extended
def test_script_with_numpy_exp_cannot_be_checked_on_another_cpu(cli, script):
    script(
        "import numpy as np\nx = np.exp(np.linspace(0, 1, 999, dtype='f4'))\n"
        "model.weight.data *= float(x.sum(dtype='f8') % 1)\nstep()"
    )
    result = cli.run_json("--no-track", "s.py")
    assert (result["guarantee"], result["native_because"]) == ("same-setup", "numpy.exp in s.py, line 9")
    if "X86_V3" in np.show_config(mode="dicts")["SIMD Extensions"].get("found", []):
        assert "NumPy runs on" in cli.json("verify-repro", status=2, env=OLD_NUMPY)["causes"][0]


def test_model_with_numpy_exp_is_not_portable(train):
    Path("net.py").write_text(
        """
import numpy as np, torch
class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(784, 10)
        self.register_buffer("window", torch.from_numpy(np.exp(-np.linspace(0, 1, 784, dtype="float32"))))
    def forward(self, x):
        return super().forward(x.flatten(1) * self.window)
"""
    )
    run = train("net.py:Net", max_epoch=1)
    assert (run.guarantee, run.native_because) == ("same-setup", "numpy.exp in net.py, line 6")
    assert mnistlab.evaluate(run.run_id).loss == run.epochs[-1]["test_loss"]
    assert mnistlab.resume(run.run_id, max_epoch=2).guarantee == "same-setup"
    assert mnistlab.verify().verdict == "reproduced"


@needs_linux
@pytest.mark.extended
def test_cpu_count_lowers_the_guarantee_and_is_replayed(cli, script):
    script("import os\nprint(os.cpu_count())\nmodel.weight.data *= os.process_cpu_count()\nstep()")
    assert cli.run_json("--no-track", "s.py")["native_because"] == "the CPU count in s.py, line 10"
    assert Cli(cli.folder, [shutil.which("taskset"), "-c", "0"]).json("verify-repro")["reproduced"]


DRAWS_IN_OTHER_PROCESSES = """
import joblib, subprocess, sys

def compute_features():
    torch.manual_seed(1)
    return (torch.randn(5, 300) @ torch.randn(300, 3)).tolist()

assert joblib.Parallel(2)([joblib.delayed(compute_features)()]) == [compute_features()]
command = [sys.executable, "-c", "import numpy; print(numpy.random.rand())"]
first, second = (float(subprocess.check_output(command)) for _ in "ab")
assert first != second
model.bias.data += first
step()
"""


@pytest.mark.extended
def test_joblib_workers_and_subprocesses_are_portable(cli, script):
    script(DRAWS_IN_OTHER_PROCESSES)
    assert cli.run_json("--no-track", "s.py")["guarantee"] == "portable"
    assert cli.json("verify-repro", env=OLD_TORCH_KERNELS)["verdict"] == "reproduced"


@pytest.mark.extended
def test_seed_gives_the_same_numbers_after_the_switch_to_native(cli, script):
    script(
        """
def draw():
    torch.manual_seed(1)
    ones = torch.ones(50)
    return torch.cat([torch.rand(9), torch.randn(9), ones.clone().normal_(), torch.dropout(ones, 0.5, True)])
before = draw()
model.weight.lgamma(), step(), step()
assert torch.get_num_threads() == 3 and torch.equal(before, draw())
"""
    )
    assert cli.run_json("--no-track", "--threads", "3", "s.py")["guarantee"] == "same-setup"

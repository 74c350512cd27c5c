"""`reproduced` covers a script's evaluation, saved tensors and metrics, and no timing fails it."""

import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

import mnistlab
from mnistlab.records.script import is_timing
from mnistlab.records.tensor_files import summarize_tensor_file
from tests.conftest import Cli
from tests.runs import receipt_in
from tests.scripts.conftest import MANUAL_STEP

EVALUATES = """
import time, mnistlab, numpy as np, pyarrow.parquet
start = time.perf_counter()
step()
targets = torch.tensor(pyarrow.parquet.read_table("test.parquet")["y"].to_pylist())
mnistlab.log(wind_speed_mae=(model(torch.ones(3)) - targets).abs().mean(), epoch_seconds=time.time())
deadline = time.time() + 0.01
while time.time() < deadline:
    model.eval()(torch.zeros(3))
time.sleep(0.5)
mnistlab.log(wall=time.perf_counter() - start, speed=1 / (time.perf_counter() - start), now=time.time())
np.save("history.npy", [[0.5, time.perf_counter() - start]])
checkpoint = {"model": model, "date": time.ctime()}
torch.save(checkpoint | {"elapsed": torch.tensor(time.process_time())}, f"model-{time.time_ns()}.pt")
print(time.time(), file=open("log.txt", "w"))
"""


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory, offline):
    (directory := tmp_path_factory.mktemp("evaluated") / "s.py").write_text(MANUAL_STEP + EVALUATES)
    pyarrow.parquet.write_table(pyarrow.table({"y": [0.0, 0.0]}), directory.with_name("test.parquet"))
    cli = Cli(directory.parent)
    return cli, cli.run_json("--no-track", "s.py")


def test_verdict_says_what_was_compared(evaluated):
    cli, _ = evaluated
    (checkpoint,) = cli.folder.glob("model-*.pt")
    result = cli.json("verify-repro", "--checkpoint", checkpoint)
    assert result["verdict"] == "reproduced"
    assert result["compared"][2:] == [
        "the inputs test.parquet",
        "2 model outputs outside training, from (s.py, line 13), (s.py, line 16)",
        f"the tensors in {checkpoint.name}",
        "the metrics wind_speed_mae",
        f"{checkpoint}, which has the tensors of {checkpoint.name}",
    ]
    assert result["not_compared"] == [
        "the printed output",
        "the timings epoch_seconds, now, speed, wall and 1 more",
        "the other files that it wrote: log.txt",
    ]


@pytest.mark.extended
def test_forged_metric_is_not_taken_for_a_timing(evaluated):
    cli, run = evaluated
    record = receipt_in(run["run_dir"])
    record["epochs"][0]["wind_speed_mae"] /= 100
    (cli.folder / "forged.json").write_text(json.dumps(record))
    result = cli.json("verify-repro", "--run", "forged.json", "--trust-code", status=1)
    assert result["first_divergence"]["detail"].startswith("wind_speed_mae is")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("code", "stage", "detail"),
    [
        ("print(model(torch.randn(9, 3)))", "evaluation", "s.py, line 11"),
        ("torch.save(torch.randn(9), 'noise.pt')", "saved tensors", "noise.pt"),
    ],
)
def test_result_seeded_from_the_clock_diverges(cli, script, code, stage, detail):
    script(f"import time\nstep()\ntorch.manual_seed(time.time_ns())\n{code}")
    cli.run_json("--no-track", "s.py")
    result = mnistlab.verify()
    assert (result.verdict, result.first_divergence.stage) == ("diverged", stage)
    assert detail in result.first_divergence.detail


@pytest.mark.extended
def test_changed_test_data_and_another_checkpoint_diverge(cli, script):
    script(
        "import pyarrow.parquet\nstep()\npyarrow.parquet.read_table('y.parquet')\ntorch.save(model, 'a.pt')"
    )
    pyarrow.parquet.write_table(pyarrow.table({"y": [0.1]}), "y.parquet")
    cli.run_json("--no-track", "s.py")
    torch.save(torch.nn.Linear(3, 2), "other.pt")
    result = mnistlab.verify(checkpoint="other.pt")
    assert (result.verdict, result.first_divergence.stage) == ("diverged", "checkpoint")
    with pytest.raises(mnistlab.InputError, match="holds no readable tensors"):
        mnistlab.verify(checkpoint="s.py")
    pyarrow.parquet.write_table(pyarrow.table({"y": [100.0]}), "y.parquet")
    assert mnistlab.verify().causes == ["data: y.parquet has other content"]


@pytest.mark.parametrize(
    "name",
    ["time", "epoch_s", "train_runtime", "samples_per_second", "time/data", "peak_memory_mb", "step_time_ms"],
)
def test_timing_names(name):
    assert is_timing(name)


@pytest.mark.parametrize(
    "name", ["wind_speed_mae", "wind_speed", "time_series_accuracy", "duration_loss", "eta", "second_moment"]
)
def test_result_names(name):
    assert not is_timing(name)


SAVERS = {
    "a.pt": lambda x, path: torch.save({"weights": [x]}, path),
    "parameter.pt": lambda x, path: torch.save(torch.nn.ParameterList([torch.nn.Parameter(x, False)]), path),
    "array.pt": lambda x, path: torch.save({"array": x.float().numpy()}, path),
    "a.safetensors": lambda x, path: safetensors.torch.save_file({"weights": x.contiguous()}, path),
    "a.npy": lambda x, path: np.save(path, x.float().numpy()),
    "a.npz": lambda x, path: np.savez_compressed(path, weights=x.float().numpy()),
}


@given(
    st.sampled_from(sorted(SAVERS)),
    st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.float64]),
    st.integers(1, 5),
    st.integers(0, 14),
)
def test_digest_follows_the_values_and_not_the_storage(tmp_path_factory, name, dtype, row_count, index):
    def compute_digest(tensor):
        SAVERS[name](tensor, path := tmp_path_factory.mktemp("tensors") / name)
        return summarize_tensor_file(str(path)).digest

    view = torch.arange(100).to(dtype).view(10, 10)[2 : 2 + row_count, 1:7:2]
    changed = view.clone()
    changed.view(-1)[index % view.numel()] += 1
    assert compute_digest(view) == compute_digest(view.clone()) != compute_digest(changed)


def test_reading_a_checkpoint_runs_none_of_its_code(tmp_path):
    class CreatesFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "created",)

    torch.save({"code": CreatesFile(), "weights": torch.ones(2)}, tmp_path / "a.pt", pickle_module=pickle)
    assert summarize_tensor_file(str(tmp_path / "a.pt")).small_values == [1, 1]
    assert not (tmp_path / "created").exists()

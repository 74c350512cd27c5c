"""How much memory is taken, and what happens when there is no more."""

import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

import mnistlab
from mnistlab.errors import OutOfMemory
from mnistlab.training.tensors import TYPES, write_tensors
from tests.runs import OWN_MODELS, UNTRACKED

GREEDY = (OWN_MODELS / "greedy.py").read_text()
CRAMPED = """
import resource, sys, psutil
from pathlib import Path
from mnistlab.errors import OutOfMemory
from mnistlab.training import checkpoints

used = psutil.Process().memory_info().vms
for room in (32 << 20, 96 << 20):  # too little to map the file, and then to copy its array
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))
    try:
        checkpoints.newest(Path())
    except OutOfMemory as error:
        print(error.exit_status)
"""


def peak(job):
    tracemalloc.start()
    try:
        return job(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_tensors_are_written_one_at_a_time_as_safetensors_writes_them(tmp_path):
    tensors = {f"é{i}": np.full((64, 64, 64), i, np.float32).transpose(2, 0, 1) for i in range(16)}
    tensors |= {name: np.ones(3, name) for name in TYPES if name != "complex64"}
    tensors |= {"scalar": np.array(7), "empty": np.zeros((0, 2))}
    assert peak(lambda: write_tensors(tmp_path / "file", tensors, {"a": "b"}))[1] < 3 << 20
    plain = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    assert (tmp_path / "file").read_bytes() == save(plain, {"a": "b"})


@pytest.mark.parametrize("place", ["constructor", "forward"])
def test_a_lack_of_memory_is_not_blamed_on_the_model(cli, place):
    Path("greedy.py").write_text(GREEDY)
    words = (*UNTRACKED, "model._target_=greedy.Greedy", "trainer.max_steps=1")
    run = mnistlab.train(*words).run_id
    Path(place).touch()
    for job in (lambda: mnistlab.train(*words), lambda: mnistlab.evaluate(run)):
        with pytest.raises(OutOfMemory, match="lower the batch size"):
            job()
    if place == "constructor":
        assert "not enough memory" in cli("verify-repro", "--run", run, status=3).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_checkpoint_that_does_not_fit_is_not_taken_for_damaged(cli, monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "0")  # safetensors would have no memory to print one
    write_tensors(Path("step-1.safetensors"), {"large": np.zeros(64 << 20, np.uint8)})
    assert subprocess.check_output([sys.executable, "-c", CRAMPED], text=True).split() == ["3", "3"]


def test_many_classes_take_no_memory_of_their_square(cli):
    count = 5000
    images, labels = np.random.default_rng(0).integers(0, 256, (count, 2, 2), np.uint8), np.arange(count)
    np.savez("many.npz", x_train=images, y_train=labels, x_test=images[::-1], y_test=labels)
    run = mnistlab.train("mlp", "many.npz", "run.track=false", "trainer.max_steps=1", hidden_size=2)
    scores, used = peak(mnistlab.evaluate)
    assert used < 3 * count**2 and scores.confusion is None
    assert sum(cell[2] for cell in scores.confusion_cells) == count
    assert scores.accuracy == run.epochs[-1]["test_accuracy"]
    assert 'class="heat"' in mnistlab.report().path.read_text(encoding="utf-8")

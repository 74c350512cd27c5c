import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import mnistlab
from mnistlab.data.load import load_dataset
from mnistlab.training.events import Step


def test_the_main_job_prints_its_result_and_the_next_command(cli):
    result = cli("train", "cnn", "mnist-mini", "-m", "2", "-b", "64", "-v", "1", "run.track=false")
    (run,) = cli.json("runs")["runs"]
    assert run["test_accuracy"] > 0.92
    for expected in (
        run["fingerprint"],
        f"mnistlab verify-repro --run {run['run_id']}",
        "conv2d 20x12x12 50x20x5x5 backward",
    ):
        assert expected in result.stdout
    assert "epoch 2/2" in result.stderr
    assert "\x1b" not in result.stdout + result.stderr


def test_a_terminal_gets_a_bar_with_the_time_left(cli):
    shown = cli(
        "train",
        "cnn",
        "mnist-mini",
        "-m",
        "3",
        "run.track=false",
        env={"TTY_COMPATIBLE": "1", "TERM": "xterm"},
    )
    assert "━" in shown.stderr
    assert "/237" in shown.stderr


@pytest.mark.extended
def test_python_gives_the_commands_result_twice_and_leaves_torch_as_it_was(cli, train):
    def settings():
        return torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_deterministic_debug_mode()

    before = settings()
    for numerics in ("numerics=portable", "numerics=native"):
        options = (numerics, "device.threads=1", "model.dropout=0.5", "trainer.max_steps=20")
        expected = cli.json("train", "cnn", "mnist-mini", "run.track=false", *options)["fingerprint"]
        assert [train("cnn", *options).fingerprint for _ in range(2)] == [expected] * 2
    assert settings() == before


def test_metrics_are_means_over_every_sample(train):
    """With a rate too small to matter, torch can work out what the epoch must report."""
    run = train("mlp", "trainer.eval_batch_size=300", max_epoch=1, batch_size=4096, learning_rate=1e-30)
    model, data = mnistlab.load_model(run.run_id).double(), load_dataset("mnist-mini")
    for name, split in data.splits.items():
        scores = model(torch.from_numpy((split.images / 255 - data.mean[0]) / data.std[0]))
        labels = torch.tensor(split.labels)
        assert run.epochs[0][f"{name}_loss"] == pytest.approx(
            torch.nn.functional.cross_entropy(scores, labels).item(), rel=1e-6
        )
        assert run.epochs[0][f"{name}_accuracy"] == (scores.argmax(1) == labels).sum().item() / len(labels)


def losses(train, model, *overrides):
    seen = []
    run = train(model, *overrides, observer=lambda event: isinstance(event, Step) and seen.append(event.loss))
    return np.array(seen), run


@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet18 model.width=8 optimizer.lr=0.002"])
@pytest.mark.extended
def test_200_steps_stay_close_to_native(train, model):
    (ours, portable), (theirs, native) = (
        losses(train, *model.split(), "trainer.max_steps=200", f"numerics={n}")
        for n in ("portable", "native")
    )
    assert len(ours) == 200
    np.testing.assert_allclose(ours[:5], theirs[:5], rtol=1e-3)
    assert ours[100:].mean() == pytest.approx(theirs[100:].mean(), rel=0.1)
    assert portable.epochs[-1]["test_accuracy"] == pytest.approx(native.epochs[-1]["test_accuracy"], abs=0.03)


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_mixed_precision_is_native_and_learns(train, precision):
    run = train("mlp", precision=precision, max_epoch=1)
    assert (run.guarantee, run.native_because) == ("same-setup", f"precision={precision}")
    assert run.epochs[0]["test_accuracy"] > 0.75
    assert run.fingerprint != train("mlp", "numerics=native", max_epoch=1).fingerprint


def test_clipping_bounds_the_step(train):
    def weights(*overrides):
        run = train("mlp", "trainer.max_steps=1", "optimizer.weight_decay=0", *overrides)
        return np.concatenate(
            [array.ravel() for array in load_file(run.run_dir / "weights.safetensors").values()]
        )

    moved = weights("optimizer.lr=1", "trainer.clip_norm=0.125") - weights("optimizer.lr=1e-30")
    assert np.linalg.norm(moved) == pytest.approx(0.125, rel=1e-4)
    assert np.array_equal(weights("trainer.clip_norm=1e9"), weights())


def test_early_stopping_makes_a_validation_split_and_ignores_the_test_split(train, tmp_path):
    data = load_dataset("mnist-mini")
    runs = []
    for name, labels in (("true", data.test.labels), ("false", data.test.labels[::-1])):
        np.savez(
            tmp_path / name,
            x_train=data.train.images[:600],
            y_train=data.train.labels[:600],
            x_test=data.test.images,
            y_test=labels,
        )
        runs.append(train("mlp", "trainer.patience=2", dataset=f"{name}.npz", max_epoch=50))
    run, other = runs
    accuracies = [epoch["validation_accuracy"] for epoch in run.epochs]
    assert run.best_epoch["epoch"] == np.argmax(accuracies) + 1 == len(accuracies) - 2 < 48
    assert (run.fingerprint, run.best_epoch["epoch"]) == (other.fingerprint, other.best_epoch["epoch"])
    assert mnistlab.evaluate(run.run_id, best=True, split="validation").accuracy == max(accuracies)


def test_max_steps_ends_mid_epoch_and_may_pass_the_default_epochs(train):
    assert [epoch["step"] for epoch in train("mlp", "trainer.max_steps=200").epochs] == [79, 158, 200]
    assert [epoch["step"] for epoch in train("mlp", "trainer.max_steps=200", max_epoch=1).epochs] == [79]


def test_training_imports_no_compiler_stack_or_tracker(tmp_path):
    """Each would add seconds to every run."""
    script = (
        "import sys, mnistlab; mnistlab.train('cnn', 'mnist-mini', 'trainer.max_steps=2', 'run.track=false');"
        "print(*{'torch._dynamo', 'mlflow', 'sympy', 'matplotlib'} & set(sys.modules))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=os.environ, capture_output=True, check=True
    )
    assert result.stdout.split() == []

"""What docs/ablations.md offers: each is held against plain torch or its definition, and resumes exactly."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file
from scipy import stats

import mnistlab
from mnistlab.api.active_run import load_data, open_run
from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.config.schema import Augment
from mnistlab.data.augmenting import draw_beta, draw_warps, mixed
from mnistlab.errors import InputError, Interrupted
from mnistlab.models.mlp import MLP
from mnistlab.numerics.kernels.warp import warp
from mnistlab.numerics.streams import Stream
from tests.runs import stop_at

STEPS = Path(__file__).parents[2] / "examples" / "steps"
PLAIN = {"crop": 0, "flip": False, "cutout": 0}
EVERYTHING = """
    augment.rotate=20 augment.area=[0.5,1.2] augment.aspect=1.3 augment.mixup=0.4 augment.cutmix=1
    augment.flip=true trainer.ema=0.9 trainer.sampling=balanced loss.weight=balanced trainer.accumulate=2
    trainer.select=auc dataset.folds=4 dataset.fold=1 parameters.decay_vectors=false
    parameters.groups=[{match:*.bias,lr_scale:2}]
"""


@pytest.fixture
def lopsided(tmp_path, monkeypatch):
    """60, 20 and 10 training images of three classes."""
    monkeypatch.chdir(tmp_path)
    labels = np.array([0] * 6 + [1] * 2 + [2]).tolist() * 13
    images = (
        np.random.default_rng(0).integers(0, 200, (117, 16, 16), np.uint8)
        + np.uint8(labels)[:, None, None] * 9
    )
    np.savez("lopsided.npz", x_train=images[:90], y_train=labels[:90], x_test=images[90:], y_test=labels[90:])
    return "lopsided.npz"


def opened(dataset, *overrides):
    spec = compose(Request("mlp", dataset, ["model.hidden_size=7", *overrides], {"batch_size": 30}))
    return open_run(spec, load_data(spec.config))


@pytest.mark.parametrize("numerics", ["auto", "general", "native"])
def test_groups_freezing_weights_mixing_and_the_average_are_torchs(lopsided, numerics):
    overrides = (
        f"numerics={numerics} optimizer=adamw optimizer.lr=0.01 optimizer.weight_decay=0.3 trainer.ema=0.3 "
        "augment.mixup=1 loss.weight=balanced parameters.decay_vectors=false parameters.freeze=hidden "
        "parameters.thaw=*.weight parameters.groups=[{match:head,lr_scale:3,weight_decay:2}]"
    )
    with opened(lopsided, *overrides.split()) as run:
        trainer = run.trainer
        twin = MLP(1, 3, (16, 16), hidden_size=7)
        twin.load_state_dict(trainer.built.model.state_dict())
        trainer.fit(lambda _: None)
    groups = [(twin.hidden.weight, 0.01, 0.3), (twin.head.weight, 0.03, 2), (twin.head.bias, 0.03, 0)]
    optimizer = torch.optim.AdamW(
        [{"params": [p], "lr": lr, "weight_decay": decay} for p, lr, decay in groups]
    )
    weights, average = 30 / torch.tensor([60.0, 20, 10]), None
    for step, batch in enumerate([*trainer.batches.training(0), *trainer.batches.training(3)], 1):
        scores, (partners, share) = twin(torch.tensor(batch.images)), batch.mixture
        own, other = (
            F.cross_entropy(scores, torch.tensor(each), weights) for each in (batch.labels, partners)
        )
        optimizer.zero_grad()
        (share * own + (1 - share) * other).backward()
        optimizer.step()
        decay, now = min(0.3, (1 + step) / (10 + step)), {k: v.clone() for k, v in twin.state_dict().items()}
        average = {k: decay * average[k] + (1 - decay) * v for k, v in now.items()} if average else now
    for name, kept in trainer.state.weights().items():
        np.testing.assert_allclose(kept, average[name], atol=2e-4)
        np.testing.assert_allclose(trainer.state.tensors()[name], now[name], atol=2e-4)
    scores = torch.func.functional_call(
        twin, average, torch.tensor(next(trainer.batches.evaluation(trainer.batches.splits["test"])).images)
    )
    loss = F.cross_entropy(scores, torch.tensor(trainer.dataset.test.labels), weights)
    assert trainer.history.epochs[-1]["test_loss"] == pytest.approx(loss.item(), rel=1e-3)


def test_everything_at_once_resumes_verifies_and_scores_as_recorded(train, lopsided):
    def run(**flags):
        return train(
            "simpleconv3",
            *EVERYTHING.split(),
            dataset=lopsided,
            batch_size=16,
            **flags,
        )

    whole = run()
    with pytest.raises(Interrupted):
        run(observer=stop_at(7))
    resumed = mnistlab.resume(None, "device.threads=3", "trainer.graph=false")
    assert (resumed.fingerprint, resumed.guarantee) == (whole.fingerprint, "portable")
    assert mnistlab.verify(run=resumed.run_id).reproduced
    assert whole.best_epoch == max(whole.epochs, key=lambda epoch: epoch["validation_auc"])
    assert (
        mnistlab.evaluate(whole.run_id, split="validation", best=True).auc
        == whole.best_epoch["validation_auc"]
    )


def test_a_frozen_layer_takes_no_backward_pass(train):
    def backward_passes(*overrides):
        run = train("cnn", "trainer.max_steps=2", *overrides, log_verbosity=1)
        return [name for name in run.seconds_by_operation if name.startswith("conv2d") and "backward" in name]

    assert (len(backward_passes()), backward_passes("parameters.freeze=conv?")) == (2, [])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("parameters.freeze=layer1", "'layer1', which names no parameter\nThe model has: hidden, head"),
        ("parameters.groups=[{match:fc}]", "parameters.groups has 'fc'"),
        ("parameters.freeze=*", "no parameters to train"),
        ("loss.weight=[1,2]", "2 values, and the data has 10 classes"),
        ("loss.weight=balance", "a list of numbers above 0, or balanced"),
        ("dataset.fold=2", "needs dataset.folds"),
        ("trainer.accumulate=65", "at least the number of ranks or parts"),
        ("augment.mixup=-1", "augment.mixup"),
    ],
)
def test_mistakes_are_named(train, override, message):
    with pytest.raises(InputError, match=message):
        train("mlp", override)


def test_balanced_sampling_evens_out_the_classes_and_repeats_as_little_as_it_can(lopsided):
    with opened(lopsided, "trainer.sampling=balanced") as run:
        first, second = (
            np.concatenate([each.rows for each in run.trainer.batches.selections(n)]) for n in (0, 3)
        )
    labels, uses = run.trainer.dataset.train.labels, np.bincount(first, minlength=90)
    assert np.bincount(labels[first]).tolist() == [30, 30, 30]
    assert [set(uses[labels == label]) for label in range(3)] == [{0, 1}, {1, 2}, {3}]
    assert set(first) != set(second)


def test_folds_validate_on_each_image_once(lopsided):
    held = []
    for fold in range(4):
        with opened(lopsided, "dataset.folds=4", f"dataset.fold={fold}") as run:
            splits = run.trainer.batches.splits
        assert sorted([*splits["train"].rows, *splits["validation"].rows]) == list(range(90))
        assert np.bincount(splits["validation"].labels[splits["validation"].rows])[:2].tolist() == [15, 5]
        held += splits["validation"].rows.tolist()
    assert sorted(held) == list(range(90))


@given(st.integers(2, 20), st.integers(2, 20), st.floats(0, 180), st.floats(0.1, 3), st.integers(0, 99))
def test_a_warp_is_torchs_bilinear_sampling(height, width, rotate, area, seed):
    images = np.random.default_rng(seed).integers(0, 256, (3, height, width, 2), np.uint8)
    settings = Augment(**PLAIN, rotate=rotate, area=(area, 1), aspect=1.5)
    maps = draw_warps(settings, Stream(seed, "test"), 3, (height, width))
    places = np.einsum(
        "nij,jyx->nyxi", maps, np.stack([*np.indices((height, width)), np.ones((height, width))])
    )
    grid = torch.tensor((2 * places[..., ::-1] + 1) / (width, height) - 1)
    expected = F.grid_sample(
        torch.tensor(images).permute(0, 3, 1, 2).double(), grid, "bilinear", "border", False
    )
    reach, ours = grid.abs().amax(-1).numpy(), warp(images, maps)
    assert np.abs(ours - expected.permute(0, 2, 3, 1).numpy())[reach < 0.999].max(initial=0) < 0.7
    assert not ours[reach > 1.001].any()


def test_a_crop_stays_inside_and_has_its_area():
    maps = draw_warps(Augment(**PLAIN, area=(0.2, 0.5), aspect=1.33), Stream(0, "test"), 500, (30, 20))
    assert warp(np.full((500, 30, 20, 1), 9, np.uint8), maps).all()
    areas, shapes = np.linalg.det(maps[..., :2]), maps[:, 1, 1] / maps[:, 0, 0]
    assert [areas.min(), areas.max(), shapes.min(), shapes.max()] == pytest.approx(
        [0.2, 0.5, 0.75, 1.33], abs=0.01
    )


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_shares_follow_the_beta_distribution(alpha):
    stream = Stream(0, "test")
    assert (
        stats.kstest([draw_beta(alpha, stream) for _ in range(500)], stats.beta(alpha, alpha).cdf).pvalue
        > 0.01
    )


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
def test_the_share_of_a_label_is_that_of_its_pixels(kind):
    images = np.array([255, 0], np.uint8).repeat(9 * 14).reshape(2, 9, 14, 1)
    found = [mixed(images, Augment(**PLAIN, **{kind: 1}), Stream(0, "test", step)) for step in range(30)]
    assert len({share for _, share in found}) > 10
    for pixels, share in found:
        assert pixels.mean((1, 2, 3)) / 255 == pytest.approx([share, 1 - share], abs=0.003)


def test_accumulation_is_data_parallel_training_and_close_to_one_pass(train):
    def run(*overrides):
        return train("mlp", "trainer.max_steps=20", *overrides)

    parts, ranks, whole = run("trainer.accumulate=4"), run("distributed.world_size=4"), run()
    assert parts.fingerprint == ranks.fingerprint != whole.fingerprint
    assert parts.epochs[0]["test_loss"] == pytest.approx(whole.epochs[0]["test_loss"], rel=1e-5)


@pytest.mark.extended
def test_distillation_is_portable_logged_resumed_and_tied_to_its_teacher(train, tmp_path):
    shutil.copy(STEPS / "distil.py", tmp_path)
    shutil.copytree(train("cnn", "trainer.max_steps=30").run_dir, "teacher")

    def student(*overrides, **flags):
        return train(
            "mlp",
            "step=distil.py:Distil",
            "+step.teacher=./teacher",
            "trainer.max_steps=60",
            *overrides,
            **flags,
        )

    run = student()
    assert (run.guarantee, 0.5 < run.epochs[0]["train_agreement"] < 1) == ("portable", True)
    assert "batch_gap" in json.loads((run.run_dir / "metrics.jsonl").read_text().splitlines()[0])
    assert set(load_file(run.run_dir / "weights.safetensors")) == set(
        mnistlab.load_model(run.run_id).state_dict()
    )
    assert (run.run_dir / "source" / "distil.py").is_file()
    assert mnistlab.evaluate(run.run_id).accuracy == run.epochs[0]["test_accuracy"]
    with pytest.raises(Interrupted):
        student(observer=stop_at(25))
    resumed = mnistlab.resume()
    assert (resumed.fingerprint, resumed.epochs[0]["train_gap"]) == (
        run.fingerprint,
        run.epochs[0]["train_gap"],
    )

    receipt = shutil.copy(run.run_dir / "receipt.json", "theirs.json")
    assert "--trust-code" in mnistlab.verify(run=receipt).message
    assert mnistlab.verify(run=receipt, trust_code=True).reproduced
    shutil.rmtree("teacher")
    shutil.copytree(train("cnn", "trainer.max_steps=1").run_dir, "teacher")
    assert mnistlab.verify(run=run.run_id).first_divergence.step == 0


STEP = """import torch
from torch import nn

class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.calls = nn.Parameter(torch.ones(())), 0

    def forward(self, model, batch, number):
        self.calls += 1
        return {}
"""


def test_a_step_learns_counts_and_sees_the_pixels(train, tmp_path):
    off = "(batch.normalise(batch.pixels) - batch.images).abs().max()"
    metrics = f"dict(lag=number - self.calls, gain=self.gain, off={off})"
    (tmp_path / "own.py").write_text(STEP.format(f"batch.loss(self.gain * model(batch.images)), {metrics}"))
    with pytest.raises(Interrupted):
        train("mlp", "step=own.py:Step", "trainer.max_steps=12", "trainer.accumulate=2", observer=stop_at(5))
    (epoch,) = mnistlab.resume().epochs
    assert (epoch["train_lag"], epoch["train_off"], epoch["train_gain"] != 1) == (0, 0, True)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("None", "returned a NoneType"),
        ("self.gain * 2", "never called model"),
        ("model(batch.images)", "must be the mean over the batch"),
        ("model(batch.images).sum(), {'loss': 1}", "needs another name"),
        ("model(batch.image)", "own.py, line 11"),
    ],
)
def test_a_mistaken_step_is_named(train, tmp_path, result, message):
    (tmp_path / "own.py").write_text(STEP.format(result))
    with pytest.raises(InputError, match=message):
        train("mlp", "step=own.py:Step")

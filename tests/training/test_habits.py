"""Models made of people's habits, held against plain torch. own/habits.py has the habits."""

import random
import runpy
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mnistlab.api.active_run import open_run
from mnistlab.config.compose import RunSpec, compose
from mnistlab.config.flags import Request
from mnistlab.config.tree import updated
from mnistlab.data.load import load_dataset
from mnistlab.training import checkpoints
from mnistlab.training.events import Step

OWN = Path(__file__).with_name("own")
HABITS = runpy.run_path(OWN / "habits.py")["HABITS"]
LIKE_TORCH = sorted(name for name, habit in HABITS.items() if not habit.draws)
EPOCHS, RATE, MOMENTUM, DECAY, CLIP = 2, 0.2, 0.9, 0.01, 0.5

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Four steps an epoch."""
    images, labels = np.random.default_rng(0).integers(0, 256, (60, 4, 4), np.uint8), np.arange(60) % 3
    path = tmp_path_factory.mktemp("habits") / "data.npz"
    np.savez(path, x_train=images[:40], y_train=labels[:40], x_test=images[40:], y_test=labels[40:])
    return load_dataset(str(path))


@cache
def base_config():
    overrides = f"optimizer.momentum={MOMENTUM} optimizer.weight_decay={DECAY} trainer.clip_norm={CLIP}"
    flags = {"max_epoch": EPOCHS, "batch_size": 10, "learning_rate": RATE}
    return compose(Request("mlp", "mnist", [*overrides.split(), "device.threads=1"], flags)).stored


@contextmanager
def session_of(habits, data, changes=None):
    stored = base_config() | {
        "model": {"_target_": "habits.Net", "name": "net", "input_size": None, "habits": habits}
    }
    for key, value in (changes or {}).items():
        stored = updated(stored, key, value)
    with open_run(RunSpec(stored, [OWN], own=True), data) as session:
        yield session


def trained(habits, data, changes=None, start=None):
    with session_of(habits, data, changes) as session:
        if start:
            session.trainer.restore(start)
        setup = session.setup()
        session.trainer.fit(lambda _: None)
        return session.receipt(setup).model_dump(include={"digests", "epochs", "fingerprint", "guarantee"})


def with_plain_torch(habits, weights, batches, file):
    """The final state dict, and the loss on the test split after each epoch."""
    model = runpy.run_path(OWN / f"{file}.py")["Net"](3, habits)
    model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
    optimizer = torch.optim.SGD(model.parameters(), RATE, MOMENTUM, weight_decay=DECAY)

    def loss(batch):
        images = torch.tensor(batch.images).clone(memory_format=torch.contiguous_format)
        return torch.nn.functional.cross_entropy(model(images), torch.tensor(batch.labels))

    test_losses = []
    for epoch in range(EPOCHS):
        model.train()
        for batch in batches.training(epoch * batches.steps_per_epoch):
            optimizer.zero_grad()
            loss(batch).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
        model.eval()
        with torch.no_grad():
            test_losses += [loss(batch).item() for batch in batches.evaluation(batches.splits["test"])]
    return model.state_dict(), test_losses


def assert_as_torch(habits, data, file="habits", numerics="auto"):
    """Return its engine."""
    with session_of(habits, data, {"model._target_": f"{file}.Net", "numerics": numerics}) as session:
        trainer = session.trainer
        first = {name: array.copy() for name, array in trainer.state.weights().items()}
        trainer.fit(lambda _: None)
    expected, test_losses = with_plain_torch(habits, first, trainer.batches, file)
    for name, array in trainer.state.weights().items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-3, atol=2e-4, err_msg=name)
    assert [epoch["test_loss"] for epoch in session.trainer.history.epochs] == pytest.approx(
        test_losses, rel=1e-3
    )
    return trainer.engine


@pytest.mark.parametrize("name", LIKE_TORCH)
def test_each_habit_trains_as_in_torch_on_the_engine_that_can(name, data):
    assert assert_as_torch([name], data).name == HABITS[name].engine


@pytest.mark.parametrize("pool", [LIKE_TORCH, [name for name in LIKE_TORCH if HABITS[name].engine == "fast"]])
@given(st.data())
def test_random_models_train_as_in_torch(data, pool, drawn):
    habits = drawn.draw(st.lists(st.sampled_from(pool), min_size=2, max_size=5))
    assert assert_as_torch(habits, data).name == max(HABITS[name].engine for name in habits)


@pytest.mark.parametrize("numerics", ["general", "native"])
@pytest.mark.parametrize("name", [habit.__name__ for habit in runpy.run_path(OWN / "layouts.py")["HABITS"]])
def test_images_are_channels_last_only_where_that_changes_nothing(name, numerics, data):
    engine = assert_as_torch([name], data, "layouts", numerics)
    assert (True in engine.plain_layout) == (name != "usual")


class Stop(Exception):
    pass


@pytest.mark.parametrize("name", sorted(HABITS.keys() - {"KeepsAView"}))
def test_each_habit_resumes_to_the_same_bits_without_graph_mode(name, data, tmp_path):
    def stop(event):
        if isinstance(event, Step) and event.number == 6:
            raise Stop

    with session_of([name], data) as session:
        with suppress(Stop):
            session.trainer.fit(stop)
        assert not session.trainer.engine.snapshot().unsaved
        checkpoints.save(tmp_path, session.trainer.checkpoint(), keep=2)
    resumed = trained([name], data, {"trainer.graph": False}, checkpoints.newest(tmp_path))
    assert resumed == trained([name], data)


def test_a_resume_remembers_that_the_layout_mattered(data):
    changes = {"model._target_": "layouts.Net", "numerics": "native"}
    with session_of(["only_later"], data, changes) as session:
        session.trainer.fit(lambda _: None, until=5)
        resumed = trained(["only_later"], data, changes, session.trainer.checkpoint())
    assert resumed == trained(["only_later"], data, changes)


def test_the_global_generators_follow_the_seed_and_are_left_as_they_were(data):
    states = random.getstate(), np.random.get_state()[1].tolist()
    with session_of(["GlobalGenerators"], data, {"seed": 0}) as first:
        gain = first.trainer.built.model.habits[0].gain
    with session_of(["GlobalGenerators"], data, {"seed": 1}) as second:
        assert second.trainer.built.model.habits[0].gain != gain
    assert (random.getstate(), np.random.get_state()[1].tolist()) == states


def test_ranks_in_one_process_count_as_ranks_in_several_would(data):
    with session_of(["Counts"], data, {"distributed.world_size": 2}) as session:
        session.trainer.fit(lambda _: None)
    assert session.trainer.built.model.habits[0].calls == session.trainer.history.step == 8

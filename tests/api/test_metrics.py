"""Evaluation for a paper, and searching."""

import csv
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import optuna
import pytest
from PIL import Image

import mnistlab
from mnistlab.data.load import load_dataset
from mnistlab.training.events import EpochFinished


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def test_the_metrics_follow_from_the_predictions_by_their_definitions(train, cli):
    train("mlp", "trainer.max_steps=9")
    scores = cli.json("evaluate", "--top-k", "2", "--predictions", "each.csv")
    rows = rows_of("each.csv")
    labels, chosen = (np.array([int(row[key]) for row in rows]) for key in ("label", "predicted"))
    shares = np.array([[float(row[f"p({digit})"]) for digit in range(10)] for row in rows])
    hits = np.bincount(labels[labels == chosen], minlength=10)
    pairs = [shares[labels == c, c][:, None] > shares[labels != c, c] for c in range(10)]
    expected = {
        "accuracy": np.mean(labels == chosen),
        "balanced_accuracy": np.mean(hits / np.bincount(labels)),
        "macro_f1": np.mean(2 * hits / (np.bincount(labels) + np.bincount(chosen, minlength=10))),
        "auc": np.mean([each.mean() for each in pairs]),
        "top_k_accuracy": np.mean((shares > shares[np.arange(1000), labels, None]).sum(1) < 2),
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert rows[-1]["image"] == "test#1000"


@pytest.fixture
def photos(cli):
    """Each is as bright as its class says in the middle, and the opposite at its long ends."""
    for number in range(40):
        wide, level = 30 + number, 40 + 150 * (number % 2) + number
        pixels = np.full((20, wide), 255 - level, np.uint8)
        pixels[:, (wide - 20) // 2 : (wide - 20) // 2 + 20] = level
        (folder := Path("photos", ["dark", "=light"][number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.T if number % 3 else pixels).save(folder / f"{number}.png")
    return "photos"


@pytest.mark.parametrize(
    ("fit", "size", "stored"), [("crop", 10, 10), ("crop", 32, 32), ("shrink", 32, 20), ("shrink", 8, 8)]
)
def test_cropping_keeps_the_middle(photos, fit, size, stored):
    images = load_dataset(photos, size=(size, size), fit=fit).train.images
    assert images.shape[1:3] == (stored, stored)
    assert (images.min((1, 2, 3)) == images.max((1, 2, 3))).all()


def test_predictions_name_their_files_and_predict_crops_as_evaluation_did(train, photos):
    train("mlp", "dataset.size=12", "dataset.fit=crop", "dataset.validation=0.2", dataset=photos)
    mnistlab.export(output="model.onnx")
    for options in ({}, {"split": "validation"}, {"split": "all", "dataset": photos, "redraw": "never"}):
        count = mnistlab.evaluate(predictions="each.csv", **options).count
        rows = rows_of("each.csv")
        assert [Path(row["image"]).parent.name.replace("=", "'=") for row in rows] == [
            row["label"] for row in rows
        ]
        found = mnistlab.predict("model.onnx", *(row["image"] for row in rows), redraw="never").predictions
        assert len(found) == count
        assert [each.probabilities[0] for each in found] == pytest.approx(
            [float(r["confidence"]) for r in rows], abs=1e-4
        )


def test_a_sweep_averages_folds_like_seeds(cli):
    words = (
        "dataset.folds=3",
        "dataset.fold=range(3)",
        "optimizer.lr=0.001,0.03",
        "trainer.max_steps=5",
        "run.track=false",
    )
    sweep = mnistlab.run_sweep("mlp", "mnist-mini", *words)
    assert [(each.values, len(each.seeds), each.rank) for each in sweep.settings] == [
        ({"optimizer.lr": "0.001"}, 3, 2),
        ({"optimizer.lr": "0.03"}, 3, 1),
    ]
    first = [trial for trial in sweep.trials if trial.setting == 1]
    assert ([trial.fold for trial in first], len({trial.fingerprint for trial in first})) == ([0, 1, 2], 3)
    assert sweep.settings[0].validation_accuracy.mean == pytest.approx(
        np.mean([t.validation_accuracy for t in first])
    )


def test_pruned_trials_are_killed_and_one_tracker_copies_them_all(cli):
    def objective(trial):
        def prune(event):
            if isinstance(event, EpochFinished) and trial.number % 2:
                raise optuna.TrialPruned

        return mnistlab.train("mlp", "mnist-mini", seed=trial.number, observer=prune).epochs[-1]["train_loss"]

    with mnistlab.shared_tracker():
        optuna.create_study().optimize(objective, n_trials=4)
        mnistlab.train("mlp", "mnist-mini", "run.track=false", max_epoch=1)
    assert sorted(run["status"] for run in mnistlab.list_runs()) == ["finished"] * 3 + ["killed"] * 2
    with closing(sqlite3.connect("mlflow.db")) as store:
        assert (
            sorted(status for (status,) in store.execute("select status from runs"))
            == ["FINISHED"] * 2 + ["KILLED"] * 2
        )

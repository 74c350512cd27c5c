import re
from pathlib import Path

import numpy as np
import pytest
import torch

import mnistlab
from mnistlab import InputError
from mnistlab.data.load import load_dataset


def test_evaluate_repeats_the_runs_figures_class_by_class(cli, finished, original):
    scores, last = cli.json("evaluate", "device.threads=1"), original.epochs[-1]
    assert scores["accuracy"] == last["test_accuracy"]
    assert scores["loss"] == last["test_loss"]
    confusion = np.array(scores["confusion"])
    assert confusion.sum(1).tolist() == np.bincount(load_dataset("mnist-mini").test.labels).tolist()
    assert [row["recall"] for row in scores["classes"]] == (confusion.diagonal() / confusion.sum(1)).tolist()
    assert [row["precision"] for row in scores["classes"]] == (
        confusion.diagonal() / confusion.sum(0)
    ).tolist()
    assert mnistlab.evaluate(split="train").count == len(load_dataset("mnist-mini").train)


def test_evaluate_matches_another_datasets_classes_by_name(finished):
    test = load_dataset("mnist-mini").test
    chosen = np.isin(test.labels, [3, 8])
    images, labels = test.images[chosen], test.labels[chosen]
    np.savez("two.npz", x_train=255 - images, y_train=labels, x_test=images, y_test=labels)
    own, other = mnistlab.evaluate(), mnistlab.evaluate(dataset="two.npz")
    assert other.count == len(labels)
    assert [other.confusion[digit] for digit in (3, 8)] == [own.confusion[digit] for digit in (3, 8)]
    np.savez("more.npz", x_train=images, y_train=labels + 5, x_test=images, y_test=labels + 5)
    with pytest.raises(InputError, match="does not know"):
        mnistlab.evaluate(dataset="more.npz")


def test_what_a_run_lacks_is_named(finished):
    with pytest.raises(InputError, match="no split 'validation'"):
        mnistlab.evaluate(split="validation")
    with pytest.raises(InputError, match="no best weights"):
        mnistlab.evaluate(best=True)
    weights = finished / "weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    with pytest.raises(InputError, match="has changed"):
        mnistlab.load_model()


def test_the_documented_way_to_the_plain_model(finished, original):
    page = (Path(__file__).parents[2] / "docs/resuming.md").read_text(encoding="utf-8")
    (example,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "load_file" in code]
    test = load_dataset("mnist-mini").test
    names = {"run": finished, "images": torch.tensor(test.images).permute(0, 3, 1, 2)}
    exec(example, names)
    accuracy = (names["predicted"].numpy() == test.labels).mean()
    assert accuracy == pytest.approx(original.epochs[-1]["test_accuracy"], abs=0.002)
    torch.testing.assert_close(
        mnistlab.load_model().state_dict(), names["model"].state_dict(), rtol=0, atol=0
    )

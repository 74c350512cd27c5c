"""Each test plants one cause."""

import pytest

import mnistlab


def test_the_systems_randomness_at_step_137(lab):
    settings = (*lab.settings, "model.wobble_at=137", "trainer.max_steps=140")
    result = mnistlab.verify("net", "tiny.npz", *settings, config_dir="conf")
    found = result.first_divergence
    assert result.verdict == "diverged"
    assert found.step == 137
    assert found.stage == "forward pass"
    assert found.layer == "scale"
    assert "seed does not control" in result.causes[0] and "step 137" in result.message


def test_a_seed(lab):
    [each] = mnistlab.compare(lab.train(), lab.train("seed=1", "optimizer.lr=0.3"))
    found = each.first_divergence
    assert found.step == 0
    assert found.stage == "initial weights"
    assert found.layer == "hidden.weight"
    assert each.causes[0] == "config: seed 0 -> 1" and len(each.causes) == 2


def test_a_learning_rate_through_the_command(lab, cli):
    # The first step of a continued run is its parent's, and is traced there.
    runs = mnistlab.resume(lab.train("optimizer.lr=0.1"), max_epoch=3).run_dir, lab.train("optimizer.lr=0.2")
    text = cli("compare", *(run.name for run in runs)).stdout
    assert "at step 1, in the update, at hidden.weight" in text and "by up to" in text
    assert "config: optimizer.lr 0.1 -> 0.2" in text


def test_a_pixel(lab):
    lab.write_data("other.npz", pixel=1)
    fixed = ("dataset.mean=0.3", "dataset.std=0.25")
    [each] = mnistlab.compare(lab.train(*fixed), lab.train(*fixed, data="other.npz"))
    found = each.first_divergence
    assert (found.stage, found.layer) == ("data", "images") and found.detail.startswith("1 of 256 values")
    assert found.size == pytest.approx(1 / 255 / 0.25, rel=1e-3)
    assert each.causes[0].startswith("data: other pixels")


def test_an_edited_model_file(lab):
    before = lab.train(model="net")
    lab.edit_model("1.5", "1.25")
    [each] = mnistlab.compare(before, lab.train("optimizer.lr=0.3", model="net"))
    found = each.first_divergence
    assert found.step == 1
    assert found.stage == "forward pass"
    assert found.layer == "scale"
    assert each.causes[0] == "code: net.py is not the same"


def test_a_difference_in_the_gradients_alone(lab):
    before = lab.train(model="net")
    lab.edit_model("num_classes)\n\n", "num_classes)\n        self.head.bias.requires_grad = False\n\n")
    [each] = mnistlab.compare(before, lab.train(model="net"))
    assert each.first_divergence.stage == "gradients"
    assert each.first_divergence.layer == "head.bias"


def test_receipts_alone_tell_the_step_and_the_causes(lab):
    run = lab.train("optimizer.lr=0.1")
    edits = {"numerics_version": 99, "environment/libraries/torch": "1.0", "environment/hardware/cpu": "z80"}
    [each] = mnistlab.compare(run, lab.forge(lab.train("optimizer.lr=0.2"), "r.json", edits))
    assert each.first_divergence.step == 1
    assert each.first_divergence.layer is None
    assert [text.split(":")[0] for text in each.causes] == ["numerics", "config", "hardware", "libraries"]


def test_identical_runs_and_a_longer_one(lab, cli):
    runs = lab.train(), lab.train("trainer.graph=false"), lab.train(max_epoch=3)
    same, longer = cli.json("compare", *runs)["comparisons"]
    assert same["identical"] is True
    assert same["causes"] == []
    assert longer["first_divergence"]["step"] == 9
    assert longer["first_divergence"]["stage"] == "length"
    assert "at least two" in cli("compare", runs[0], status=2).stderr

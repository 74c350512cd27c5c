"""timm's pretrained models, and the tutorial. `make test-extended` runs these."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import mnistlab
from mnistlab.config.tree import updated
from tests.docs.markdown import PROJECT, Command, examples
from tests.runs import OLD_TORCH_KERNELS, receipt_in

pytestmark = [pytest.mark.extended, pytest.mark.usefixtures("downloaded")]
NAME, OFFLINE = "resnet18.a1_in1k", {"HF_HUB_OFFLINE": "1"}
SHORT = ("model.input_size=64", "trainer.max_steps=3", "run.track=false")


@pytest.fixture
def photos(cli):
    random = np.random.default_rng(0)
    for name in ("cat", "dog"):
        Path("photos", name).mkdir(parents=True)
        for number in range(1, 13):
            pixels = random.integers(0, 256, (*random.integers(70, 140, 2), 3), np.uint8)
            Image.fromarray(pixels).save(f"photos/{name}/{number}.jpg")


@pytest.fixture
def receipt(cli, photos):
    run = cli.json("train", f"timm/{NAME}", "photos", "experiment=finetune", *SHORT, env=OFFLINE)
    return receipt_in(run["run_dir"])


def test_the_tutorial(cli, photos):
    commands = [
        each.words for each in examples(PROJECT / "docs" / "finetuning.md") if isinstance(each, Command)
    ]
    printed = [cli(*words[1:], *SHORT * (words[1] == "train"), env=OFFLINE).stdout for words in commands[1:]]
    assert ("portable" in printed[0], "reproduced" in printed[2], "photos/cat/1.jpg" in printed[-1]) == (
        True,
    ) * 3


def test_it_starts_from_timms_weights_and_prepares_images_as_they_expect(cli, photos, monkeypatch):
    frozen = ("parameters.freeze=*", "parameters.thaw=fc", "model.input_size=64", "run.track=false")
    run = cli.json("train", f"timm/{NAME}", "photos", *frozen, env=OFFLINE)
    facts = receipt_in(run["run_dir"])["dataset"]
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    published, ours = timm.create_model(NAME, pretrained=True), mnistlab.load_model(run["run_id"])
    assert (tuple(facts["mean"]), facts["image_shape"]) == (published.pretrained_cfg["mean"], [64, 64, 3])
    assert ours.fc.out_features == 2
    for name, parameter in published.named_parameters():
        assert name.startswith("fc.") or torch.equal(parameter, ours.get_parameter(name))


def test_a_reviewer_needs_no_trust_and_is_told_what_is_wrong(cli, receipt):
    def verified(changes, *options, status=2, env=OFFLINE):
        edited = receipt
        for key, value in changes.items():
            edited = updated(edited, f"config.model.{key}", value)
        Path("theirs.json").write_text(json.dumps(edited))
        return cli.json("verify-repro", "--run", "theirs.json", *options, status=status, env=env)

    other_cpu = OFFLINE | OLD_TORCH_KERNELS
    assert (receipt["guarantee"], "timm" in receipt["environment"]["libraries"]) == ("portable", True)
    Path("rules.yaml").write_text("min_accuracy: 0\n")
    checked = verified({}, "--expect", "rules.yaml", status=1, env=other_cpu)
    assert (checked["verdict"], checked["unmet"]) == (
        "reproduced",
        [f"it starts from the pretrained weights {NAME}"],
    )
    for changes, message in (
        ({"digest": "0" * 64}, "have changed"),
        ({"revision": "0" * 40}, "are unreachable"),
        ({"revision": "../x"}, "40 digits"),
        ({"pretrained": "hf-hub:someone/else"}, "unknown timm model"),
        ({"checkpoint_path": "weights.pt"}, "checkpoint_path"),
        ({"pretrained": "convnext_xxlarge.clip_laion2b_soup_ft_in1k"}, "past the limit"),
    ):
        assert message in verified(changes)["message"]


def test_randaugment_is_portable(cli):
    shutil.copy(PROJECT / "examples" / "steps" / "randaugment.py", cli.folder)
    run = cli.json(
        "train", "cnn", "mnist-mini", "step=randaugment.py:RandAugment", "dataset.channels=3", *SHORT[1:]
    )
    assert run["guarantee"] == "portable"
    assert cli.json("verify-repro", env=OLD_TORCH_KERNELS)["verdict"] == "reproduced"

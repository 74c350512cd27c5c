"""Models that others wrote are portable, and their gradients are torch's. `make test-extended` runs these."""

import pytest

from benchmarks.public_models import survey
from tests.runs import OLD_TORCH_KERNELS, receipt_in

pytestmark = pytest.mark.extended

MODELS = """
    torchvision/mobilenet_v3_small torchvision/regnet_y_400mf torchvision/swin_t torchvision/squeezenet1_1
    timm/convnextv2_atto timm/deit_tiny_patch16_224 timm/edgenext_xx_small timm/eva02_tiny_patch14_224
    timm/levit_128s timm/mobilevit_xxs timm/tf_efficientnet_b0 timm/xcit_nano_12_p16_224
"""


@pytest.mark.parametrize("name", MODELS.split())
def test_it_is_portable_and_agrees_with_torch(name):
    found = survey(name)
    assert (found.native_because, found.agrees) == (None, True)


def test_a_pretrained_model_repeats_on_another_instruction_set_and_names_its_library(cli, downloaded):
    (cli.folder / "tuned.py").write_text(
        "import timm\n\ndef net(in_channels, num_classes):\n"
        "    options = {'in_chans': in_channels, 'num_classes': num_classes}\n"
        "    return timm.create_model('resnet18.a1_in1k', pretrained=True, **options)\n"
    )
    offline = {"HF_HUB_OFFLINE": "1"}
    run = cli.json(
        "train", "tuned.py:net", "mnist-mini", "trainer.max_steps=5", "run.track=false", env=offline
    )
    receipt = receipt_in(cli.folder / run["run_dir"])
    assert (run["guarantee"], "timm" in receipt["environment"]["libraries"]) == ("portable", True)
    assert cli.json("verify-repro", env=offline | OLD_TORCH_KERNELS)["verdict"] == "reproduced"

import os
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def downloaded():
    """ResNet-18's weights, by a process that may reach the hub. The runs then read the cache."""
    script = "import timm; timm.create_model('resnet18.a1_in1k', pretrained=True)"
    # A wait of its own: the hub's client overflows on an inherited one that stands for "for ever".
    env = os.environ | {"PYTHONPATH": "", "HF_HUB_ETAG_TIMEOUT": "600"}
    subprocess.run([sys.executable, "-c", script], env=env, check=True)

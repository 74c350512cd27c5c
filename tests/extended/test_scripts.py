"""The example scripts, which use torchvision, timm and Lightning."""

import shutil

import pytest

from benchmarks.scripts import EXAMPLES, SETUPS, SIX
from tests.runs import receipt_in

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("name", SIX)
def test_it_replays_on_another_cpu(cli, name, downloaded, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(EXAMPLES, cli.folder, dirs_exist_ok=True)
    result = cli.run_json("--no-track", f"{name}.py", "--epochs", "1", "--limit", "128")
    assert result["guarantee"] == "portable"
    written = sorted(cli.folder.glob("[!r]*/**/*"))
    check = cli.json("verify-repro", env=SETUPS[2])
    assert (check["verdict"], check["fingerprint"], check["notes"]) == (
        "reproduced",
        result["fingerprint"],
        [],
    )
    assert sorted(cli.folder.glob("[!r]*/**/*")) == written
    inputs = receipt_in(cli.folder / "runs" / result["run_id"])["inputs"]
    assert [each.rpartition("/")[2] for each in inputs] == ["model.safetensors"] * (name == "finetune")

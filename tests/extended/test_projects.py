"""Projects in the styles that researchers use: with Hydra and Lightning, with Transformers, and with W&B."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.conftest import Cli
from tests.runs import OLD_TORCH_KERNELS
from tests.scripts.conftest import MANUAL_STEP, serve_and_count_requests

pytestmark = pytest.mark.extended

PROJECTS = Path(__file__).with_name("projects")


def verify_bundle_elsewhere(cli, directory, variables):
    bundle = cli.json("bundle", "latest", "--with-data", "-o", directory / "run.zip")
    assert bundle["warnings"] == []
    shutil.rmtree(cli.folder)
    words = "verify-repro", "--run", "run.zip", "--trust-code"
    result = Cli(directory).json(*words, env=OLD_TORCH_KERNELS | variables)
    assert [path.name for path in directory.iterdir()] == ["run.zip"]
    assert (result["verdict"], result["guarantee"], result["notes"]) == ("reproduced", "portable", [])
    return " ".join(result["compared"])


def test_hydra_template_is_reproduced_from_a_bundle(tmp_path, tmp_path_factory):
    cli = Cli(shutil.copytree(PROJECTS / "hydra_template", tmp_path / "project"))
    (cli.folder / "data").mkdir()
    points = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 2)), columns=["x", "y"])
    points.assign(label=points.x > points.y).astype(float).to_parquet(cli.folder / "data" / "points.parquet")
    cli.run_json("--no-track", "src/train.py", "model.width=12", env={"SEED": "5"})
    compared = verify_bundle_elsewhere(cli, tmp_path_factory.mktemp("reader"), {})
    assert "(classifier.py, line 17)" in compared and "checkpoints/last.ckpt" in compared


def test_trainer_is_reproduced_from_a_bundle(tmp_path, tmp_path_factory, monkeypatch):
    for name in ("HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE"):
        monkeypatch.setenv(name, "1")
    cli = Cli(shutil.copytree(PROJECTS / "trainer", tmp_path / "project"))
    (cli.folder / "data").mkdir()
    rows = [f"{['dull', 'great'][index % 2]} film {index},{index % 2}\n" for index in range(32)]
    (cli.folder / "data" / "reviews.csv").write_text("".join(["text,label\n", *rows]))
    arguments = "--output_dir", "out", "--num_train_epochs", "1", "--use_cpu"
    cli.run_json("--no-track", "train.py", *arguments, env={"HF_HOME": str(tmp_path / "hub")})
    variables = {"HF_HOME": str(tmp_path_factory.mktemp("another-hub"))}
    compared = verify_bundle_elsewhere(cli, tmp_path_factory.mktemp("reader"), variables)
    assert "eval_accuracy" in compared and "model.safetensors" in compared


def test_every_rank_draws_the_same_numbers(cli):
    result = cli.run_json("--no-track", shutil.copy(PROJECTS / "data_parallel.py", cli.folder))
    assert (result["exit_status"], result["steps"]) == (0, 2)


def test_replay_makes_no_entry_in_wandb(cli):
    code = "import wandb\nwandb.login(key='0' * 40)\nassert wandb.init(mode='online').disabled\nstep()"
    Path("s.py").write_text(MANUAL_STEP + code)
    with serve_and_count_requests() as (url, paths):
        variables = {"WANDB_BASE_URL": url, "WANDB_ERROR_REPORTING": "false"}
        assert cli.json("verify-repro", "s.py", env=variables)["verdict"] == "self-consistent"
    assert paths == []

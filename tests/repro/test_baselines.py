import json
import shlex
from pathlib import Path

import pytest

import mnistlab


@pytest.mark.extended
def test_the_documented_baseline(cli, example):
    update, check = (shlex.split(line)[1:] for line in example("baselines.md", "--update"))
    assert f"- run: mnistlab {shlex.join(check)}" in map(str.strip, example("baselines.md", "runs-on"))
    assert "adding --update" in cli(*check, status=2).stderr
    assert cli.json(*update)["verdict"] == "self-consistent"
    text = (path := Path("baselines/mlp.json")).read_text()
    assert max(map(len, text.splitlines())) < 120 and json.loads(text)["run_id"] is None

    path.write_text(text := text.replace('"torch": "', '"torch": "0.'))
    assert cli.json(*check)["verdict"] == "reproduced"
    result = cli.json(*check, "-l", 0.123, status=1)
    assert result["first_divergence"]["stage"] == "update" and "optimizer.lr" in result["causes"][0]
    assert path.read_text() == text and not Path("runs").exists()


def test_todays_code_is_what_counts(lab):
    start = f"run.init_from='{lab.train(model='net').name}'"

    def against():
        return mnistlab.verify("net", "tiny.npz", *lab.settings, start, config_dir="conf", against="b.json")

    lab.forge(lab.train(start, model="net"), "b.json")
    lab.edit_model("import random", "import random  # a comment")
    assert against().verdict == "reproduced"
    lab.edit_model("1.5", "1.25")
    result = against()
    assert result.exit_status == 1
    assert result.causes[0] == "code: net.py is not the same"


def test_a_result_that_does_not_repeat_is_no_baseline(lab):
    options = {"config_dir": "conf", "against": "b.json", "update": True}
    assert mnistlab.verify("net", "tiny.npz", "model.wobble_at=1", **options).verdict == "diverged"
    assert not Path("b.json").exists()

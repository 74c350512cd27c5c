import csv
import shlex
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

import mnistlab
from mnistlab.records.receipt import Receipt
from mnistlab.repro.expect import Expectations


def test_a_class_is_graded_as_documented(cli, example, lab):
    def train(*overrides):
        return lab.train(*overrides, data="mnist-mini", max_epoch=1)

    honest = train()
    lab.forge(honest, "submissions/ada.json")
    lab.forge(honest, "submissions/=cmd.JSON", {"epochs/-1/test_accuracy": 0.999})
    lab.forge(train(f"run.init_from='{honest.name}'"), "submissions/borrower.json")
    lab.forge(honest, "submissions/odd.json", {"config": {"run": 3}})
    lab.as_a_strangers(train("seed=1"), "submissions/zoë/runs/a")
    Path("submissions/broken.zip").write_text("not a zip")
    Path("submissions/essay.pdf").touch()
    Path("expect.yaml").write_text("\n".join(example("grading.md", "min_accuracy")))
    before = {path: path.read_bytes() for path in Path("submissions").rglob("*") if path.is_file()}

    done = cli(*shlex.split(example("grading.md", "--csv")[0])[1:], status=1)
    with Path("grades.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {Path(row["subject"]).parts[1]: row for row in csv.DictReader(file)}
    assert {name: (row["verdict"], row["passed"]) for name, row in rows.items()} == {
        "=cmd.JSON": ("diverged", "False"),
        "ada.json": ("reproduced", "True"),
        "borrower.json": ("reproduced", "False"),
        "broken.zip": ("cannot-check", "False"),
        "odd.json": ("cannot-check", "False"),
        "zoë": ("reproduced", "True"),
    }
    assert rows["=cmd.JSON"]["claimed_accuracy"] == "0.999"
    assert rows["=cmd.JSON"]["recomputed_accuracy"] == rows["ada.json"]["claimed_accuracy"]
    assert "=cmd.JSON" in rows["ada.json"]["duplicates"] and rows["zoë"]["duplicates"] == ""
    assert rows["borrower.json"]["unmet"] == "it starts from another run's weights"
    assert "3 of 6 reproduced, and 2 of those" in done.stdout and "essay.pdf is skipped" in done.stderr
    assert before == {path: path.read_bytes() for path in Path("submissions").rglob("*") if path.is_file()}


def test_no_cell_is_a_formula(lab, cli):
    shutil.copy(lab.forge(lab.train(), "=1+1.json", {"run_id": "@x", "numerics_version": 9}), "-2.json")
    result = cli.json("verify-repro", "--run", "=1+1.json", "--run=-2.json", "--csv", "a.csv", status=2)
    assert [check["duplicates"] for check in result["checks"]] == [["-2.json"], ["=1+1.json"]]
    rows = list(csv.reader(Path("a.csv").read_text("utf-8-sig").splitlines()))
    assert rows[1][0] == "'=1+1.json"
    assert not [cell for row in rows for cell in row if cell.startswith(("=", "+", "-", "@"))]


def test_a_signal_ends_a_batch_and_its_replays(lab, cli):
    endless = {"guarantee": "same-setup", "config/trainer/max_steps": 999_999}
    lab.forge(lab.train(), "submissions/a.json", endless)
    process = cli.start("verify-repro", "--run", "submissions")
    while not (workers := psutil.Process(process.pid).children()) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    stdout, stderr = process.communicate(timeout=600)
    assert (process.returncode, stdout) == (128 + signal.SIGTERM, ""), stderr
    assert not any(worker.is_running() for worker in workers)


def test_expectations(lab):
    def unmet(run, accuracy=0.9):
        return Expectations.read(Path("e.yaml")).unmet(Receipt.read(run / "receipt.json"), accuracy, None)

    honest = lab.train()
    digest = Receipt.read(honest / "receipt.json").dataset.digest
    rules = "{trainer.max_epochs: {max: 2}, optimizer.lr: {min: 1e-3}, seed: 0}"
    text = f"dataset_digest: '{digest}'\nmin_accuracy: 0.8\nallow_borrowed_weights: true\nconfig: {rules}\n"
    Path("e.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    lab.write_data("leak.npz", leak=True)
    leaky = lab.train(data="leak.npz")
    assert unmet(honest) == []
    assert "another dataset" in unmet(leaky)[0]
    assert unmet(lab.train(f"run.init_from='{leaky.name}'")) == unmet(leaky)
    assert unmet(lab.train("trainer.max_steps=12")) == ["trainer.max_epochs is 3, not at most 2"]
    assert unmet(lab.train("seed=1", "optimizer.lr=1e-4")) == [
        "optimizer.lr is 0.0001, not at least 0.001",
        "seed is 1, not 0",
    ]
    assert unmet(honest, 0.7) == ["the recomputed accuracy is 0.7000, not at least 0.8"]
    assert "unknown" in unmet(honest, None)[0]


@pytest.mark.parametrize(
    "text",
    [
        "min_acuracy: 0.9",
        "min_accuracy: 90",
        "config: {seed: {maximum: 1}}",
        "[",
        "3",
        "",
        "dataset_digest:",
        "config: {seed: {max: }}",
        "config: {trainer.max_epoch: {max: 3}}",
        "config: {optimizer: adam}",
        "config: {model.hiden_size: 100}",
        "config: {'': 1}",
        "config: {seed: }",
        "config: {seed: {}}",
        "config: {seed: {one_of: []}}",
        "config: {seed: {min: 2, max: 1}}",
    ],
)
def test_a_mistake_in_the_expectations_is_refused(lab, text):
    Path("e.yaml").write_text(text)
    with pytest.raises(mnistlab.InputError, match=r"e\.yaml"):
        mnistlab.verify(run="x", expect="e.yaml")


def test_keys_that_a_run_may_have_are_taken(lab):
    rules = "trainer.patience: null, optimizer.betas: [0.9, 0.99], run.tags.group: a, model.depth: 18"
    Path("e.yaml").write_text(f"config: {{{rules}, model.experts: 4}}")
    with pytest.raises(mnistlab.InputError, match=r"'model.experts'\nNo built-in model"):
        Expectations.read(Path("e.yaml"))
    assert len(Expectations.read(Path("e.yaml"), trust_code=True).config) == 5
    Path("e.yaml").write_text("config: {model._target_: net.Net, model.hidden_sizes: [8, 8]}")
    assert len(Expectations.read(Path("e.yaml")).config) == 2

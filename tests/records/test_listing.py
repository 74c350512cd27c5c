import pytest

import mnistlab
from mnistlab import InputError
from mnistlab.records.folder import RunFolder, Summary, find_run, root

NAME = "[red]数字[/] \x1b[2J"


@pytest.fixture
def runs(cli):
    for day, (run_id, model, status, accuracy, more) in enumerate(
        [
            ("aa11", "mlp", "finished", 0.9, {"name": NAME}),
            ("aa22", "cnn", "finished", 0.8, {"tags": {"try": "1"}}),
            ("bb33", "cnn", "failed", None, {"name": "last"}),
        ],
        start=1,
    ):
        (path := root() / run_id).mkdir()
        facts = {"status": status, "test_accuracy": accuracy, "created": f"2026-01-0{day}T00:00:00+00:00"}
        RunFolder(path).write(Summary(run_id, model, "mnist", **facts, **more))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "bb33 aa22 aa11"),
        ("--sort accuracy", "aa11 aa22 bb33"),
        ("--model cnn --status finished", "aa22"),
        ("--tag try=1", "aa22"),
        ("--dataset mnist --limit 1", "bb33"),
        ("--name nobody", ""),
    ],
)
def test_filters_and_orders(cli, runs, options, expected):
    assert [run["run_id"] for run in cli.json("runs", *options.split())["runs"]] == expected.split()


def test_an_unknown_filter_is_named(runs):
    with pytest.raises(InputError, match="Did you mean 'model'"):
        mnistlab.list_runs(modle="cnn")


def test_names_stay_text(cli, runs):
    assert "[red]数字[/] ?[2J" in cli("runs").stdout


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"format": 1}',
        '{"format": 99}',
        '{"format": 1, "id": "x", "model": "m", "dataset": "d", "created": 5}',
        '{"format": 1, "id": "x", "model": "m", "dataset": "d", "test_accuracy": "high"}',
    ],
)
def test_a_damaged_run_hides_no_other(runs, caplog, content):
    (root() / "aa22/run.json").write_text(content)
    assert [run["run_id"] for run in mnistlab.list_runs(sort="accuracy")] == ["aa11", "bb33"]
    assert "aa22" in caplog.text


def test_ways_to_name_a_run(runs):
    assert {find_run(run).path.name for run in ("latest", "bb33", "b", "last", "runs/bb33")} == {"bb33"}
    for run, reason in (("aa", "fits 2 runs"), ("cc", "no run 'cc'")):
        with pytest.raises(InputError, match=reason):
            find_run(run)

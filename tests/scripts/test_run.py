"""A script runs as it would under python, and leaves an ordinary run."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import mnistlab
from tests.runs import OLD_CPU, receipt_in, store
from tests.scripts.conftest import STEP, furnish


def receipt(result):
    return receipt_in(result["run_dir"])


def test_the_record(first):
    folder, result = first
    record, run = receipt(result), Path(result["run_dir"])
    assert (result["guarantee"], result["steps"], len(set(record["digests"]))) == ("portable", 12, 2)
    assert record["config"]["script"] == {"file": "my-train.py", "args": ["--lr", "0.02"]}
    assert sorted(path.name for path in (run / "source").iterdir()) == [*record["sources"]]
    assert [*record["sources"]] == ["my-train.py", "network.py"]
    assert ([*record["inputs"]], record["outputs"]) == (["data/"], ["log.txt", "other.txt", "out"])
    printed = [
        float(line.split()[1]) for line in (run / "output.txt").read_text().splitlines() if "loss" in line
    ]
    client = store(folder)
    assert [
        each.value for each in client.get_metric_history(result["mlflow_run_id"], "batch_loss")
    ] == printed
    shown = client.get_run(result["mlflow_run_id"])
    assert (shown.info.status, shown.data.metrics["val/loss_1"]) == ("FINISHED", printed[-1])
    assert shown.data.tags["mnistlab.dataset_digest"] == result["dataset_digest"]


@pytest.mark.extended
def test_one_fingerprint_on_another_cpu_and_another_for_another_seed(first, cli):
    furnish(cli.folder)
    words = "my-train.py", "--lr", "0.02"
    again = cli.run_json("--no-track", "--threads", "3", *words, env=OLD_CPU)
    assert again["fingerprint"] == first[1]["fingerprint"]
    other = mnistlab.run(*words, "--out", "elsewhere", seed=1, track=False)
    assert other.fingerprint != again["fingerprint"]
    assert other.metrics["test_accuracy"] == 0.75
    (comparison,) = mnistlab.compare(again["run_id"], other.run_id)
    assert comparison.causes[:2] == [
        "config: seed 0 -> 1",
        "arguments: my-train.py --lr 0.02 -> my-train.py --lr 0.02 --out elsewhere",
    ]


@pytest.mark.extended
def test_workers_are_portable_and_watched_however_they_start(cli):
    furnish(cli.folder)
    forked = cli.run_json("--no-track", "my-train.py", "--start", "fork", "--out", "a")
    spawned = cli.run_json("--no-track", "my-train.py", "--start", "spawn", "--out", "b", env=OLD_CPU)
    assert forked["fingerprint"] == spawned["fingerprint"]
    assert [*receipt(forked)["inputs"]] == [*receipt(spawned)["inputs"]] == ["data/"]


EVERY_PROCESS_IMPORTS_THIS = """
import multiprocessing, random, sys
import numpy as np
NOISE = torch.randn(64, 3).sin()
open(sys.argv[1], "a").write("imported")

def noisy(rows):
    return NOISE[rows]

def draw(queue):
    queue.put((random.random(), np.random.default_rng().random()))

if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[2])
    for x in torch.utils.data.DataLoader(range(64), 32, collate_fn=noisy, num_workers=1):
        assert x.tolist() in NOISE.view(2, 32, 3).tolist()
    queue = multiprocessing.Queue()
    first, second = [multiprocessing.Process(target=draw, args=[queue]).start() or queue.get() for _ in "ab"]
    assert len({*first, *second}) == 4
    model.weight.data *= sum(first + second)
    step()
"""


@pytest.mark.extended
def test_a_fork_server_is_seeded_portable_and_redirected(cli, script, tmp_path_factory):
    script(EVERY_PROCESS_IMPORTS_THIS)
    log = tmp_path_factory.mktemp("outside") / "log"
    runs = [cli.run_json("--no-track", "s.py", log, way) for way in ("fork", "forkserver")]
    assert runs[0]["fingerprint"] == runs[1]["fingerprint"]
    before = log.read_text()
    assert (mnistlab.verify().verdict, log.read_text()) == ("reproduced", before)


@pytest.mark.parametrize("by", ["command", "function"])
@pytest.mark.extended
def test_a_file_that_it_leaves_open_is_written(cli, script, by):
    script("cycle = [open('log', 'w')]; cycle.append(cycle); cycle[0].write('kept'); step()")
    if by == "command":
        assert "leaked" not in cli("run", "--no-track", "s.py").stderr
    else:
        mnistlab.run("s.py", track=False)
    assert Path("log").read_text() == "kept"


def test_its_own_seed_wins(cli, script):
    script("step()", "import torch; torch.manual_seed(5)" + STEP)
    assert len({cli.run_json("--no-track", "--seed", seed, "s.py")["fingerprint"] for seed in (1, 2)}) == 1


@pytest.mark.parametrize("ending", ["sys.exit(7)", "sys.exit('no good')", "[][0]", "raise KeyboardInterrupt"])
def test_status_and_output_are_pythons(cli, script, ending):
    shows = "print(__name__, __file__, sys.argv, sys.path[0], input()); atexit.register(print, 'last')"
    script(f"import atexit, sys\n{shows}\n{ending}\n", prelude="")
    plain, ours = (
        subprocess.run(
            [sys.executable, *words, "s.py", "-h", "--json"], input="a", capture_output=True, text=True
        )
        for words in ([], ["-m", "mnistlab", "run", "--no-track"])
    )
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout)
    assert ours.stderr.startswith(plain.stderr)
    assert mnistlab.list_runs()[0]["status"] == ("killed" if "Keyboard" in ending else "failed")
    assert "script's own business" in cli("resume", status=2).stderr


@pytest.mark.parametrize("is_handled", [True, False])
def test_signals_reach_the_script(cli, script, is_handled):
    handler = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))" * is_handled
    script(f"import signal, sys, time\n{handler}\nprint('ready', flush=True)\ntime.sleep(60)", prelude="")
    process = cli.start("run", "--no-track", "s.py")
    assert process.stdout.readline() == "ready\n"
    os.kill(process.pid, signal.SIGTERM)
    process.communicate()
    assert process.returncode == (9 if is_handled else -signal.SIGTERM)
    assert mnistlab.list_runs()[0]["status"] == ("failed" if is_handled else "killed")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("torch.linalg.svd(model.weight); step()", "_linalg_svd in s.py, line 8"),
        ("model = torch.compile(model, backend='aot_eager'); step()", "torch.compile in s.py, line 8"),
        (
            "import threading; threading.Thread(target=lambda: torch.ones(3).lgamma()).start(); step()",
            "lgamma",
        ),
        (
            "next(iter(torch.utils.data.DataLoader([1.0], num_workers=1, collate_fn=lambda x: "
            "torch.tensor(x).digamma(), multiprocessing_context='fork'))); step()",
            "digamma in s.py, line 8, in another process",
        ),
    ],
)
@pytest.mark.extended
def test_what_is_not_portable_still_runs_and_says_so(cli, script, text, reason):
    script(text + "; step()", prelude=STEP)
    result = cli.run_json("--no-track", "s.py")
    assert (result["guarantee"], result["steps"]) == ("same-setup", 2)
    assert result["native_because"].startswith(reason)


def test_a_script_that_trains_nothing_is_not_reproduced(cli, script):
    script("x = torch.ones(2, requires_grad=True)\nfor _ in range(3): x.sum().backward()", "import torch\n")
    assert cli.run_json("--no-track", "s.py")["guarantee"] == "none"
    assert "trained nothing" in cli.json("verify-repro", status=2)["message"]


def test_updates_by_hand_are_steps_and_an_average_is_in_the_fingerprint(cli, script):
    script(
        """
import copy, sys, torch
def main():
    model = torch.nn.Linear(3, 1)
    average = copy.deepcopy(model)
    for _ in range(4):
        model(torch.randn(2, 3)).sum().backward()
        model.weight.data -= 0.1 * model.weight.grad
        average.weight.data.lerp_(model.weight.data, float(sys.argv[1]))
main()
""",
        prelude="",
    )
    a, b = (cli.run_json("--no-track", "s.py", share) for share in (0.1, 0.2))
    assert a["steps"] == 4
    assert receipt(a)["digests"] == receipt(b)["digests"]
    assert a["fingerprint"] != b["fingerprint"]


def test_mistakes(cli, project):
    assert "there is no file" in cli("run", "absent.py", status=2).stderr
    assert "not a Python script" in cli("run", "log.txt", status=2).stderr
    assert "mnistlab run my-train.py" in cli("train", "my-train.py", "mnist-mini", status=2).stderr
    for function in (mnistlab.evaluate, mnistlab.load_model, mnistlab.report):
        with pytest.raises(mnistlab.InputError, match="holds no model"):
            function(project["run_id"])
    with pytest.raises(mnistlab.InputError, match="the metric a is 'x'"):
        mnistlab.log(a="x")

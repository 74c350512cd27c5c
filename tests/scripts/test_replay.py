"""Checking a script's run: what a replay sees and leaves alone, and what a failed check names."""

import json
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

import mnistlab
from tests.conftest import Cli
from tests.runs import receipt_in
from tests.scripts.conftest import STEP, needs_linux, restrict_system

pytestmark = pytest.mark.extended


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {p: p.read_bytes() for p in files if not p.relative_to(folder).parts[0].startswith(("runs", "ml"))}


def test_a_replay_neither_finds_nor_touches_what_the_run_wrote(cli, project):
    Path("network.py").write_text("WIDTH = 3\n")
    before = contents(cli.folder)
    result = cli.json("verify-repro")
    assert (result["verdict"], result["recomputed_accuracy"]) == ("reproduced", 0.75)
    assert contents(cli.folder) == before
    (row,) = mnistlab.list_runs()
    assert (row["model"], row["verdict"], row["test_accuracy"]) == ("my-train.py", "reproduced", 0.75)


def test_files_outside_the_working_folder(cli, script, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "scale.txt").write_text("2")
    script(
        f"""
import os, pathlib, shutil, sqlite3
out = pathlib.Path({str(outside)!r})
model.weight.data *= len(os.listdir(out)) * int(open(os.path.relpath(out / "scale.txt")).read())
shutil.rmtree(out / "logs", ignore_errors=True)
shutil.rmtree("scratch", ignore_errors=True)
os.makedirs(out / "logs" / "a")
step()
torch.save(os.getpid(), out / "model.pt")
assert torch.load(out / "model.pt") == os.getpid() and sorted(out.rglob("*.pt")) == [out / "model.pt"]
shutil.copy(out / "model.pt", out / "logs" / "a")
sqlite3.connect(out / "results.db").execute("create table results (loss)")
"""
    )
    cli.run_json("--no-track", "s.py")
    (cli.folder / "scratch").mkdir()
    (cli.folder / "scratch" / "made later.txt").write_text("keep")
    before = contents(outside), contents(cli.folder)
    assert mnistlab.verify().verdict == "reproduced"
    assert (contents(outside), contents(cli.folder)) == before


@needs_linux
def test_a_replay_cannot_delete_through_an_open_folder(cli, script):
    script("""
import contextlib, os
step()
with contextlib.suppress(FileNotFoundError):
    os.unlink("precious", dir_fd=os.open("kept", os.O_RDONLY))
""")
    Path("kept").mkdir()
    cli.run_json("--no-track", "s.py")
    Path("kept/precious").touch()
    without_sandbox = Cli(cli.folder, restrict_system("namespaces", "landlock", "monitor"))
    assert "precious" in without_sandbox.json("verify-repro", status=2)["message"]
    assert Path("kept/precious").exists()


def test_changed_data_is_named(cli, project):
    np.save("data/7.npy", np.zeros(5, np.float32))
    result = mnistlab.verify()
    assert (result.verdict, result.first_divergence.stage) == ("diverged", "data")
    assert 1 <= result.first_divergence.step <= 6
    assert result.causes == ["data: data/ has other content"]
    shutil.rmtree("data")
    assert "its data is missing: data/" in mnistlab.verify().message


def test_a_baseline_names_arguments_and_code(cli, project):
    shutil.copy(Path("runs", project["run_id"], "receipt.json"), "baseline.json")
    words = "verify-repro", "--against", "baseline.json", "--json", "--", "my-train.py", "--lr"
    assert json.loads(cli(*words, "0.02").stdout)["verdict"] == "reproduced"
    result = json.loads(cli(*words, "0.03", status=1).stdout)
    assert (result["first_divergence"]["step"], result["first_divergence"]["stage"]) == (1, "update")
    assert result["causes"] == ["arguments: my-train.py --lr 0.02 -> my-train.py --lr 0.03"]
    with pytest.raises(mnistlab.InputError, match="name the script"):
        mnistlab.verify(against="baseline.json")
    Path("network.py").write_text("WIDTH = 3\n")
    assert mnistlab.verify(against="baseline.json", trust_code=True).causes == [
        "code: network.py is not the same"
    ]


def test_a_forged_metric_and_another_library(cli, project):
    text = Path("runs", project["run_id"], "receipt.json").read_text()
    Path("forged.json").write_text(text.replace('"test_accuracy": 0.75', '"test_accuracy": 0.99'))
    assert "--trust-code" in mnistlab.verify(run="forged.json").message
    result = mnistlab.verify(run="forged.json", trust_code=True)
    assert (result.verdict, result.first_divergence.stage) == ("diverged", "metrics")
    record = json.loads(text)
    record["environment"]["libraries"]["torch"] = "2.0.0"
    record["digests"][0] = "0" * 16 + record["digests"][0][16:]
    Path("older.json").write_text(json.dumps(record))
    result = mnistlab.verify(run="older.json", trust_code=True)
    assert (result.verdict, result.first_divergence.step) == ("cannot-check", 1)
    assert result.causes[0].startswith("libraries: torch 2.0.0 -> ")


def test_bundles_are_graded_elsewhere(cli, project, tmp_path_factory):
    grader = Cli(tmp_path_factory.mktemp("grader"))
    (handed_in := grader.folder / "handed-in").mkdir()
    assert mnistlab.bundle("latest", handed_in / "a.zip", with_data=True, anonymous=True).needs == [
        "--trust-code"
    ]
    assert mnistlab.bundle("latest", handed_in / "b.zip").needs == ["--trust-code", "--data PATH"]
    (grader.folder / "expect.yaml").write_text(
        f"dataset_digest: '{project['dataset_digest']}'\n"
        "min_accuracy: 0.7\nconfig: {trainer.max_steps: {max: 10}}"
    )
    words = "verify-repro", "--run", "handed-in", "--trust-code", "--expect", "expect.yaml"
    a, b = grader.json(*words, status=1)["checks"]
    assert (a["verdict"], a["unmet"]) == ("reproduced", ["trainer.max_steps is 12, not at most 10"])
    assert (b["verdict"], "--data PATH" in b["message"]) == ("cannot-check", True)
    assert (
        mnistlab.verify(run=handed_in / "b.zip", trust_code=True, data=cli.folder, steps=3).steps_checked == 3
    )
    assert sorted(path.name for path in grader.folder.iterdir()) == ["expect.yaml", "handed-in"]


def test_the_clock_is_suspected(cli, script):
    script("import time\nstep()\nmodel.bias.data += time.time() % 1\nstep()", prelude=STEP)
    result = mnistlab.verify("s.py")
    assert (result.first_divergence.step, result.first_divergence.stage) == (2, "forward pass")
    assert "the seed does not control" in result.causes[0]


def test_a_second_run_that_adds_to_its_results_is_reproduced(cli, script):
    script(
        """
import pathlib, sys
step()
torch.save(model, sys.argv[1])
table = pathlib.Path("results.csv")
table.write_text(table.read_text() + "another row")
print("done", file=open("log.txt", "a+"))
"""
    )
    for name in ("model.pt", "results.csv", "log.txt"):
        Path(name).write_text("from the run before")
    assert cli.json("verify-repro", "--against", "b.json", "--update", "s.py", "model.pt")["reproduced"]
    assert Path("model.pt").read_text() == Path("results.csv").read_text() == "from the run before"
    cli.run_json("--no-track", "s.py", "model.pt")
    assert mnistlab.verify().verdict == "reproduced"


def test_a_download_is_data_and_is_not_repeated(cli, script, tmp_path_factory):
    (served := tmp_path_factory.mktemp("served") / "rows.txt").write_text("3")
    handler = partial(SimpleHTTPRequestHandler, directory=served.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        script(
            f"""
import os, urllib.request
if not os.path.exists("data/rows.txt"):
    os.mkdir("data")
    urllib.request.urlretrieve("http://127.0.0.1:{server.server_port}/rows.txt", "data/rows.txt")
os.mkdir("out")
model.weight.data *= int(open("data/rows.txt").read())
step()
"""
        )
        record = receipt_in(cli.run_json("--no-track", "s.py")["run_dir"])
    assert ([*record["inputs"]], record["outputs"]) == (["data/rows.txt"], ["out"])
    assert mnistlab.verify().verdict == "reproduced"

import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import mnistlab
from mnistlab.errors import Interrupted
from mnistlab.training import checkpoints
from tests.runs import (
    GATE_STEP,
    GATED,
    GATED_SOURCE,
    STEPS_PER_EPOCH,
    UNTRACKED,
    held,
    outcome,
    wait_for,
)

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_says_how_to_go_on(cli, uninterrupted, number):
    with held(cli, "train", *UNTRACKED, GATED) as process:
        process.send_signal(number)
    stderr = process.communicate()[1]
    (run,) = mnistlab.list_runs()
    assert process.returncode == 128 + number
    assert run["status"] == "killed"
    assert f"saved at step {GATE_STEP}" in stderr
    assert f"mnistlab resume {run['run_id']}" in stderr
    assert checkpoints.newest(Path(run["run_dir"], "checkpoints")).history.step == GATE_STEP
    assert outcome(mnistlab.resume().run_dir) == uninterrupted


def test_closing_the_terminal_saves_the_run(cli):
    Path("gated.py").write_text(GATED_SOURCE)
    Path("hold").touch()
    window, terminal = pty.openpty()
    command = [sys.executable, "-m", "mnistlab", "train", *UNTRACKED, GATED]
    process = subprocess.Popen(
        command,
        stdout=terminal,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # the suite may run under nohup
    )
    os.close(terminal)
    wait_for(Path("waiting").exists, process)
    os.close(window)
    process.send_signal(signal.SIGHUP)
    time.sleep(0.3)  # so that the bar is due to be drawn
    Path("hold").unlink()
    assert process.wait() == 128 + signal.SIGHUP
    (run,) = mnistlab.list_runs(status="killed")
    assert checkpoints.newest(Path(run["run_dir"], "checkpoints")).history.step == GATE_STEP


@pytest.mark.parametrize("nohup", [False, True])
def test_a_hang_up_is_ignored_under_nohup(cli, request, nohup):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else lambda *_: None)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    with suppress(Interrupted):
        mnistlab.train(
            *UNTRACKED, "trainer.max_steps=2", observer=lambda _: signal.raise_signal(signal.SIGHUP)
        )
    assert [run["status"] for run in mnistlab.list_runs()] == ["finished" if nohup else "killed"]


def test_a_killed_run_is_not_running_and_has_one_writer(cli, uninterrupted):
    with held(cli, "train", *UNTRACKED, GATED, "trainer.max_epochs=3") as process:
        assert [run["status"] for run in mnistlab.list_runs()] == ["running"]
        process.kill()
        process.communicate()
    assert [run["status"] for run in mnistlab.list_runs()] == ["killed"]
    with held(cli, "resume", "--json") as first:
        assert "being trained by another process" in cli("resume", "latest", status=2).stderr
    *_, epochs, logged = outcome(json.loads(first.communicate()[0])["run_dir"])
    assert epochs[:2] == uninterrupted[2]
    assert logged[: len(uninterrupted[3])] == uninterrupted[3]


def test_a_reader_that_leaves_changes_neither_the_run_nor_the_status(cli):
    for words in (["train", *UNTRACKED, "trainer.max_steps=2"], ["config", "mlp", "mnist"], ["runs"]):
        process = cli.start(*words)
        process.stdout.close()
        process.stderr.close()
        assert process.wait() == 0
    assert [run["status"] for run in mnistlab.list_runs()] == ["finished"]


def test_a_folder_that_cannot_hold_runs_is_named(cli):
    Path("runs").touch()
    with pytest.raises(mnistlab.MnistlabError, match=r"runs cannot be kept in .*\nWork in a folder"):
        mnistlab.train(*UNTRACKED)


def test_kills_at_random_moments():
    command = [sys.executable, "-m", "benchmarks.kills", "--count", "3"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "3 of 3 resumes" in result.stdout


@pytest.mark.skipif(sys.platform != "linux", reason="sets the limits of another process")
@pytest.mark.parametrize("room", [0, 100_000])
def test_a_full_disk_leaves_the_last_checkpoint_whole(cli, uninterrupted, room):
    with held(cli, "train", *UNTRACKED, GATED) as process:
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (room, room))
    stderr = process.communicate()[1]
    assert process.returncode == 3
    assert "cannot be written" in stderr and "mnistlab resume" in stderr and "Traceback" not in stderr
    (saved,) = cli.folder.glob("runs/*/checkpoints/*")
    assert checkpoints.load(saved).history.step == STEPS_PER_EPOCH
    assert outcome(mnistlab.resume().run_dir) == uninterrupted

"""The everyday commands, on whichever system this runs. It needs no pytest, and no signal that Windows lacks.

--leave writes records for another system, and --check verifies those that another has left.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from PIL import Image

import mnistlab

MODEL = """\
from torch import nn


class Net(nn.Sequential):
    def __init__(self, num_classes):
        layers = nn.Conv2d(1, 8, 3, 2), nn.GroupNorm(2, 8), nn.Mish(), nn.Flatten()
        super().__init__(*layers, nn.Linear(8 * 13 * 13, num_classes))
"""
SCRIPT = """\
import os
import numpy as np
import torch
from net import Net

if __name__ == "__main__":
    rows = torch.from_numpy(np.load(os.path.join("rows", "x.npy")))
    model = Net(2)
    optimizer = torch.optim.Adam(model.parameters())
    os.mkdir("out")
    for x in torch.utils.data.DataLoader(rows, 4, shuffle=True, num_workers=int(os.environ["WORKERS"])):
        model(x / 255).square().mean().backward()
        optimizer.step()
    torch.save(os.getpid(), os.path.join("out", "model.pt"))
"""
OWN = ("train", "net.py:Net", "écrits", "-m", "2")
KILLED = ("train", "mlp", "mnist-mini", "-m", "12", "run.track=false")


def start(*words):
    command = [sys.executable, "-m", "mnistlab", words[0], "--json", *map(str, words[1:])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return psutil.Popen(command, stdin=subprocess.DEVNULL, encoding="utf-8", errors="replace", **pipes)


def command(*words, status=0):
    output, errors = (process := start(*words)).communicate(timeout=600)
    assert process.returncode == status and "warning:" not in errors, f"{words}\n{output}\n{errors}"
    return json.loads(output)


def furnish(newline=os.linesep):
    """Git gives a Windows checkout CRLF."""
    for name, text in (("net.py", MODEL), ("script.py", SCRIPT)):
        Path(name).write_text(text, newline=newline)
    with np.load(Path(mnistlab.__file__).with_name("data") / "mnist-mini.npz") as sample:
        images, labels = sample["x_test"][:100].reshape(-1, 28, 28), sample["y_test"][:100]
    for number, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder := Path("écrits", "Odd" if label % 2 else "even")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    Path("rows").mkdir()
    np.save("rows/x.npy", images[:16, None])


def killed_and_resumed():
    process = start(*KILLED)
    while not any(
        len(list(each.glob("step-*"))) for each in set(Path("runs").glob("*/checkpoints")) - finished()
    ):
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    for member in [*process.children(recursive=True), process]:
        with suppress(psutil.NoSuchProcess):  # a launcher ends with its child
            member.kill()
    process.communicate()
    return command("resume")["fingerprint"]


def finished():
    return {each.with_name("checkpoints") for each in Path("runs").glob("*/receipt.json")}


def one_round():
    """Gives every fingerprint."""
    trained = command(*OWN)
    assert trained["mlflow_run_id"] and trained["guarantee"] == "portable"
    command("bundle", "latest", "--with-data", "-o", "own.zip")
    assert command("verify-repro", "--run", "own.zip", "--trust-code")["verdict"] == "reproduced"
    command("export", "latest", "-o", "model.onnx")
    assert len(command("predict", "model.onnx", "écrits")["predictions"]) == 100
    ran = command("run", "script.py")
    saved = Path("out/model.pt").read_bytes()
    assert ran["mlflow_run_id"] and ran["guarantee"] == "portable"
    assert command("verify-repro")["verdict"] == "reproduced" and Path("out/model.pt").read_bytes() == saved
    resumed = killed_and_resumed()
    command("sweep", "mlp", "mnist-mini", "trainer.max_steps=5", "seed=1,2", "-j", "2")
    runs = command("runs")["runs"]
    assert [each["status"] for each in runs] == ["finished"] * 5, runs
    return [trained["fingerprint"], ran["fingerprint"], resumed, *sorted(r["fingerprint"] for r in runs[:2])]


def leave(folder):
    folder.mkdir()
    for name, words in (("own", OWN), ("script", ("run", "script.py"))):
        shutil.copy(Path(command(*words)["run_dir"], "receipt.json"), folder / f"{name}.json")
        command("bundle", "latest", "--with-data", "-o", folder / f"{name}.zip")


def check(folder):
    assert command("verify-repro", "--run", folder, "--trust-code")["message"] == "4 of 4 reproduced"
    assert command("verify-repro", "--reference")["verdict"] == "reproduced"
    limited = command(
        "verify-repro", "--run", folder / "own.zip", "--trust-code", "--memory-limit", 0.1, status=2
    )
    assert "0.1 GiB of memory" in limited["message"], limited


def in_new_folder(job, *arguments, workers=0):
    with TemporaryDirectory(prefix="two words", ignore_cleanup_errors=True) as scratch, chdir(scratch):
        Path("mirrors.txt").touch()
        os.environ.update(MNISTLAB_MIRRORS="mirrors.txt", MNISTLAB_CACHE=str(Path(scratch, "cache")))
        os.environ["WORKERS"] = str(workers)
        furnish()
        return job(*arguments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    for option in ("--leave", "--check"):
        parser.add_argument(option, type=lambda text: Path(text).absolute(), metavar="FOLDER")
    given = parser.parse_args()
    os.environ.pop("MLFLOW_TRACKING_URI", None)
    expected = None
    for number in range(1, given.rounds + 1):
        began, found = time.monotonic(), in_new_folder(one_round)
        assert found == (expected := expected or found), found
        print(f"{sys.platform}: round {number} passed in {time.monotonic() - began:.0f} s", flush=True)
    for job, folder in ((check, given.check), (leave, given.leave)):
        if folder:
            in_new_folder(job, folder, workers=1)
            print(f"{sys.platform}: {job.__name__} {folder.name} passed", flush=True)

import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

from tests.conftest import Cli

STEP = """
import torch
model = torch.nn.Linear(3, 2)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step():
    model(torch.randn(5, 3)).square().mean().backward()
    optimizer.step()
"""
# An optimizer imports torch._dynamo, which takes a third of a short run. This has the same line count.
MANUAL_STEP = """
import torch
model = torch.nn.Linear(3, 2)

def step():
    model(torch.randn(5, 3)).square().mean().backward()
    model.weight.data -= 0.1 * model.weight.grad
"""


def furnish(folder):
    shutil.copy(Path(__file__).with_name("own") / "train.py", folder / "my-train.py")
    (folder / "network.py").write_text("WIDTH = 16\n")
    (folder / "data").mkdir()
    for number, row in enumerate(np.random.default_rng(0).normal(size=(120, 5)).astype(np.float32)):
        np.save(folder / "data" / f"{number}.npy", row)


@pytest.fixture(scope="session")
def first(tmp_path_factory, offline):
    """The folder of a project whose script has run once, and that run's result."""
    furnish(folder := tmp_path_factory.mktemp("project"))
    return folder, Cli(folder).run_json("my-train.py", "--lr", "0.02")


@pytest.fixture
def project(first, cli):
    """A copy of it as the working folder."""
    shutil.copytree(first[0], cli.folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("ml*"))
    return first[1]


@pytest.fixture
def script(cli):
    """Writes s.py, with a model and its `step()` at hand."""
    return lambda text, prelude=MANUAL_STEP: (cli.folder / "s.py").write_text(prelude + text)


def create_files(directory, contents):
    for name, text in contents.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def restrict_system(*features):
    """Return the prefix of a command that runs without `features`: see restricted_system.py."""
    return sys.executable, str(Path(__file__).with_name("restricted_system.py")), ",".join(features)


@cache
def has_user_namespaces():
    command = ["unshare", "--user", "--map-root-user", "--mount", "true"]
    return sys.platform == "linux" and subprocess.run(command, capture_output=True).returncode == 0


needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="tests a layer of the sandbox on Linux")
needs_view = pytest.mark.skipif(not has_user_namespaces(), reason="needs the copy-on-write view")


@contextmanager
def serve_and_count_requests():
    """Yield the URL of a server on the loopback address, and the list of the paths that were posted."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", paths
        server.shutdown()

"""A replay changes nothing, whichever layers of the sandbox the system has."""

import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.conftest import Cli
from tests.scripts.conftest import (
    MANUAL_STEP,
    create_files,
    needs_linux,
    needs_view,
    restrict_system,
    serve_and_count_requests,
)
from tests.scripts.restricted_system import NOBODY

pytestmark = needs_linux

NATIVE_WRITERS = """
import os, sqlite3, subprocess, sys
import h5py, pyarrow, pyarrow.parquet
results = os.path.join(sys.argv[1], "Library", "CloudStorage")
os.system(f"rm -rf {results}/old; chmod 600 {results}/notes.txt; touch {results}/notes.txt")
step()
with h5py.File(f"{results}/weights.h5", "w") as file:
    file["pid"] = os.getpid()
pyarrow.parquet.write_table(pyarrow.table({"pid": [os.getpid()]}), "linked/pid.parquet")
os.makedirs(".hidden", exist_ok=True)
torch.save(model.state_dict(), ".hidden/best.pt")
subprocess.run(["cp", ".hidden/best.pt", f"{results}/backup.pt"], check=True)
sqlite3.connect(f"{results}/runs.db").execute("create table results (loss)")
"""
PYTHON_WRITERS = """
import os, pathlib, shutil, sys, tempfile
results = pathlib.Path(sys.argv[1], "Library", "CloudStorage")
shutil.rmtree(results / "old")
with tempfile.NamedTemporaryFile("w") as file, tempfile.TemporaryFile(dir=results):
    step()
torch.save(model.state_dict(), results / "backup.pt")
pathlib.Path("linked/pid.txt").write_text(str(os.getpid()))
pathlib.Path.home().joinpath(".project.txt").write_text(str(os.getpid()))
"""


def read_tree(root):
    """Return the content, mode and time of each file, apart from the verdict and the key that seals it."""
    paths = [
        path for path in root.rglob("*") if path.name != "verification.json" and "state" not in path.parts
    ]
    return {
        path: path.is_file()
        and (path.read_bytes(), stat.S_IMODE(path.stat().st_mode), path.stat().st_mtime_ns)
        for path in paths
        if path.name != ".lock"
    }


@contextmanager
def record_run(script):
    """Yield a directory in which `script` has run in `project`, and whose results were edited since."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:  # which another user can reach
        root, project = Path(name), Path(name, "project")
        results = root / "Library" / "CloudStorage"
        create_files(root, {"project/s.py": MANUAL_STEP + script, "elsewhere/.keep": "", "home/.keep": ""})
        create_files(results, {"old/model.pt": "old", "notes.txt": "notes"})
        (project / "linked").symlink_to(root / "elsewhere")
        (root / "temporary-link").symlink_to(tempfile.mkdtemp(dir=root, prefix="state"))
        Cli(project).run_json("--no-track", "s.py", root, env=get_variables(root))
        create_files(results, {"old/later.pt": "later", "backup.pt": "later", "weights.h5": "later"})
        (results / "notes.txt").chmod(0o644)
        yield root


def get_variables(root):
    return {
        "HOME": str(root / "home"),
        "TMPDIR": str(root / "temporary-link"),
        "XDG_STATE_HOME": f"{root}/state",
    }


@pytest.fixture(scope="module")
def native_run(offline):
    with record_run(NATIVE_WRITERS) as root:
        yield root


@pytest.fixture(scope="module")
def python_run(offline):
    with record_run(PYTHON_WRITERS) as root:
        yield root


def verify_without(features, root, *options, status=0):
    """Return the result of a check, after asserting that it has changed no file."""
    cli, variables = Cli(root / "project", restrict_system(*features)), get_variables(root)
    if "root" in features and os.getuid() == 0:
        subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", root], check=True)
        variables["NUMBA_CACHE_DIR"] = f"{root}/state/kernels"
    before = read_tree(root)
    result = cli.json("verify-repro", *options, status=status, env=variables)
    assert read_tree(root) == before
    return result


@needs_view
@pytest.mark.parametrize("features", [(), pytest.param(("root",), marks=pytest.mark.extended)], ids=str)
def test_native_writers_are_reproduced_in_the_view(native_run, features):
    result = verify_without(features, native_run)
    assert result["verdict"] == "reproduced"
    assert (
        f"the tensors in {native_run}/Library/CloudStorage/backup.pt, .hidden/best.pt" in result["compared"]
    )


@pytest.mark.extended
@pytest.mark.parametrize("features", [("namespaces",), ("namespaces", "root")], ids=str)
def test_barrier_names_the_denied_path(native_run, features):
    result = verify_without(features, native_run, status=2)
    assert result["verdict"] == "cannot-check"
    assert f"{native_run}/Library/CloudStorage/old/later.pt" in result["message"]


@pytest.mark.extended
def test_landlock_alone_protects_the_content_of_files(native_run):
    results = native_run / "Library" / "CloudStorage"
    cli = Cli(native_run / "project", restrict_system("namespaces", "monitor"))
    result = cli.json("verify-repro", status=2, env=get_variables(native_run))
    assert f"{results}/weights.h5" in result["message"]
    assert {(results / name).read_text() for name in ("old/later.pt", "weights.h5")} == {"later"}


def test_native_writers_do_not_start_without_a_barrier(native_run):
    result = verify_without(("namespaces", "landlock", "monitor"), native_run, status=2)
    assert "--allow-side-effects" in result["message"]
    assert result["steps_checked"] == 0


@pytest.mark.extended
@pytest.mark.parametrize("features", [("namespaces",), ("namespaces", "landlock", "monitor")], ids=str)
def test_python_writers_are_reproduced_by_redirection(python_run, features):
    assert verify_without(features, python_run)["verdict"] == "reproduced"


@pytest.mark.extended
def test_unrecorded_script_needs_the_option_without_a_barrier(cli, script):
    script("step()")
    cli = Cli(cli.folder, restrict_system("namespaces", "landlock"))
    assert "--allow-side-effects" in cli("verify-repro", "s.py", status=2).stderr
    assert cli.json("verify-repro", "--allow-side-effects", "s.py")["verdict"] == "self-consistent"


@needs_view
@pytest.mark.extended
def test_view_covers_a_project_with_a_mount_point(cli, script):
    script("import os\nstep()\nos.system('rm disk/later.txt later.txt; echo > disk/log.txt')")
    Path("disk").mkdir()
    cli.run_json("--no-track", "s.py")
    Path("later.txt").touch()
    commands = 'mount -t tmpfs none disk && touch disk/later.txt && "$@" && ls disk later.txt >&2'
    cli = Cli(
        cli.folder,
        [shutil.which("unshare"), "--user", "--map-root-user", "--mount", "sh", "-c", commands, "-"],
    )
    result = cli("verify-repro")
    assert result.stdout.startswith("reproduced")
    assert result.stderr.split()[-3:] == ["later.txt", "disk:", "later.txt"]


@pytest.mark.extended
def test_replay_posts_nothing_by_default(cli, script):
    with serve_and_count_requests() as (url, paths):
        script(f"import requests\nstep()\nrequests.post('{url}/done')")
        cli.run_json("--no-track", "s.py")
        message = cli.json("verify-repro", status=2)["message"]
        assert f"a POST request to {url.removeprefix('http://')}" in message
        assert paths == ["/done"]
        assert cli.json("verify-repro", "--allow-side-effects")["verdict"] == "reproduced"

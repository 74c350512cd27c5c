import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1]


@pytest.mark.extended
def test_a_wheel_built_from_the_sdist_trains_and_verifies_outside_the_checkout(tmp_path):
    def python(*words, **options):
        return subprocess.run(
            [sys.executable, *words], cwd=tmp_path, capture_output=True, check=True, **options
        ).stdout

    python("-m", "build", "--no-isolation", "--outdir", "dist", PROJECT)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    for name in ("conf/config.yaml", "data_mirrors.txt", "data/mnist-mini.npz", "repro/reference/cnn.json"):
        assert (site / "mnistlab" / name).is_file()
    assert not (PROJECT / "mnistlab" / "conf").exists()

    # Numba cannot write beside the kernels, as in a read-only site-packages, not even as root.
    (site / "mnistlab" / "numerics" / "kernels" / "__pycache__").touch()
    env = os.environ | {
        "PYTHONPATH": str(site),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "NUMBA_CACHE_DIR": "",
    }
    assert python("-c", "import mnistlab; print(mnistlab.__file__)", env=env).decode().startswith(str(site))
    train = [sys.executable, "-m", "mnistlab", "train", "mlp", "mnist-mini", "run.track=false"]
    first, second = (
        subprocess.run(train, cwd=tmp_path, env=env, capture_output=True, check=True) for _ in range(2)
    )
    assert b"compiling kernels" in first.stderr
    assert b"compiling kernels" not in second.stderr
    assert json.loads(python("-m", "mnistlab", "verify-repro", "--json", env=env))["reproduced"]

"""The shipped receipts are the golden fingerprints. The kernels behind them are held against torch in float64
and against a scalar loop in tests/numerics."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import OLD_CPU

GOLDEN = {
    "cnn": "af33a73f8f1de53b562e05be88d6cd48d80bac4643059472796c995658dcb533",
    "mlp": "9d526c6aceddff25bbee31e3ffe13d41a3a79cd6cb6faccb3c823fb84fd890d4",
    "resnet": "af5b7f7ca3482c783918863445cf91d5f8a0d831319d5f6526826190c2bf0687",
    "vgg": "79373f009307734588746f808c96d0194628ef73b63ca0a6c7fd39dd996e202b",
    "vit": "e458841d5d8bd36de33aa6cd517285b57538f2d246c5c3e2df2bfb8c23aa10be",
}


def replayed(cli, *words, env=None):
    result = cli.json("verify-repro", "--reference", *words, env=env)
    assert result["verdict"] == "reproduced"
    assert {check["subject"]: check["fingerprint"] for check in result["checks"]} == GOLDEN
    return result["checks"]


def on_threads(cli, threads, *words, env=None):
    checks = replayed(cli, f"device.threads={threads}", *words, env=env)
    assert [(check["steps_checked"], check["replay_threads"]) for check in checks] == [
        (n, threads) for n in (200, 1000, 200, 30, 60)
    ]


@pytest.mark.parametrize(("threads", "flags"), [(1, []), (3, ["-g"])])
def test_any_thread_count_with_or_without_graph_mode(cli, threads, flags):
    on_threads(cli, threads, *flags)


@pytest.mark.extended
def test_a_cpu_without_wide_vectors_or_fma(cli):
    on_threads(cli, 2, "-g", env=OLD_CPU)


@pytest.mark.extended
def test_the_golden_bits_on_another_instruction_set():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).parents[1] / "golden", "-k", "bits_are"]
    done = subprocess.run(command, env=os.environ | OLD_CPU, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def curves_at_one(cache, *names):
    """In a process of their own."""
    script = """import sys, numpy
from mnistlab.numerics.kernels import curves
for name in sys.argv[1:]:
    print(*curves.apply(getattr(curves, name), numpy.ones(1, "f"))[0])"""
    command, env = [sys.executable, "-c", script, *names], os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    return [float(word) for word in subprocess.check_output(command, env=env).split()]


def test_kernels_that_different_processes_compiled_work_side_by_side(tmp_path):
    apart = curves_at_one(tmp_path, "exponential") + curves_at_one(tmp_path, "logarithm")
    assert curves_at_one(tmp_path, "exponential", "logarithm") == apart == pytest.approx([math.e, 0])


def test_kernels_whose_cache_files_are_cut_short_are_compiled_again(tmp_path):
    expected = curves_at_one(tmp_path, "exponential", "logarithm")
    for pattern, size in (("*exponential*.nbi", 0), ("*logarithm*.nbc", 1000)):
        (file,) = tmp_path.rglob(pattern)
        os.truncate(file, size)
    assert curves_at_one(tmp_path, "exponential", "logarithm") == expected


def has_avx2():
    from mnistlab.numerics.runtime.lanes import FEATURES

    return "+avx2" in FEATURES and "+fma" in FEATURES


@pytest.mark.extended
@pytest.mark.skipif(not has_avx2(), reason="needs AVX2")
def test_kernels_for_avx2_are_the_same_and_free_of_loose_arithmetic(cli, tmp_path):
    """Compiles afresh, because Numba keeps no LLVM code for what it loads from its cache."""
    script = Path(__file__).with_name("compiled_code.py")
    env = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma",
        "NUMBA_CACHE_DIR": str(tmp_path / "kernels"),
    }
    found = json.loads(
        subprocess.run([sys.executable, script], env=os.environ | env, capture_output=True, check=True).stdout
    )
    assert found["kernels"] >= 25
    assert found["flags"] == []
    assert found["closures"] == []  # whose symbols could clash, as in the test above
    assert set(found["float_functions"]) <= {
        "llvm.fma",
        "llvm.sqrt",
        "llvm.fabs",
        "llvm.masked.store",
        "llvm.masked.load",
        "llvm.masked.gather",
        "llvm.masked.scatter",
    }
    assert "llvm.fma" in found["float_functions"]
    on_threads(cli, 7, env=env)

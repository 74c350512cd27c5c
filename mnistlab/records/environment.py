"""What a run ran on: versions, hardware and commit. No user name, host name, path or secret."""

import os
import platform
import subprocess
from pathlib import Path

from mnistlab import __version__
from mnistlab.records.receipt import Environment

# These make torch's own kernels act as on another CPU, so they count as hardware.
SWITCHES = ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS")
BLAS_SWITCHES = ("OPENBLAS_CORETYPE", "OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS")


def environment(
    threads: int, distributions: dict[str, str], git: bool, gpu: int | None = None
) -> Environment:
    import llvmlite
    import numba
    import numpy as np
    import torch
    from llvmlite import binding

    libraries = {"mnistlab": __version__, "python": platform.python_version()}
    libraries |= {module.__name__: str(module.__version__) for module in (torch, np, numba, llvmlite)}
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": binding.get_host_cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
    }
    hardware |= {name: os.environ[name] for name in SWITCHES if name in os.environ}
    if gpu is not None and torch.cuda.is_available():
        hardware["gpu"] = torch.cuda.get_device_name(gpu)
    return Environment(
        libraries=libraries | distributions,
        hardware=hardware,
        threads=threads,
        git=_git_state() if git else None,
        numpy_setup=_describe_numpy_setup(),
    )


def _describe_numpy_setup() -> str:
    """Return NumPy's instruction sets, the variables that steer its BLAS, and the CPU count."""
    import numpy as np

    instruction_sets = np.show_config(mode="dicts")["SIMD Extensions"].get("found", [])
    variables = [f"{name}={os.environ[name]}" for name in BLAS_SWITCHES if name in os.environ]
    return ", ".join([*instruction_sets, *variables, f"{os.process_cpu_count()} CPUs"])


def _git_state() -> dict[str, str | bool] | None:
    """Of the working folder. Untracked files, such as the MLflow store, do not make it dirty."""
    if not any((folder / ".git").exists() for folder in (Path.cwd(), *Path.cwd().parents)):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        lines = subprocess.run(command, capture_output=True, check=True, timeout=10).stdout.splitlines()
    except OSError, subprocess.SubprocessError:
        return None
    return {
        "commit": lines[0].split()[-1].decode(),
        "dirty": any(not line.startswith(b"#") for line in lines),
    }

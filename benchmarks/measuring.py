"""Taking a measurement: the time and memory of whole commands, and medians of interleaved rounds."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import psutil

PROJECT = str(Path(__file__).parents[1])
Trial = Callable[[], float]


def start(command: str, folder: str = ".", output: Any = subprocess.PIPE, **environment: str) -> psutil.Popen:
    """Run `python -m COMMAND`."""
    return psutil.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": PROJECT} | environment,
        stdout=output,
        stderr=output,
        text=True,
    )


def finish(process: psutil.Popen) -> str:
    output, errors = process.communicate()
    if process.returncode:
        sys.exit(f"{' '.join(process.args)} failed\n{errors or ''}")
    return output


def run(command: str, folder: str = ".", **environment: str) -> str:
    return finish(start(command, folder, **environment))


def timed(job: Callable[..., object], *arguments: Any, **keywords: Any) -> float:
    began = time.perf_counter()
    job(*arguments, **keywords)
    return time.perf_counter() - began


def seconds(command: str, folder: str = ".", **environment: str) -> float:
    return timed(run, command, folder, **environment)


def medians(rounds: int, *trials: Trial) -> list[float]:
    """The trials take turns, so that a slow spell of the machine falls on all of them."""
    results = [[trial() for trial in trials] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*results, strict=True)]


def megabytes(process: psutil.Process, mapped_files: bool = True) -> float:
    """Resident memory of a process and its children. Only Linux can leave out mapped files."""
    total = 0
    with suppress(psutil.NoSuchProcess):
        for each in (process, *process.children(recursive=True)):
            memory = each.memory_info()
            total += memory.rss - (0 if mapped_files else getattr(memory, "shared", 0))
    return total / 1e6


def peak_megabytes(command: str, mapped_files: bool = True, **environment: str) -> float:
    with TemporaryFile() as output:  # a pipe that nobody reads would fill up
        process, peak = start(command, output=output, **environment), 0.0
        while process.poll() is None:
            peak = max(peak, megabytes(process, mapped_files))
            time.sleep(0.02)
        finish(process)
    return peak

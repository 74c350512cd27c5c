"""Passing a script's instrumentation on to each Python process that it starts, by whatever means.

PYTHONPATH leads a new interpreter to `startup/sitecustomize.py`, and other variables to the settings.
"""

import os
import re
import shlex
import sys
from collections.abc import MutableMapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from mnistlab.files import PACKAGE
from mnistlab.scripts.recording.access_log import AccessLog
from mnistlab.scripts.seeding import derive_seed

STARTUP_DIRECTORY = str(Path(__file__).with_name("startup"))
SETTINGS_VARIABLE, SEED_VARIABLE = "MNISTLAB_SCRIPT_SETTINGS", "MNISTLAB_SCRIPT_SEED"
LAUNCH_VARIABLE, PREFIX_VARIABLE = "MNISTLAB_SCRIPT_LAUNCH", "MNISTLAB_SCRIPT_PREFIX"
# For each audit event that starts a program, the indices of the command and of the environment.
LAUNCH_EVENTS = {
    "subprocess.Popen": (1, 3),
    "os.system": (0, None),
    "os.posix_spawn": (1, 2),
    "_posixsubprocess.fork_exec": (1, None),
    "_winapi.CreateProcess": (1, None),
}
DOWNLOADER = re.compile(r"\b(wget|curl|gdown|kaggle|aws|gsutil|rclone|git clone|dvc|hf download)\b")


def is_multiprocessing_child() -> bool:
    return any("from multiprocessing." in argument for argument in sys.orig_argv)


def is_mnistlab_process() -> bool:
    """Such a command or worker sets up its own arithmetic."""
    names = [Path(argument).name for argument in sys.orig_argv[1:4]]
    return any(name == "mnistlab" or name.startswith("from mnistlab.processes ") for name in names)


def get_child_seed() -> int:
    """Workers of `multiprocessing` and the ranks of one job share their parent's seed, as after a fork.

    Any other process gets a seed of its own, as it would draw numbers of its own under `python`.
    """
    seed = int(os.environ[SEED_VARIABLE])
    if is_multiprocessing_child() or "LOCAL_RANK" in os.environ:
        return seed
    return derive_seed(f"{seed}/launch {os.environ[LAUNCH_VARIABLE]}", bits=32)


def _add_variables(environment: MutableMapping[str, str], variables: dict[str, str]) -> None:
    entries = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry]
    if entries[:1] != [STARTUP_DIRECTORY]:
        is_installed = PACKAGE.parent.name == "site-packages"  # or else it may be found through sys.path
        environment["PYTHONPATH"] = os.pathsep.join(
            dict.fromkeys([STARTUP_DIRECTORY, *entries, *[str(PACKAGE.parent)] * (not is_installed)])
        )
    environment.update(variables)


def propagate_instrumentation(settings_path: Path, seed: int, log: AccessLog) -> None:
    """Set the variables before each launch, as the script may have replaced them, and note the command."""
    variables = {SETTINGS_VARIABLE: str(settings_path), SEED_VARIABLE: str(seed), PREFIX_VARIABLE: sys.prefix}
    variables[LAUNCH_VARIABLE], launch_numbers = "0", count(1)

    launch_events = LAUNCH_EVENTS  # the hook outlives this module's globals

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in launch_events or log.is_suspended:
            return
        command_index, environment_index = LAUNCH_EVENTS[event]
        is_explicit = event in ("subprocess.Popen", "os.system")  # the others may follow one of these
        if is_explicit and log.classifier.find_direct_caller(sys._getframe(1)):
            command = _format_command(arguments[command_index])
            if not _is_library_probe():
                log.add_note("command", command)
                variables[LAUNCH_VARIABLE] = str(next(launch_numbers))
            if DOWNLOADER.search(command):
                log.add_note("phase", "network")
        _add_variables(os.environ, variables)
        if environment_index and isinstance(environment := arguments[environment_index], dict):
            _add_variables(environment, variables)

    _add_variables(os.environ, variables)
    sys.addaudithook(on_event)


def _is_library_probe() -> bool:
    """Return whether the standard library starts the program for itself, as `platform` starts `uname`."""
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("subprocess", "os"):
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("platform", "ctypes.util", "uuid")


def _format_command(command: Any) -> str:
    with suppress(TypeError):
        return os.fsdecode(command)
    return shlex.join(map(os.fsdecode, command))

"""Installing the hooks in each process of a script. A child process imports torch only if the script does."""

import atexit
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from mnistlab.scripts import seeding, subprocess_init
from mnistlab.scripts.patching import Wrapper, run_after_import, wrap_function
from mnistlab.scripts.recording.access_log import AccessLog, LogSettings
from mnistlab.scripts.recording.file_audit import FileAudit
from mnistlab.scripts.recording.host_inputs import record_cpu_counts, record_environment_reads
from mnistlab.scripts.recording.syscall_monitor import allow_monitor
from mnistlab.scripts.sandbox.redirection import Redirection
from mnistlab.scripts.sandbox.services import isolate_services, name_mlflow_runs_independently

if TYPE_CHECKING:
    from mnistlab.scripts.torch_instrumentation import TorchInstrumentation


@dataclass(frozen=True)
class ReplaySettings:
    redirection: Redirection | None  # if there is no copy-on-write view
    cpu_counts: Mapping[str, int] = field(default_factory=dict)
    allow_side_effects: bool = False


@dataclass(frozen=True)
class ProcessSettings:
    """What all processes of a script share."""

    log: LogSettings
    monitor_id: int | None  # the process id of the system call monitor, if it runs
    has_script_context: bool = True  # False in the replay of a receipt of format 2
    replay: ReplaySettings | None = None


def instrument_process(settings: ProcessSettings, seed: int) -> AccessLog:
    """Install every hook but torch's, and return this process's view of the log."""
    log, replay = AccessLog(settings.log), settings.replay
    settings_path = settings.log.directory / "settings.pickle"
    if not settings_path.exists():
        settings_path.write_bytes(pickle.dumps(settings))
    seeding.Seeder(seed)
    seeding.sort_directory_listings()
    project_prefix = log.classifier.project_prefix
    if replay:
        isolate_services(log, settings.log.directory, replay.allow_side_effects)
    if replay and replay.redirection:
        replay.redirection.install(log)
        project_prefix = replay.redirection.to_redirected_path(project_prefix)
    FileAudit(log, is_monitored=settings.monitor_id is not None)
    record_environment_reads(log)
    record_cpu_counts(log, replay.cpu_counts if replay else {})
    if settings.has_script_context:
        seeding.hash_paths_relative_to(project_prefix)
        run_after_import("mlflow.utils.name_utils", name_mlflow_runs_independently)
    run_after_import("numpy", lambda _: _monitor_numpy(log))
    run_after_import("hydra._internal.utils", _patch_hydra)
    subprocess_init.propagate_instrumentation(settings_path, seed, log)
    if (monitor_id := settings.monitor_id) is not None:
        allow_monitor(monitor_id)
        os.register_at_fork(after_in_child=lambda: allow_monitor(monitor_id))
    return log


def instrument_torch(
    settings: ProcessSettings, log: AccessLog, threads: int, is_child: bool
) -> TorchInstrumentation:
    from mnistlab.scripts.torch_instrumentation import TorchInstrumentation

    return TorchInstrumentation(
        threads, lambda reason: log.add_note("fallback", reason), is_child, settings.has_script_context
    )


def instrument_child_process() -> None:
    """Called by `startup/sitecustomize.py`."""
    settings_path = Path(os.environ[subprocess_init.SETTINGS_VARIABLE])
    has_run_ended = not settings_path.is_file()
    if has_run_ended or subprocess_init.is_mnistlab_process():
        return
    settings: ProcessSettings = pickle.loads(settings_path.read_bytes())
    if not (settings.has_script_context or subprocess_init.is_multiprocessing_child()):
        if settings.replay:
            isolate_services(
                AccessLog(settings.log), settings.log.directory, settings.replay.allow_side_effects
            )
        return
    log = instrument_process(settings, subprocess_init.get_child_seed())
    run_after_import("torch", lambda _: atexit.register(instrument_torch(settings, log, 1, True).close))


def _monitor_numpy(log: AccessLog) -> None:
    from mnistlab.numerics.numpy_monitor import start_monitoring_numpy

    start_monitoring_numpy(
        log.classifier.is_user_frame, lambda reason: log.add_note("host dependence", reason)
    )


def _patch_hydra(module: ModuleType) -> None:
    """Hydra 1.3 gives argparse a help text that is not a string, which Python 3.14 rejects."""
    import argparse

    def check_help(original: Wrapper, parser: Any, action: argparse.Action) -> None:
        if type(action.help).__name__ != "LazyCompletionHelp":
            original(parser, action)

    wrap_function(argparse._ActionsContainer, "_check_help", check_help)

"""Putting a replay's process into the strongest sandbox available. Each layer is tried, not assumed."""

import os
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from platformdirs import user_cache_path

from mnistlab.files import PACKAGE
from mnistlab.records.receipt import ScriptContext
from mnistlab.scripts.path_classifier import CACHE_VARIABLES, PathClassifier
from mnistlab.scripts.sandbox.barrier import apply_write_barrier
from mnistlab.scripts.sandbox.redirection import Redirection
from mnistlab.scripts.sandbox.staging import View

# Stages the files, and returns the directories that the script will use.
StageFiles = Callable[[View, PathClassifier], list[str]]


@dataclass(frozen=True)
class Sandbox:
    classifier: PathClassifier
    redirection: Redirection | None = None  # None in a copy-on-write view
    has_barrier: bool = True
    writable_directories: list[str] = field(default_factory=list)

    def to_visible_path(self, name: str) -> str:
        """Return the path at which native code finds the file that a receipt calls `name`."""
        path = self.classifier.to_path(name)
        return self.redirection.to_redirected_path(path) if self.redirection else path


def _list_kernel_caches() -> list[str]:
    """Compiled kernels are mnistlab's own, and a replay would otherwise compile them every time."""
    directory = Path(os.environ.get("NUMBA_CACHE_DIR") or PACKAGE / "numerics")
    if directory.is_dir() and not os.access(directory, os.W_OK):
        directory = user_cache_path("numba", appauthor=False)  # where Numba then turns
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return []
    return [str(directory.resolve())]


def enter_sandbox(
    scratch_directory: Path, real_directory: str, context: ScriptContext, stage_files: StageFiles
) -> Sandbox:
    """The script starts in `real_directory`, under the path that `context` has for it, if any.

    `scratch_directory / "own"` stays writable. On Linux this may return in a child process.
    """
    own_directory, recorded_directory = scratch_directory / "own", context.working_directory
    if sys.platform == "linux" and (
        sandbox := _fork_into_view(scratch_directory, real_directory, context, stage_files)
    ):
        return sandbox
    (directory := scratch_directory / "redirection").mkdir()
    (temporary_directory := own_directory / "temporary").mkdir()
    writable_directories = [str(own_directory), *_list_kernel_caches()]
    classifier = PathClassifier(real_directory, [own_directory], context.project_root)
    aliases = {recorded_directory: real_directory} if recorded_directory else {}
    redirection = Redirection(directory, writable_directories, aliases)
    redirection.materialize_directory(real_directory)
    stage_files(redirection, classifier)
    os.environ["TMPDIR"] = tempfile.tempdir = str(temporary_directory)
    os.chdir(redirection.to_redirected_path(real_directory))
    writable_directories = [*writable_directories, str(directory)]
    has_barrier = apply_write_barrier(writable_directories, scratch_directory / "probe")
    return Sandbox(classifier, redirection, has_barrier, writable_directories)


def _fork_into_view(
    scratch_directory: Path, real_directory: str, context: ScriptContext, stage_files: StageFiles
) -> Sandbox | None:
    """Return in a child that is in the view, or with None in this process if there is no view.

    A namespace can be entered only by a process with one thread, and cannot be left if a later step fails.
    """
    from mnistlab.scripts.sandbox.overlay import OverlayView

    reader, writer = os.pipe()
    if process_id := os.fork():
        os.close(writer)
        with open(reader, "rb", buffering=0) as pipe:
            is_in_view = pipe.read(1)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1])
        if not is_in_view:
            return None
        if exit_code == -signal.SIGKILL:  # which the caller takes for a lack of memory
            signal.raise_signal(signal.SIGKILL)
        os._exit(exit_code % 256)
    try:
        own_directory = scratch_directory / "own"
        view = OverlayView(
            scratch_directory / "view", real_directory, context.working_directory or real_directory
        )
        classifier = PathClassifier(view.working_directory, [own_directory], context.project_root)
        used_directories = stage_files(view, classifier)
        used_directories += [str(Path.home()), tempfile.gettempdir(), "/tmp", "/var/tmp"]
        used_directories += [
            os.path.abspath(os.environ[name]) for name in CACHE_VARIABLES if name in os.environ
        ]
        view.enter(used_directories, [str(own_directory), *_list_kernel_caches()])
    except Exception:  # an error in the record is raised again by the next layer
        os._exit(1)
    os.write(writer, b"1")
    os.close(writer)
    os.close(reader)
    return Sandbox(classifier)

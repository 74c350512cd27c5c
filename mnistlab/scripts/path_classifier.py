"""Classifying a path as installed software, a cache or the user's own, and naming it in a receipt."""

import os
import re
import site
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from mnistlab.files import PACKAGE

SYSTEM_DIRECTORIES = (
    *("/proc", "/sys", "/dev", "/run", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/var/cache"),
    *(f"{root}/{name}" for root in ("/usr", "/usr/local") for name in ("bin", "lib", "lib64", "libexec")),
    *("/usr/share", "/usr/local/share", "/System", "/Library", "/nix/store"),
)
# Inside system directories, these hold data.
DATA_DIRECTORIES = ("/dev/shm/", "/run/media/", "/usr/share/datasets/", "/usr/share/dict/")
SHARED_MEMORY = re.compile(r"/dev/shm/(sem\.|torch_|psm_|pym-|__KMP|joblib|nccl|cuda)")
IGNORED = re.compile(
    rf"__pycache__|(site|dist)-packages|torchinductor_|pymp-|[\\/]\.git([\\/]|$)|[\\/]mlflow\.db[^\\/]*$"
    rf"|[\\/](site|user)customize\.py$|{SHARED_MEMORY.pattern}"
)
# Outside the project, these belong to an installation, wherever that is.
RUNTIME_FILE = re.compile(r"\.so(\.\d+)*$|/openssl\.cnf$|/(zoneinfo|gconv|fonts|terminfo)/|/ssl/cert")
INSTALLED_VARIABLES = ("NUMBA_CACHE_DIR", "MNISTLAB_CACHE", "WINDIR")
CACHE_VARIABLES = (
    *("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TORCH_HOME", "MPLCONFIGDIR"),
    *("XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"),
)
CACHE_ANYWHERE = re.compile(r"[\\/](models--[^\\/]+|mlruns|wandb)([\\/]|$)")
# Relative to the home directory. macOS mounts Dropbox and iCloud below Library.
CACHE_IN_HOME = re.compile(
    r"(\.[^\\/]+|Library(?!.(CloudStorage|Mobile Documents))|AppData(?!.Local.Temp))([\\/]|$)"
)
PROJECT_MARKERS = (".git", ".project-root", "pyproject.toml", "setup.py")
STANDARD_LIBRARY = os.path.dirname(os.__file__)


def to_prefix(directory: str | Path) -> str:
    """Return the absolute path of `directory` with a trailing separator."""
    return os.path.join(os.path.abspath(directory), "")


def iterate_parents(path: str) -> Iterator[str]:
    """Yield the ancestors of the absolute `path`, innermost first."""
    while path != (parent := os.path.dirname(path)):
        yield (path := parent)


def _read_directories(variables: Iterable[str]) -> list[str]:
    values = (value for name in variables for value in os.environ.get(name, "").split(os.pathsep))
    return [os.path.expanduser(value) for value in values if value]


class PathClassifier:
    def __init__(
        self,
        working_directory: str | Path,
        excluded_directories: Iterable[Path] = (),
        project_root: str | None = None,
    ) -> None:
        """`excluded_directories` are those that mnistlab itself writes to during the run.

        `project_root` is a name relative to `working_directory`. By default it is found by its markers.
        """
        self.working_directory = os.path.abspath(working_directory)
        self._home_prefix = to_prefix(Path.home())
        self.project_prefix = to_prefix(
            self.to_path(project_root) if project_root else self._find_project_root()
        )
        installed = [sys.prefix, sys.base_prefix, STANDARD_LIBRARY, site.getusersitepackages()]
        installed += [*site.getsitepackages(), *_read_directories(INSTALLED_VARIABLES)]
        search_paths = map(to_prefix, _read_directories(("PATH", "LD_LIBRARY_PATH")))
        installed += [path for path in search_paths if not path.startswith(self.project_prefix)]
        installed += [*map(os.path.realpath, installed)]
        self._installed_prefixes = (
            *self._to_prefixes(
                [*SYSTEM_DIRECTORIES, *(path for path in installed if to_prefix(path) != "/usr/")]
            ),
            *map(to_prefix, (PACKAGE, *excluded_directories)),
        )
        self._excluded_prefixes = tuple(map(to_prefix, excluded_directories))
        self._cache_prefixes = self._to_prefixes(_read_directories(CACHE_VARIABLES))
        self._user_files: dict[str, bool] = {}
        self.add_target_installations()

    def _to_prefixes(self, directories: Iterable[str]) -> tuple[str, ...]:
        """Convert `directories` to prefixes, without those that contain the working directory."""
        inner_prefix = to_prefix(self.working_directory)
        return tuple(prefix for prefix in map(to_prefix, directories) if not inner_prefix.startswith(prefix))

    def _find_project_root(self) -> str:
        for directory in (self.working_directory, *iterate_parents(self.working_directory)):
            if self._home_prefix.startswith(to_prefix(directory)):
                break
            if any(os.path.exists(os.path.join(directory, marker)) for marker in PROJECT_MARKERS):
                return directory
        return self.working_directory

    def add_target_installations(self) -> None:
        """Classify as installed what `pip install --target` put into a directory on `sys.path`."""
        for directory in map(os.path.abspath, sys.path):
            for installer in () if self.is_ignored(directory) else Path(directory).glob("*-info/INSTALLER"):
                record = installer.with_name("RECORD")
                lines = record.read_text("utf-8", "replace").splitlines() if record.is_file() else []
                names = {re.split("[/,]", line)[0] for line in lines} - {"", ".."}
                self._installed_prefixes += tuple(to_prefix(Path(directory, name)) for name in names)

    def is_ignored(self, path: str) -> bool:
        """Return whether `path` belongs to Python, a library, the system, git or mnistlab."""
        prefix = path + os.sep
        if prefix.startswith(DATA_DIRECTORIES) and not prefix.startswith(self._excluded_prefixes):
            return bool(IGNORED.search(path))
        if prefix.startswith(self._installed_prefixes) or IGNORED.search(path):
            return True
        return not path.startswith(self.project_prefix) and bool(RUNTIME_FILE.search(path))

    def is_cache(self, path: str) -> bool:
        """Return whether `path` is among a library's settings, downloads or tracking stores."""
        is_in_project = path.startswith(self.project_prefix)
        if (path + os.sep).startswith(self._cache_prefixes):
            return True
        if CACHE_ANYWHERE.search(path, len(self.project_prefix) - 1 if is_in_project else 0):
            return True
        match = path.startswith(self._home_prefix) and CACHE_IN_HOME.match(path, len(self._home_prefix))
        return bool(match and not self.project_prefix.startswith(path[: match.end()]))

    def is_user_path(self, path: str) -> bool:
        return not (self.is_ignored(path) or self.is_cache(path))

    def is_user_frame(self, frame: FrameType) -> bool:
        """Return whether `frame` executes the user's own code."""
        file = frame.f_code.co_filename
        if file not in self._user_files:
            self._user_files[file] = not file.startswith("<") and not self.is_ignored(os.path.abspath(file))
        return self._user_files[file]

    def find_user_frame(self, frame: FrameType | None) -> FrameType | None:
        """Return the innermost frame of the user's own code, searching outwards from `frame`."""
        while frame and not self.is_user_frame(frame):
            frame = frame.f_back
        return frame

    def find_direct_caller(self, frame: FrameType | None) -> FrameType | None:
        """Like `find_user_frame`, but only through the standard library and mnistlab."""
        while frame and not self.is_user_frame(frame):
            package = str(frame.f_globals.get("__name__")).partition(".")[0]
            is_wrapper = package in sys.stdlib_module_names or package == "mnistlab"
            if not is_wrapper or frame.f_code.co_name == "<module>":
                return None
            frame = frame.f_back
        return frame

    def to_name(self, path: str, is_relative: bool = False) -> str:
        """Return the receipt's name for `path`: with forward slashes, and relative inside the project."""
        if is_relative or (path + os.sep).startswith(self.project_prefix):
            path = os.path.relpath(path, self.working_directory)
        elif path.startswith(self._home_prefix):
            path = os.path.join("~", path.removeprefix(self._home_prefix))
        return path.replace(os.sep, "/").encode(errors="replace").decode()

    def to_path(self, name: str) -> str:
        """Return the absolute path for a name in a receipt."""
        return os.path.abspath(os.path.join(self.working_directory, os.path.expanduser(name)))


def format_call_site(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"

"""Deriving a script's source, inputs and outputs from its access log, once it has ended."""

import hashlib
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import ModuleType

from mnistlab.credentials import is_credential_file
from mnistlab.records.script import DirectoryState
from mnistlab.scripts.path_classifier import iterate_parents, to_prefix
from mnistlab.scripts.recording.access_log import MAX_CONFIG_BYTES, AccessLog, get_size, hash_file

MIN_DIRECTORY_READS = 100  # files read in one directory, from which the directory stands for them
MAX_SEARCHED_FILES = 200_000  # in the search for files that were written unobserved
MAX_RESOURCE_COUNT = 200
EMPTY_DIGEST = hashlib.sha256().hexdigest()
CONFIG_WORDS = ("conf", "cfg", "param", "setting", "option", "args", "experiment", "recipe")


def list_visible_files(directory: str) -> list[str]:
    return sorted(entry.name for entry in os.scandir(directory) if entry.is_file() and entry.name[0] != ".")


def hash_path(path: str, known_digests: Mapping[str, str | None]) -> str | None:
    """Return the digest of a file, or of a directory's files with their names. None if it is unreadable."""
    with suppress(OSError):
        if not os.path.isdir(path):
            return known_digests.get(path) or hash_file(path)
        paths = {name: os.path.join(path, name) for name in list_visible_files(path)}
        listing = [(name, hash_path(file, known_digests)) for name, file in paths.items()]
        return hashlib.sha256(repr(listing).encode()).hexdigest()
    return None


def _add_parents(paths: Iterable[str]) -> set[str]:
    paths = set(paths)
    directories = set(map(os.path.dirname, paths))
    return paths | directories | {parent for path in directories for parent in iterate_parents(path)}


class Manifest:
    """Paths are absolute, and names are those of a receipt. Build and use it with the log suspended."""

    def __init__(
        self, log: AccessLog, source_base: str, script_path: str, locations: Mapping[str, str]
    ) -> None:
        """`locations` are the `source_locations` of a record, whose modules may not be imported yet."""
        self._log, self._classifier = log, log.classifier
        self._classifier.add_target_installations()  # the script may have extended sys.path
        is_ignored = self._classifier.is_ignored
        self._reads = {
            path: digest
            for path, digest in log.reads.items()
            if (digest or path in log.downloads) and not is_ignored(path)
        }
        # A file that was opened for writing may still be as it was, such as a database that was only read.
        self._writes = {
            path
            for path in log.writes
            if not (is_ignored(path) or (self._reads.get(path) and self._reads[path] == hash_path(path, {})))
        }
        self.sources: dict[str, bytes] = {}  # by the name below `source_base`
        self.source_locations: dict[str, str] = {}
        self._source_paths = set[str]()
        self._collect_sources(to_prefix(source_base), os.path.dirname(script_path), locations)

    def to_name(self, path: str) -> str:
        return self._classifier.to_name(path, path in self._log.relative_paths)

    def _collect_sources(self, base_prefix: str, script_directory: str, locations: Mapping[str, str]) -> None:
        """A module from outside `base_prefix` is named as if it were in `script_directory`."""
        module_names = dict(_iterate_module_files(self._log))
        recorded = {self._classifier.to_path(name): base_prefix + key for key, name in locations.items()}
        for path, digest in self._reads.items():
            location = recorded.get(path, path)
            if not location.startswith(base_prefix) and path in module_names:
                location = os.path.join(script_directory, module_names[path])
            if digest and path.endswith(".py") and location.startswith(base_prefix):
                name = location.removeprefix(base_prefix).replace(os.sep, "/")
                self.sources[name] = (self._log.copy_directory / digest).read_bytes()
                self._source_paths.add(path)
                if location != path:
                    self.source_locations[name] = self.to_name(path)
        roots = {path.removesuffix(name)[:-1] for path, name in module_names.items() if path.endswith(name)}
        roots = {root for root in roots if any(path.startswith(root) for path in self._source_paths)}
        self.import_paths = sorted(map(self.to_name, roots - {script_directory}))

    def add_unobserved_accesses(self, arguments: Iterable[str], start_time: float) -> list[str]:
        """Without the monitor, guess what native code and other programs accessed. Return what they wrote.

        An unchanged file that one of `arguments` names is an input. A file below the working directory that
        has changed since `start_time` is an output.
        """
        for name in (argument.rpartition("=")[2] for argument in arguments):
            with suppress(OSError, ValueError):
                path = self._classifier.to_path(name)
                is_data = os.path.isfile(path) and not self._classifier.is_ignored(path)
                if is_data and os.path.getmtime(path) < start_time:
                    self._reads.setdefault(path, None)
        unobserved = []
        for entry in islice(self._walk_files(self._classifier.working_directory), MAX_SEARCHED_FILES):
            with suppress(OSError):
                is_new = entry.path not in self._reads and entry.stat().st_mtime >= start_time - 0.01
                if is_new and not self._log.is_written(entry.path):
                    unobserved.append(entry.path)
        self._writes.update(unobserved)
        return unobserved

    def _walk_files(self, directory: str) -> Iterator[os.DirEntry[str]]:
        with suppress(OSError):
            for entry in os.scandir(directory):
                if not self._classifier.is_user_path(entry.path):
                    continue
                if entry.is_file():
                    yield entry
                elif entry.is_dir(follow_symlinks=False) and not os.path.exists(f"{entry.path}/run.json"):
                    yield from self._walk_files(entry.path)

    def _list_data_paths(self) -> list[str]:
        return [path for path in self._reads if path not in self._source_paths]

    def compute_inputs(self, expected_names: Iterable[str]) -> dict[str, str]:
        """Return each input's digest by name. `expected_names` count whether they were read or not."""
        paths_by_directory = defaultdict(list)
        for path in self._list_data_paths():
            paths_by_directory[os.path.dirname(path)].append(path)
        changing = {self._classifier.working_directory, *map(os.path.dirname, self._writes)}
        changing.update(map(os.path.dirname, self._source_paths))
        names = {self._classifier.to_path(name): name for name in expected_names}
        for directory, paths in paths_by_directory.items():
            is_dataset = len(paths) >= MIN_DIRECTORY_READS and directory not in changing
            if directory not in names and is_dataset and os.path.isdir(directory):
                files = list_visible_files(directory)
                if 2 * len(paths) > len(files) and not any(map(is_credential_file, files)):
                    names[directory] = self.to_name(paths[0]).rpartition("/")[0] + "/"
            for path in paths:
                if directory not in names or os.path.basename(path)[0] == ".":
                    names.setdefault(path, self.to_name(path))
        digests = {name: hash_path(path, self._reads) for path, name in names.items()}
        return {name: digest for name, digest in sorted(digests.items()) if digest}

    def read_config_files(self, inputs: Mapping[str, str], recorded: Mapping[str, bool]) -> dict[str, bytes]:
        """Return the content of the inputs that are configuration, credentials or a package's resources.

        `recorded` tells for each input of a record whether it was among them.
        """
        packages = {os.path.dirname(p) for p in self._source_paths if os.path.basename(p) == "__init__.py"}
        packages -= {self._classifier.working_directory}
        configs, resources = dict[str, str](), dict[str, str]()
        for name, digest in inputs.items():
            path, copy = self._classifier.to_path(name), self._log.copy_directory / digest
            location = str(copy) if copy.is_file() else path
            if not recorded.get(name, True) or self._classifier.is_cache(path) or name.endswith("/"):
                continue
            # JSON is as often a table of labels.
            is_table = name.endswith(".json") and not any(word in name.lower() for word in CONFIG_WORDS)
            is_config = location != path and not (path in self._writes or is_table)
            if is_config or name in recorded or is_credential_file(name) or digest == EMPTY_DIGEST:
                configs[name] = location
            elif not packages.isdisjoint(iterate_parents(path)):
                resources[name] = location
        return {
            name: Path(location).read_bytes()
            for name, location in (
                configs | (resources if len(resources) <= MAX_RESOURCE_COUNT else {})
            ).items()
            if (get_size(location) or 0) <= MAX_CONFIG_BYTES and hash_path(location, {}) == inputs[name]
        }

    def is_overwritten(self, name: str) -> bool:
        return self._classifier.to_path(name) in self._writes

    def _list_kept_downloads(self) -> set[str]:
        """Downloaded data stays visible to a replay, with its siblings, or that would need the network."""
        if not self._log.downloads:
            return set()
        project = _add_parents([self._classifier.working_directory])
        directories = _add_parents(map(os.path.dirname, self._list_data_paths())) - project
        return {
            path
            for path in self._log.downloads
            if path in self._reads or os.path.dirname(path) in directories or self._classifier.is_cache(path)
        }

    def list_output_paths(self) -> list[str]:
        """Return what a replay must not find. A new directory stands for all that it contains."""
        needed = _add_parents([*map(os.path.dirname, self._reads), *self._source_paths])
        existing = set(
            filter(os.path.lexists, self._writes - needed - _add_parents(self._list_kept_downloads()))
        )
        return sorted(path for path in existing if existing.isdisjoint(iterate_parents(path)))

    def iterate_output_files(self) -> Iterator[str]:
        """Yield the files that the script wrote, outside caches."""
        for output in self.list_output_paths():
            walk = [os.path.join(root, name) for root, _, names in os.walk(output) for name in names]
            for path in sorted(walk) or [output]:
                if os.path.isfile(path) and not self._classifier.is_cache(path):
                    yield path

    def list_native_writes(self) -> list[str]:
        """Return the paths that were written without Python. SQLite's journals extend a path of its own."""
        python_writes = self._log.notes["python write"]
        return sorted(
            path
            for path in self._writes
            if path not in python_writes and path.rpartition("-")[0] not in python_writes
            if os.path.isfile(path) and not self._classifier.is_cache(path)
        )

    def uses_absolute_paths(self) -> bool:
        """Return whether the script read or listed anything in its project by an absolute path."""
        paths = {*self._list_data_paths(), *self._log.listings} - self._log.relative_paths
        return any(to_prefix(path).startswith(self._classifier.project_prefix) for path in paths)

    def get_directory_state(self) -> DirectoryState:
        log, is_ignored = self._log, self._classifier.is_ignored
        skipped = _add_parents([self._classifier.working_directory, *self._source_paths])
        skipped |= _add_parents([*self._list_kept_downloads(), *self._reads])
        states = {
            self.to_name(path): size
            for path, size in log.states.items()
            if not (path in skipped or is_ignored(path) or (size is None and log.is_written(path)))
        }
        downloads = defaultdict(list)
        for path in filter(os.path.exists, self._list_kept_downloads()):
            downloads[os.path.dirname(path)].append(os.path.basename(path) + "/" * os.path.isdir(path))
        listings = {
            self.to_name(path): sorted({*entries, *downloads[path]})
            for path, entries in log.listings.items()
            if not is_ignored(path)
        }
        return DirectoryState(states, listings)


def _iterate_module_files(log: AccessLog) -> Iterator[tuple[str, str]]:
    """Yield the path of each imported module that the log has, and its path below its root."""
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        is_module = isinstance(file, str) and name not in ("__main__", "__mp_main__")
        if is_module and (path := log.to_real_path(file)) in log.reads:
            yield path, os.path.join(*name.split("."), *["__init__"] * ("__path__" in vars(module))) + ".py"

"""Putting the files of a replay's view into the state in which the recorded run found them."""

import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from mnistlab.credentials import Redactor
from mnistlab.errors import InputError
from mnistlab.records.receipt import Receipt
from mnistlab.records.script import COPIES, DirectoryState, source_base
from mnistlab.scripts.path_classifier import PathClassifier, iterate_parents
from mnistlab.scripts.recording.access_log import DIRECTORY, MAX_CONFIG_BYTES, hash_file


class View(Protocol):
    def to_lower_path(self, path: str) -> str: ...
    def exists(self, path: str) -> bool: ...
    def hide(self, path: str) -> None: ...
    def prepare_file(self, path: str) -> Path: ...


class Stager:
    def __init__(self, view: View, classifier: PathClassifier, record: Receipt, saved: Path | None) -> None:
        """`saved` is the run directory or unpacked bundle of `record`, if there is one."""
        self._view, self._classifier, self._record, self._saved = view, classifier, record, saved
        self.changed_names: list[str] = []  # of the files and directories that were restored
        self._input_paths = {classifier.to_path(name): name for name in record.inputs}

    def stage_files(self) -> None:
        record, to_path = self._record, self._classifier.to_path
        for name in record.outputs:
            if name not in record.inputs:  # an input that was overwritten is replaced by its copy, if any
                self._view.hide(to_path(name))
        if not self._saved:
            return
        state, source_paths = DirectoryState.read(self._saved), self._get_source_paths()
        self._hide_additions(state, [*self._input_paths, *source_paths.values()])
        for path, name in self._input_paths.items():
            self._stage_input(path, name)
        for name, path in source_paths.items():
            if (copy := self._saved / "source" / name).is_file():
                self._copy_file(copy, path)
        for path, size in self._iterate_present_paths(state):
            if not (self._view.exists(path) or self._is_input(path)):
                self._create_placeholder(path, size)
        self._link_outside_inputs()  # last, so that nothing is staged through a link to a real file

    def _link_outside_inputs(self) -> None:
        """A view under the recorded path has other parent directories than the real working directory."""
        real_directory = self._view.to_lower_path(self._classifier.working_directory)
        for path, name in self._input_paths.items():
            real_path = os.path.abspath(os.path.join(real_directory, name))
            if (
                real_path != path
                and name.startswith("../")
                and os.path.exists(real_path)
                and not self._view.exists(path)
            ):
                self._view.prepare_file(path).symlink_to(real_path)

    def _get_source_paths(self) -> dict[str, str]:
        assert self._record.script
        to_path, locations = self._classifier.to_path, self._record.context.source_locations
        base = source_base(self._classifier.working_directory, to_path(self._record.script.file))
        return {name: to_path(locations.get(name, os.path.join(base, name))) for name in self._record.sources}

    def _is_input(self, path: str) -> bool:
        """A placeholder must not stand for missing data."""
        is_in_dataset = os.path.dirname(path) in self._input_paths and os.path.basename(path)[0] != "."
        return path in self._input_paths or is_in_dataset

    def _hide_additions(self, state: DirectoryState, needed_paths: Iterable[str]) -> None:
        """Hide what has appeared since the run, where the script checked or listed."""
        to_path = self._classifier.to_path
        needed = {self._classifier.working_directory, *needed_paths}
        needed.update([parent for path in needed for parent in iterate_parents(path)])
        additions = {to_path(name): name for name, size in state.states.items() if size is None}
        for name, entries in state.listings.items():
            if os.path.isdir(lower := self._view.to_lower_path(directory := to_path(name))):
                new_names = set(os.listdir(lower)) - {entry.removesuffix("/") for entry in entries}
                additions |= {os.path.join(directory, new_name): f"{name}/" for new_name in new_names}
        for path, name in additions.items():
            if path not in needed and not self._classifier.is_ignored(path) and self._view.exists(path):
                self._view.hide(path)
                if name != "./":
                    self.changed_names.append(name)

    def _iterate_present_paths(self, state: DirectoryState) -> Iterator[tuple[str, int]]:
        to_path = self._classifier.to_path
        yield from ((to_path(name), size) for name, size in state.states.items() if size is not None)
        for name, entries in state.listings.items():
            yield (directory := to_path(name)), DIRECTORY
            for entry in entries:
                path = os.path.join(directory, entry.removesuffix("/"))
                yield path, DIRECTORY if entry.endswith("/") else 0

    def _create_placeholder(self, path: str, size: int) -> None:
        """The script never read the file, so its size is enough."""
        location = self._view.prepare_file(path)
        if size == DIRECTORY:
            location.mkdir(exist_ok=True)
        else:
            location.touch()
            os.truncate(location, size)

    def _stage_input(self, path: str, name: str) -> None:
        assert self._saved
        digest, lower = self._record.inputs[name], self._view.to_lower_path(path)
        copy = self._saved / COPIES / digest
        if not copy.is_file():
            return
        if name.endswith("/"):
            self._view.hide(path)
            with zipfile.ZipFile(copy) as archive:
                archive.extractall(self._view.prepare_file(path))
        elif name not in self._record.context.config_files:
            self._copy_file(copy, path)
        elif hash_file(str(copy)) != digest:
            raise InputError(f"the saved copy of {name} has changed\nRestore {copy}")
        elif not (self._view.exists(path) and equals_redacted(lower, name, copy)):
            if os.path.exists(lower) and name not in self._record.outputs:
                self.changed_names.append(name)
            self._copy_file(copy, path)

    def _copy_file(self, source: Path, path: str) -> None:
        shutil.copyfile(source, location := self._view.prepare_file(path))
        location.chmod(0o700)  # it may be a program


def equals_redacted(path: str, name: str, redacted_copy: Path) -> bool:
    """Return whether the file at `path` equals the copy but for credentials, which the script may need."""
    if not os.path.isfile(path) or os.path.getsize(path) > MAX_CONFIG_BYTES:
        return False
    content = Redactor(search_environment=False).redact_file(name, Path(path).read_bytes())
    return content == redacted_copy.read_bytes()

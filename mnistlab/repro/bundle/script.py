"""The files of a script's run inside a bundle. Each input is stored under its digest, a directory zipped."""

import hashlib
import shutil
import zipfile
from dataclasses import dataclass, field
from pathlib import Path

from mnistlab.credentials import MAX_SCANNED_BYTES, Redactor
from mnistlab.errors import InputError
from mnistlab.records.receipt import DataFacts, Receipt
from mnistlab.records.script import COPIES, DirectoryState
from mnistlab.records.stored_run import StoredRun
from mnistlab.scripts.path_classifier import PathClassifier
from mnistlab.scripts.recording.access_log import DIRECTORY, hash_file
from mnistlab.scripts.recording.manifest import hash_path, list_visible_files
from mnistlab.scripts.sandbox.staging import equals_redacted


@dataclass
class PackedInputs:
    receipt: Receipt  # with the digests of the inputs as they were packed
    redacted: list[str] = field(default_factory=list)
    omitted: list[str] = field(default_factory=list)  # data that a reader must supply
    lost: list[str] = field(default_factory=list)  # inputs that the script overwrote, and that have no copy


def pack_inputs(
    run: StoredRun, receipt: Receipt, home: Path, with_data: bool, redactor: Redactor | None
) -> PackedInputs:
    """Copy the configuration files of `run` into `home`, and its data too if `with_data`."""
    classifier, packed = PathClassifier(run.working_folder or Path.cwd()), PackedInputs(receipt)
    inputs, copy_directory = dict(receipt.inputs), home / COPIES
    copy_directory.mkdir()
    unredacted = set[str]()
    for name, digest in receipt.inputs.items():
        path, copy = Path(classifier.to_path(name)), run.folder / COPIES / digest
        if not (with_data or name in receipt.context.config_files):
            packed.omitted += [name] * (not classifier.is_cache(str(path)))  # a library downloads it again
            continue
        if not redactor and name in receipt.context.redacted and equals_redacted(str(path), name, copy):
            inputs[name] = hash_file(str(path))
            shutil.copyfile(path, copy_directory / inputs[name])
            unredacted.add(name)
            continue
        source = copy if copy.is_file() else path
        if hash_path(str(source), {}) != digest:
            if name in receipt.outputs or classifier.is_cache(str(path)):
                packed.lost += [name] * (name in receipt.outputs)
                continue
            raise InputError(f"{name} has changed since run {run.setup.run_id}\nRestore it, or run again")
        if source.is_dir():
            _zip_directory(source, copy_directory / digest)
        elif redactor and source.stat().st_size <= MAX_SCANNED_BYTES:
            content = redactor.redact_file(name, source.read_bytes())
            inputs[name] = hashlib.sha256(content).hexdigest()
            (copy_directory / inputs[name]).write_bytes(content)
            packed.redacted += [name] * (inputs[name] != digest)
        else:
            shutil.copyfile(source, copy_directory / digest)
    state = DirectoryState.read(run.folder.path)
    (state if with_data else _keep_markers(state)).write(home)
    dataset = DataFacts.of_inputs(inputs, receipt.outputs)
    context = receipt.context.model_copy(
        update={
            key: [name for name in getattr(receipt.context, key) if name not in unredacted]
            for key in ("config_files", "redacted")
        }
    )
    packed.receipt = receipt.model_copy(update={"inputs": inputs, "dataset": dataset, "context": context})
    return packed


def _zip_directory(directory: Path, output_path: Path) -> None:
    with zipfile.ZipFile(output_path, "w") as archive:
        for name in list_visible_files(str(directory)):
            archive.writestr(zipfile.ZipInfo(name), (directory / name).read_bytes())


def _keep_markers(state: DirectoryState) -> DirectoryState:
    """Keep no name of a data file: only directories, and hidden, empty or top-level files."""
    return DirectoryState(
        {
            name: size
            for name, size in state.states.items()
            if size in (DIRECTORY, 0) or Path(name).name[:1] == "." or "/" not in name.replace("../", "")
        }
    )

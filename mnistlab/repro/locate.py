"""Finding the run that a name means: a run folder, a receipt, a bundle, or one that only MLflow has."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from mnistlab.errors import InputError
from mnistlab.records.folder import NoSuchRun, RunFolder, RunName, find_run
from mnistlab.records.receipt import Receipt
from mnistlab.records.stored_run import StoredRun
from mnistlab.repro.bundle.archive import is_archive, unpack
from mnistlab.tracking.destination import LOCAL_FILE, LOCAL_URI, tracking_uri

SUFFIXES = (".json", ".zip")  # of receipts and bundles


def is_run_folder(path: Path) -> bool:
    """A bundle that has been unpacked counts too."""
    return (path / "run.json").is_file() or all((path / n).is_file() for n in ("receipt.json", "config.yaml"))


@contextmanager
def locate(name: RunName) -> Iterator[StoredRun]:
    """What had to be unpacked or fetched lasts as long as the block."""
    with TemporaryDirectory() as scratch:
        yield _located(name, Path(scratch))


def _located(name: RunName, scratch: Path) -> StoredRun:
    path = Path(name)
    if path.name == "receipt.json" and is_run_folder(path.parent):
        name = path = path.parent.absolute()
    if is_archive(path):
        home = unpack(path, scratch / "bundle")
    elif path.is_file():
        return StoredRun(Receipt.read(path))
    elif (path / "receipt.json").is_file() and not (path / "run.json").exists():  # an unpacked bundle
        home = path.absolute()
    else:
        try:
            return StoredRun.read(find_run(name))
        except NoSuchRun:
            if path.is_dir():
                raise InputError(f"{path} holds no receipt, bundle or run") from None
            if path.suffix.lower() in SUFFIXES:
                raise InputError(f"there is no file {path.absolute()}") from None
            if not (copy := _from_mlflow(os.fspath(name), scratch)):
                raise
            home = copy.path
    return StoredRun(Receipt.read(home / "receipt.json"), home)


def _from_mlflow(name: str, scratch: Path) -> RunFolder | None:
    if not name.isalnum() or (tracking_uri() == LOCAL_URI and not Path(LOCAL_FILE).exists()):
        return None
    from mnistlab.tracking.sync import download

    return download(name, scratch)

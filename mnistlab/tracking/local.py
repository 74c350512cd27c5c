"""The default store: an SQLite file in the working folder, with its artifacts beside it."""

import hashlib
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from platformdirs import user_cache_path

from mnistlab.errors import MnistlabError
from mnistlab.files import replacing
from mnistlab.tracking.destination import LOCAL_FILE, LOCAL_URI, tracking_uri

ARTIFACTS = Path("mlruns")
SERVED = Path("mlartifacts")  # where plain `mlflow ui` keeps those of the experiments that are made in it


def prepare() -> None:
    if not Path(LOCAL_FILE).exists():
        # Under another name at first, because a store that is half made stays broken.
        with replacing(Path(LOCAL_FILE)) as draft:
            _create(draft)


def location(folder: Path) -> str:
    """MLflow reads even a plain path as a URI, so that `%20` in it would name another folder."""
    folder = folder.absolute()
    return folder.as_uri() if re.search(r"[%?#:]", str(folder)) else str(folder)


def folder_at(location: str) -> Path:
    return Path(url2pathname(urlsplit(location).path) if location.startswith("file:") else location)


def served_folder(location: str) -> Path | None:
    """The folder behind a location that MLflow itself reaches only through a server."""
    parts = urlsplit(location)
    if (tracking_uri(), parts.scheme, parts.netloc) != (LOCAL_URI, "mlflow-artifacts", ""):
        return None
    return None if ".." in parts.path else SERVED / parts.path.lstrip("/")


def _create(store: Path) -> None:
    """MLflow's migrations take seconds, so a blank store is made once and then copied from the cache."""
    from mlflow import __version__

    cache = user_cache_path("mnistlab") / f"mlflow-{__version__}"
    for blank in cache.glob("*.db"):
        with suppress(OSError):
            if _checksum(shutil.copyfile(blank, store)) == blank.stem:
                return
    store.unlink(missing_ok=True)
    # Unlike a client, this command adds no default experiment, whose path would go into every copy.
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", f"sqlite:///{store}"]
    if (done := subprocess.run(command, capture_output=True, text=True, errors="replace")).returncode:
        raise MnistlabError(f"it cannot be made: {''.join(done.stderr.splitlines()[-1:])}")
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        with replacing(cache / f"{_checksum(store)}.db") as draft:
            shutil.copyfile(store, draft)


def _checksum(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()

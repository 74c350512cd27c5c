"""Copying a run's files and reports to MLflow."""

import re
import shutil
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from mlflow import MlflowClient
from mlflow.entities import RunInfo

from mnistlab.credentials import Redactor
from mnistlab.files import write_text
from mnistlab.records.folder import REPORT_PAGE, RunFolder
from mnistlab.records.receipt import Setup
from mnistlab.records.redaction import create_redacted_copy
from mnistlab.tracking.destination import may_have_pictures
from mnistlab.tracking.local import served_folder
from mnistlab.tracking.store import transferring

PATTERNS = (
    "receipt.json",
    "config.yaml",
    "weights.*safetensors",
    "best.*safetensors",
    "metrics.jsonl",
    "output.txt",
    "verification.json",
    "source/**/*",
    "parent/**/*",
)
PICTURES = re.compile(r'<section class="pictures">.*?</section>', re.DOTALL)


def upload_run(client: MlflowClient, run: RunInfo, folder: RunFolder, settled: bool) -> None:
    """Once MLflow has `settled` on the finished run, a file of the right size counts as the right one."""
    places = defaultdict(list)
    for path in (path for pattern in PATTERNS for path in folder.path.glob(pattern)):
        # The credentials that a script printed are all known only if it was not killed.
        if _is_own_file(path, folder) and (path.name != "output.txt" or folder.summary().ended):
            places["/".join(path.relative_to(folder.path).parts[:-1])].append(path)
    redactor = Redactor()
    redactor.redact_tree(Setup.read(folder / "setup.json").config)  # to find its credentials in other files
    for place, paths in places.items():
        sizes = _sizes(client, run, place) if settled else {}
        for original in paths:
            with TemporaryDirectory() as scratch:
                path = create_redacted_copy(original, Path(scratch), redactor)
                if sizes.get(path.name) != path.stat().st_size or path.name == "verification.json":
                    _send(client, run, path, place)
    if _is_own_file(folder / "report" / REPORT_PAGE, folder) and not _sizes(client, run, "report"):
        source = Setup.read(folder / "setup.json").config["dataset"]["source"]
        upload_report(client, run, folder / "report", may_have_pictures(source))


def upload_report(client: MlflowClient, run: RunInfo, home: Path, pictures: bool) -> None:
    page = (home / REPORT_PAGE).read_text(encoding="utf-8")
    with TemporaryDirectory() as scratch:
        write_text(copy := Path(scratch, REPORT_PAGE), page if pictures else PICTURES.sub("", page))
        for path in (copy, *(chart for chart in home.glob("*.png") if not chart.is_symlink())):
            _send(client, run, path, home.name)


def download_run(client: MlflowClient, run: RunInfo, into: str) -> str:
    if served := served_folder(run.artifact_uri):
        return str(shutil.copytree(served, into, dirs_exist_ok=True))
    with transferring():
        return client.download_artifacts(run.run_id, "", into)


def _sizes(client: MlflowClient, run: RunInfo, place: str) -> dict[str, int | None]:
    if served := served_folder(run.artifact_uri):
        return {path.name: path.stat().st_size for path in (served / place).glob("*")}
    return {Path(file.path).name: file.file_size for file in client.list_artifacts(run.run_id, place or None)}


def _send(client: MlflowClient, run: RunInfo, path: Path, place: str) -> None:
    if served := served_folder(run.artifact_uri):
        (served / place).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, served / place / path.name)
    else:
        with transferring():
            client.log_artifact(run.run_id, str(path), place or None)


def _is_own_file(path: Path, folder: RunFolder) -> bool:
    """A link in someone else's run must not send one of this user's files."""
    return path.is_file() and path.resolve().is_relative_to(folder.path.resolve())

"""Copying between run folders and MLflow on request."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mnistlab.errors import InputError, MnistlabError
from mnistlab.records.folder import RunFolder, RunName, all_runs, find_run
from mnistlab.records.receipt import Setup
from mnistlab.tracking.destination import announce, may_have_pictures
from mnistlab.tracking.tracker import ask

log = logging.getLogger(__name__)


def sync(runs: Sequence[RunName] = ()) -> list[dict[str, str]]:
    """Fill in whatever MLflow lacks of these runs, or of all."""
    folders = [find_run(run) for run in runs] or [folder for folder, _ in reversed(all_runs())]
    announce()
    outcomes = ask("sync", [str(folder.path) for folder in folders])
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        kind = InputError if any(outcome.get("bad_input") for outcome in outcomes) else MnistlabError
        raise kind("\n".join([f"{len(errors)} of {len(folders)} runs were left out", *errors]))
    return list(outcomes)


def download(run_id: str, into: Path) -> RunFolder | None:
    """What MLflow holds of a run, by mnistlab's id or MLflow's."""
    try:
        path = ask("download", run_id, str(into))
    except MnistlabError as error:
        raise InputError(f"run {run_id} cannot be fetched. {error}") from None
    return RunFolder(Path(path)) if path else None


def publish(home: Path, folders: Sequence[RunFolder], upload_pictures: bool) -> bool:
    """Add the report in `home` to each of its runs that is tracked. A failure costs a warning."""
    own = {str(folder.path): Setup.read(folder / "setup.json").config for folder in folders if folder.is_here}
    if not (tracked := [path for path, config in own.items() if config["run"]["track"]]):
        return False
    sources = [config["dataset"]["source"] for config in own.values()]
    pictures = upload_pictures or (len(own) == len(folders) and all(map(may_have_pictures, sources)))
    announce()
    try:
        ask("publish", tracked, str(home), pictures)
    except MnistlabError as error:
        log.warning("the report is on this machine only. %s", error)
        return False
    if not pictures:
        log.info("MLflow's copy has no pictures of your data; --upload-pictures sends them")
    return True

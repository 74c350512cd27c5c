"""Filling in the page, and putting it where it belongs."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mnistlab import __version__
from mnistlab.errors import InputError
from mnistlab.files import replacing, write_text
from mnistlab.records.folder import REPORT_PAGE, RunFolder, RunName, find_run, root
from mnistlab.report import drawing
from mnistlab.report.contents import ReportedRun, gather
from mnistlab.tracking.sync import publish

MOST_RUNS = 100
METRICS = ("loss", "accuracy")


@dataclass(frozen=True)
class Report:
    path: Path
    charts: list[Path]
    run_ids: list[str]
    in_mlflow: bool


def report(
    *runs: RunName,
    output: str | PathLike[str] | None = None,
    pictures: bool = True,
    upload_pictures: bool = False,
    trust_code: bool = False,
) -> Report:
    """Write the page on `runs`, by default the latest, under ./runs, to `output` as well, and to MLflow.

    Pictures from a dataset of your own go to a remote server only with `upload_pictures`.
    """
    folders = list({(folder := find_run(run)).path.resolve(): folder for run in runs or ["latest"]}.values())
    if len(folders) > MOST_RUNS:
        raise InputError(f"{len(folders)} runs are too many for one page\nChoose at most {MOST_RUNS}")
    if output is not None and not (
        str(output).lower().endswith((".html", ".htm")) and Path(output).parent.is_dir()
    ):
        raise InputError(
            f"the report cannot be written to {output}\nName an .html file in a folder that exists"
        )
    reported = [gather(folder, trust_code) for folder in folders]
    charts = _charts(reported)
    page = _page(reported, charts, pictures)
    (home := _home(folders)).mkdir(parents=True, exist_ok=True)
    for metric, png in charts.items():
        with replacing(home / f"{metric}.png") as draft:
            draft.write_bytes(png)
    path = Path(output or home / REPORT_PAGE).absolute()
    for each in {home / REPORT_PAGE, path}:
        write_text(each, page)
    return Report(
        path,
        [home / f"{metric}.png" for metric in charts],
        [each.summary.id for each in reported],
        publish(home, folders, upload_pictures),
    )


def render(folders: Sequence[RunFolder], *, pictures: bool = True, trust_code: bool = False) -> str:
    """The page alone: nothing is written, and MLflow is not asked."""
    reported = [gather(folder, trust_code) for folder in folders]
    for each, folder in zip(reported, folders, strict=True):  # an anonymous bundle renames the data
        each.summary = replace(each.summary, dataset=folder.summary().dataset)
    return _page(reported, _charts(reported), pictures)


def _home(folders: list[RunFolder]) -> Path:
    if len(folders) == 1 and folders[0].is_here:
        return folders[0] / "report"
    name = hashlib.sha256(repr([folder.summary().id for folder in folders]).encode()).hexdigest()[:8]
    return root().absolute() / "reports" / f"report-{name}"


def _charts(reported: list[ReportedRun]) -> dict[str, bytes]:
    return {metric: drawing.curves(reported, metric) for metric in METRICS}


def _page(reported: list[ReportedRun], charts: dict[str, bytes], pictures: bool) -> str:
    templates = Environment(
        loader=PackageLoader(__package__ or "", "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = (drawing.colour, drawing.data_url, drawing.heat_map, drawing.sparkline, drawing.thumbnail)
    templates.filters |= {each.__name__.lstrip("_"): each for each in (*filters, _setting, _commonest_errors)}
    return templates.get_template("page.html").render(
        runs=reported,
        charts=charts,
        pictures=pictures,
        differences=_differences(reported),
        version=__version__,
    )


def _differences(reported: list[ReportedRun]) -> dict[str, list[str]]:
    """Of the settings, but for those that only say how a run is recorded."""
    keys = sorted({key for each in reported for key in each.settings if not key.startswith("run.")})
    rows = {key: [_setting(s.settings[key]) if key in s.settings else "-" for s in reported] for key in keys}
    rows["data digest"] = [each.setup.dataset.digest[:12] for each in reported]
    return {key: values for key, values in rows.items() if len(set(values)) > 1}


def _setting(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _commonest_errors(cells: list[tuple[int, int, int]], most: int = 15) -> list[tuple[int, int, int]]:
    return sorted((cell for cell in cells if cell[0] != cell[1]), key=lambda cell: -cell[2])[:most]

"""The commands that show runs: mnistlab runs, report, ui and sync."""

import sys
from contextlib import redirect_stdout
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

import mnistlab
from mnistlab.cli.options import TrustCode, parse_tags
from mnistlab.cli.output import (
    Json,
    err,
    figure,
    nearby,
    out,
    print_facts,
    print_json,
    print_table,
    print_text,
    suits_table,
)

HEADERS = ["run", "started", "model", "dataset", "status", "accuracy", "name"]


def _option(metavar: str, text: str, **more: Any) -> Any:
    return typer.Option(metavar=metavar, help=text, **more)


def runs(
    model: Annotated[str | None, _option("NAME", "Only runs of this model.")] = None,
    dataset: Annotated[str | None, _option("NAME", "Only runs on this dataset.")] = None,
    status: Annotated[str | None, _option("WORD", "running, finished, failed or killed.")] = None,
    name: Annotated[str | None, _option("TEXT", "Only runs with this name.")] = None,
    tag: Annotated[list[str] | None, _option("KEY=VALUE", "Only runs with this tag.")] = None,
    sort: Annotated[str, _option("WORD", "created, accuracy, name, model or dataset.")] = "created",
    limit: Annotated[int | None, _option("N", "Show at most this many.", min=1)] = None,
    as_json: Json = False,
) -> None:
    """List the runs in ./runs."""
    wanted = {"model": model, "dataset": dataset, "status": status, "name": name}
    found = mnistlab.list_runs(tags=parse_tags(tag), sort=sort, limit=limit, **wanted)
    if as_json:
        print_json({"runs": found})
    elif found:
        _show(found)
    elif tag or any(wanted.values()):
        err.print("No run matches")
    else:
        err.print("No runs. Start one with: mnistlab train cnn mnist-mini")


def _show(found: list[dict[str, Any]]) -> None:
    rows = [_row(run) for run in found]
    if suits_table(rows):
        print_table(HEADERS, rows, text_columns=len(HEADERS))
        return
    import tabulate

    tabulate.MIN_PADDING = 0
    print_text(tabulate.tabulate(rows, HEADERS, "plain", disable_numparse=True))


def _row(run: dict[str, Any]) -> list[object]:
    started = f"{datetime.fromisoformat(run['created']).astimezone():%m-%d %H:%M}"
    status, name = run["verdict"] or run["status"], run["name"] or ""
    cells = (run["run_id"], started, run["model"], run["dataset"], status, run["test_accuracy"], name)
    return [figure(cell).replace("\n", " ") for cell in cells]


def report(
    runs: Annotated[
        list[str] | None,
        typer.Argument(metavar="RUN", help="By default the latest. Several are overlaid."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write the page here as well.")
    ] = None,
    pictures: Annotated[
        bool, typer.Option(help="Show the most confident mistakes, or not.", show_default=False)
    ] = True,
    upload_pictures: Annotated[
        bool,
        typer.Option("--upload-pictures", help="Send pictures of your own data to a remote MLflow server."),
    ] = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Write one HTML page on a run, or on several."""
    with redirect_stdout(sys.stderr):
        written = mnistlab.report(
            *runs or [],
            output=output,
            pictures=pictures,
            upload_pictures=upload_pictures,
            trust_code=trust_code,
        )
    if as_json:
        print_json(written)
    else:
        print_facts({"page": nearby(written.path), "charts": ", ".join(map(nearby, written.charts))})


def ui(
    port: Annotated[
        int, typer.Option(metavar="N", min=1, max=65535, help="The port, on this machine only.")
    ] = 5000,
    as_json: Json = False,
) -> None:
    """Serve the MLflow UI for the runs of this folder."""
    from mnistlab.tracking.ui import Address, serve

    def ready(address: Address) -> None:
        if as_json:
            print_json(address._asdict())
        else:
            out.print(f"The MLflow UI is at\n{address.runs_url}", soft_wrap=True)

    serve(port, ready)


def sync(
    runs: Annotated[list[str] | None, typer.Argument(metavar="RUN", help="By default all.")] = None,
    as_json: Json = False,
) -> None:
    """Copy to MLflow whatever it lacks of the runs."""
    from mnistlab.tracking.destination import shown_uri

    synced, uri = mnistlab.sync(runs or ()), shown_uri()
    if as_json:
        print_json({"tracking_uri": uri, "runs": synced})
    else:
        out.print(f"{uri} is up to date with {len(synced)} run{'s' * (len(synced) != 1)}", soft_wrap=True)

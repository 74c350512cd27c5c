"""`mnistlab data`: fetch, list, check and clean datasets."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from mnistlab.cli.options import Overrides
from mnistlab.cli.output import Json, nearby, out, print_json, print_table, printable
from mnistlab.cli.progress import showing_progress
from mnistlab.errors import InputError, unknown

app = typer.Typer(help="Fetch, list, check and clean datasets.", no_args_is_help=True)

LISTED_CLASSES = 40


@app.command()
def fetch(
    datasets: Annotated[list[str], typer.Argument(metavar="DATASET", help="Built-in names, or paths.")],
    json: Json = False,
) -> None:
    """Download datasets, so that later runs need no network."""
    from mnistlab.data.cache import cache_root
    from mnistlab.data.load import load_dataset
    from mnistlab.data.survey import describe

    with showing_progress() as progress:
        fetched = [describe(load_dataset(source, progress=progress)) for source in datasets]
    if json:
        print_json({"cache": cache_root(), "datasets": fetched})
        return
    for dataset in fetched:
        _say(f"{dataset['name']}: {_counts(dataset)}; digest {dataset['dataset_digest'][:16]}")


@app.command("list")
def list_datasets(json: Json = False) -> None:
    """Show the built-in datasets and what is cached."""
    from rich.filesize import decimal

    from mnistlab.data.cache import cache_root
    from mnistlab.data.survey import inventory

    datasets = inventory()
    if json:
        print_json({"cache": cache_root(), "datasets": datasets})
        return
    rows: list[list[object]] = [
        [dataset["name"], decimal(dataset["bytes"]) if dataset["cached"] else "no", dataset["summary"]]
        for dataset in datasets
    ]
    print_table(["dataset", "cached", "what it is"], rows, text_columns=3)
    _say(f"\ncache: {cache_root()}")


@app.command()
def check(
    dataset: Annotated[str, typer.Argument(metavar="DATASET", help="A built-in name, or a path.")],
    overrides: Overrides = None,
    size: Annotated[str | None, typer.Option(metavar="N|HxW", help="Resize, as dataset.size does.")] = None,
    channels: Annotated[
        int | None, typer.Option(metavar="1|3", help="Convert, as dataset.channels does.")
    ] = None,
    image_root: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER", help="Where a DSDL file's or table's images are, as dataset.image_root."
        ),
    ] = None,
    sheet: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Where to save the contact sheet.", show_default="NAME-contact-sheet.png"
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Describe a dataset, and save a sheet of its images.

    It is read afresh. Test and validation images that are also trained on are reported.
    It takes the dataset.KEY=VALUE overrides that say how to read a source.
    """
    from mnistlab.data import survey
    from mnistlab.data.reading import Reading

    flags = {"size": _size(size), "channels": channels, "image_root": image_root}
    keys = reading_keys(overrides or []) | {key: value for key, value in flags.items() if value is not None}
    with showing_progress() as progress:
        report = survey.check(dataset, Reading.of(keys, progress), sheet)
    if json:
        print_json(report)
    else:
        _print_report(report)


@app.command()
def clean(json: Json = False) -> None:
    """Empty the cache. Source files, and other files in the cache's folder, are left alone."""
    from rich.filesize import decimal

    from mnistlab.data import cache

    freed = cache.clean()
    if json:
        print_json({"cache": cache.cache_root(), "freed_bytes": freed})
    else:
        _say(f"freed {decimal(freed)} in {cache.cache_root()}")


def reading_keys(overrides: list[str]) -> dict[str, Any]:
    """`dataset.KEY=VALUE` words, for the commands that have no config."""
    if not overrides:
        return {}
    from mnistlab.config.compose import plain_overrides
    from mnistlab.config.schema import parse_data_keys
    from mnistlab.data.reading import KEYS

    known = [f"dataset.{key}" for key in KEYS]
    for key in sorted({word.partition("=")[0] for word in overrides} - set(known)):
        raise unknown("key", key, known)
    given = plain_overrides(overrides, known)
    return parse_data_keys({key.removeprefix("dataset."): value for key, value in given.items()})


def _size(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (sides := re.fullmatch(r"(\d{1,9})(?:[x,](\d{1,9}))?", text.lower())):
        raise InputError(
            f"--size {text} is not a size\nGive one side, such as 64, or height and width: 48x64."
        )
    return int(sides[1]), int(sides[2] or sides[1])


def _counts(dataset: dict[str, Any]) -> str:
    return ", ".join(f"{count:,} {split}" for split, count in dataset["splits"].items())


def _say(line: str, warning: bool = False) -> None:
    out.print(printable(line), style="yellow" if warning else None, soft_wrap=True)


def _print_report(report: dict[str, Any]) -> None:
    from mnistlab.data.dataset import Note

    classes, counts = report["classes"], report["class_counts"]
    height, width = report["size"]
    colour = "grey" if report["channels"] == 1 else "RGB"
    _say(f"{report['name']}: {_counts(report)}; {len(classes):,} classes; {height}x{width} {colour}")
    _say(f"digest {report['dataset_digest']}\n")

    rows: list[list[object]] = [
        [name, *(f"{split[label]:,}" for split in counts.values())]
        for label, name in enumerate(classes[:LISTED_CLASSES])
    ]
    print_table(["class", *counts], rows, text_columns=1)
    if len(classes) > LISTED_CLASSES:
        _say(f"and {len(classes) - LISTED_CLASSES:,} more, which --json lists")
    out.print()

    for note in report["notes"]:
        _say(Note(**note).shown(LISTED_CLASSES), warning=bool(note["items"]))
    for split, repeats in report["also_in_train"].items():
        _say(f"{split} images that are also in train: {repeats['count']:,}", warning=repeats["count"] > 0)
        for pair in repeats["examples"]:
            if "file" in pair:
                _say(f"  {nearby(Path(pair['file']))} is {nearby(Path(pair['train_file']))}")
            else:
                _say(f"  {split} row {pair['row']} (class {pair['class']}) is train row {pair['train_row']}")
    _say(f"contact sheet: {nearby(report['contact_sheet'])}")

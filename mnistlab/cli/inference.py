"""mnistlab export and predict."""

import csv
import io
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import mnistlab
from mnistlab.cli.data import reading_keys
from mnistlab.cli.options import Best, Overrides, Redraw, Run, TrustCode
from mnistlab.cli.output import (
    Json,
    err,
    out,
    print_facts,
    print_json,
    print_table,
    print_text,
    printable,
    suits_table,
)
from mnistlab.cli.progress import showing_progress
from mnistlab.errors import InputError
from mnistlab.sheets import inert

if TYPE_CHECKING:
    from mnistlab.inference.predict import Prediction

app = typer.Typer()


@app.command()
def export(
    run: Run,
    overrides: Overrides = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default RUN_ID.onnx.")
    ] = None,
    int8: Annotated[
        bool, typer.Option("--int8", help="Quantise to 8 bits, and compare with float32.")
    ] = False,
    max_accuracy_loss: Annotated[
        float, typer.Option(metavar="POINTS", help="Refuse an int8 model that loses more test accuracy.")
    ] = 0.5,
    best: Best = False,
    mlflow: Annotated[bool, typer.Option("--mlflow", help="Also log the file as an MLflow model.")] = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Write a finished run's model as one checked ONNX file."""
    with showing_progress() as progress:
        result = mnistlab.export(
            run,
            output,
            *overrides or [],
            int8=int8,
            max_accuracy_loss=max_accuracy_loss,
            best=best,
            mlflow=mlflow,
            trust_code=trust_code,
            progress=progress,
        )
    if as_json:
        print_json(result)
        return
    print_table(
        ["precision", f"{result.split} accuracy", "size", "images/s here"],
        [
            [v.precision, v.accuracy, f"{v.bytes / 1e6:.2f} MB", f"{v.images_per_s:,.0f}"]
            for v in result.variants
        ],
        text_columns=1,
    )
    out.print()
    speed = result.variants[-1].images_per_s / result.variants[0].images_per_s
    comparison = (
        f"{max(speed, 1 / speed):.1f}x {'faster' if speed > 1 else 'slower'} than float32 on this CPU"
    )
    print_facts(
        {
            "wrote": result.path,
            "input": result.input,
            "output": result.output,
            "checked": f"float32 logits within {result.largest_difference:.0e} of run {result.run_id} "
            f"on {result.checked_images:,} {result.split} images",
            "int8": comparison if int8 else None,
            "mlflow": result.model_uri,
        }
    )


@app.command()
def predict(
    model: Annotated[str, typer.Argument(metavar="MODEL_FILE|RUN", help="An exported .onnx file, or a run.")],
    images: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            help="Images, folders, tables, or .npz, .npy, IDX or Parquet files; then any dataset.KEY=VALUE.",
        ),
    ],
    top: Annotated[
        int, typer.Option("--top", "-k", min=1, metavar="N", help="Classes to show for each image.")
    ] = 3,
    redraw: Redraw = "auto",
    device: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Such as cuda or cpu. Repeat it to give an order of preference."),
    ] = None,
    trust_code: TrustCode = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, one row for each image.")] = False,
    as_json: Json = False,
) -> None:
    """Classify images: in files, folders, tables or arrays."""
    if as_csv and as_json:
        raise InputError("--csv and --json both ask for the output\nGive one of them")
    settings = [word for word in images if word.startswith("dataset.") and "=" in word]
    with showing_progress() as progress:
        result = mnistlab.predict(
            model,
            *(word for word in images if word not in settings),
            top=top,
            redraw=redraw,
            devices=device or ["cpu"],
            trust_code=trust_code,
            progress=progress,
            **reading_keys(settings),
        )
    if as_json:
        print_json(result)
    elif result.predictions:
        (_print_csv if as_csv else _print_ranks)(result.predictions)
    if count := sum(each.redrawn for each in result.predictions):
        err.print(
            f"redrew {count:,} of {len(result.predictions):,} images to look like the training images\n"
            "(--redraw never takes them as they are)"
        )
    for failure in result.failures:
        err.print(printable(f"error: {failure.path} cannot be read: {failure.cause}"), soft_wrap=True)
    if result.failures:
        raise typer.Exit(InputError.exit_status)


def _print_ranks(predictions: list[Prediction]) -> None:
    """A table for a person at a terminal. Otherwise a line for each image, with tabs between its cells."""
    headers = ["image", "likeliest", *["next"] * (len(predictions[0].classes) - 1)]
    rows: list[list[object]] = [
        [
            each.path,
            *(f"{name} ({share:.1%})" for name, share in zip(each.classes, each.probabilities, strict=True)),
            *["redrawn"] * each.redrawn,
        ]
        for each in predictions
    ]
    if suits_table(rows):
        columns = max(map(len, rows))
        print_table([*headers, ""][:columns], rows, text_columns=columns)
    else:
        print_text("\n".join(["\t".join(headers), *("\t".join(map(printable, row)) for row in rows)]))


def _print_csv(predictions: list[Prediction]) -> None:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    ranks = range(1, len(predictions[0].classes) + 1)
    writer.writerow(
        ["path", *(f"{what}_{rank}" for rank in ranks for what in ("class", "probability")), "redrawn"]
    )
    for each in predictions:
        ranked = zip(each.classes, each.probabilities, strict=True)
        cells = [cell for name, probability in ranked for cell in (inert(name), f"{probability:.6f}")]
        writer.writerow([inert(each.path), *cells, str(each.redrawn).lower()])
    print_text(text.getvalue().removesuffix("\n"))

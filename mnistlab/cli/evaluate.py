"""mnistlab evaluate."""

from typing import TYPE_CHECKING, Annotated

import typer

import mnistlab
from mnistlab.cli.options import Best, Overrides, Redraw, TrustCode, split_words
from mnistlab.cli.output import Json, figure, out, print_facts, print_json, print_table
from mnistlab.cli.progress import showing_progress

if TYPE_CHECKING:
    from mnistlab.api.scores import Scores


def evaluate(
    run: Annotated[str | None, typer.Argument(metavar="RUN", help="By default the latest.")] = None,
    overrides: Overrides = None,
    split: Annotated[
        str, typer.Option(metavar="WORD", help="train, validation or test; with --dataset also all.")
    ] = "test",
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME|PATH", help="Another dataset with the same classes.")
    ] = None,
    best: Best = False,
    redraw: Redraw = "auto",
    top_k: Annotated[int, typer.Option(metavar="K", help="For top-k accuracy.")] = 5,
    predictions: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write each image's prediction to this CSV file.")
    ] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Score a finished run, class by class."""
    (run,), overrides = split_words([run, *(overrides or [])], 1)
    with showing_progress() as progress:
        scores = mnistlab.evaluate(
            run or "latest",
            *overrides,
            dataset=dataset,
            split=split,
            best=best,
            redraw=redraw,
            top_k=top_k,
            predictions=predictions,
            trust_code=trust_code,
            progress=progress,
        )
    print_json(scores) if as_json else _show(scores, is_part=bool(dataset) and split != "all")


def _show(scores: Scores, is_part: bool) -> None:
    rows = [list(row.values()) for row in scores.classes]
    print_table(["class", "images", "recall", "precision"], rows, text_columns=1)
    out.print()
    part = "all" if scores.split == "all" else f"{scores.split} split"
    others = {"balanced": scores.balanced_accuracy, "macro F1": scores.macro_f1, "AUC": scores.auc}
    if (scores.top_k or 0) < len(scores.classes):
        others[f"top-{scores.top_k}"] = scores.top_k_accuracy
    print_facts(
        {
            "run": scores.run_id,
            "data": f"{part} of {scores.dataset}, {scores.count:,} images",
            "loss": figure(scores.loss),
            "accuracy": figure(scores.accuracy),
            **{name: figure(value) for name, value in others.items() if value is not None},
            "next": "--split all scores every labelled image of the dataset" if is_part else None,
        }
    )

"""mnistlab train, resume and config."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

import mnistlab
from mnistlab.cli.options import Overrides, TrustCode, split_words, takes_request
from mnistlab.cli.output import Json, nearby, out, print_facts, print_json, print_table, print_text
from mnistlab.cli.progress import showing_progress
from mnistlab.config.flags import Request
from mnistlab.processes import hold_collection, release_collection
from mnistlab.training.ranks import is_follower

if TYPE_CHECKING:
    from mnistlab.api.fit import Result

GUARANTEES = {
    "portable": "portable: the same bits on any CPU, at any thread count",
    "same-setup": "same-setup: the same bits on this hardware, libraries and thread count",
    "none": "none: another run may give other bits",
}


@takes_request
def train(request: Request, trust_code: TrustCode = False, as_json: Json = False) -> None:
    """Train a model; record the run in ./runs and in MLflow.

    \b
      mnistlab train cnn mnist -m 1 -b 64
      mnistlab train mlp mnist-mini optimizer=adam seed=3
      mnistlab train resnet18 photos/ dataset.size=64

    To see every KEY, run the same words with config in place of train.
    """
    with _watched() as watchers:
        options = {"config_dir": request.config_dir, "trust_code": trust_code, **watchers, **request.flags}
        result = mnistlab.train(request.model, request.dataset, *request.overrides, **options)
    _conclude(result, as_json)


def resume(
    run: Annotated[
        str | None, typer.Argument(metavar="RUN", help="By default the latest interrupted run.")
    ] = None,
    overrides: Overrides = None,
    max_epoch: Annotated[
        int | None,
        typer.Option(
            "--epochs",
            "--max-epoch",
            "-m",
            metavar="N",
            help="Take a finished run on to epoch N, as a child.",
        ),
    ] = None,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Continue a run from its last checkpoint, to the same bits."""
    (run,), overrides = split_words([run, *(overrides or [])], 1)
    with _watched() as watchers:
        result = mnistlab.resume(run, *overrides, max_epoch=max_epoch, trust_code=trust_code, **watchers)
    _conclude(result, as_json)


@takes_request
def config(request: Request, as_json: Json = False) -> None:
    """Print the config that train would use."""
    from mnistlab.config.compose import compose
    from mnistlab.config.tree import as_yaml

    stored = compose(request).stored
    print_json(stored) if as_json else print_text(as_yaml(stored).removesuffix("\n"))


@contextmanager
def _watched() -> Iterator[dict[str, Any]]:
    from mnistlab.cli.progress import Monitor
    from mnistlab.training.events import Event, Started

    with Monitor() as monitor, showing_progress() as progress:

        def observe(event: Event) -> None:
            if isinstance(event, Started):
                release_collection()
            monitor(event)

        hold_collection()
        yield {"observer": observe, "progress": progress}


def _conclude(result: Result, as_json: bool) -> None:
    if not is_follower():
        print_json(result) if as_json else _show(result)


def _show(result: Result) -> None:
    from mnistlab.data.dataset import overlap_text

    if seconds := result.seconds_by_operation:
        total = sum(seconds.values())
        rows: list[list[object]] = [
            [name, f"{1000 * s:,.1f}", f"{s / total:.1%}"] for name, s in seconds.items()
        ]
        print_table(["operation", "ms", "share"], rows, text_columns=1)
        out.print()
    keys = ["epoch", "train_loss", "train_accuracy", "validation_accuracy", "test_accuracy"]
    keys = [key for key in keys if key in result.epochs[-1]]
    rows = [[*(epoch[key] for key in keys), f"{epoch['elapsed_s']:.1f}"] for epoch in result.epochs[-10:]]
    print_table([*(key.replace("_", " ") for key in keys), "seconds"], rows)
    out.print()
    best = result.best_epoch
    best_score = (
        f"; its test accuracy is {best['test_accuracy']:.4f}" if best and "test_accuracy" in best else ""
    )
    print_facts(
        {
            "overlap": overlap_text(result.also_in_train, result.sizes),
            "run": nearby(result.run_dir),
            "parent": result.parent_id,
            "best epoch": best and f"{best['epoch']} by validation{best_score}",
            "fingerprint": result.fingerprint,
            "guarantee": GUARANTEES[result.guarantee],
            "because of": result.native_because,
            "next": f"mnistlab verify-repro --run {result.run_id}",
        }
    )

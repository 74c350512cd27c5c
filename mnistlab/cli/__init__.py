"""The command line: parse arguments, call the API, render the result. Heavy imports stay inside commands."""

import gc
import logging
import os
import signal
import sys
from typing import Annotated, Any

import typer

from mnistlab import __version__
from mnistlab.cli import bundle, data, evaluate, inference, repro, run, sweep, training, views
from mnistlab.cli.output import LogLines, print_error
from mnistlab.errors import Interrupted, MnistlabError, advice_on_memory
from mnistlab.processes import hang_up, prepare_to_exit

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    training.train,
    repro.verify_repro,
    training.resume,
    sweep.sweep,
    evaluate.evaluate,
    repro.compare,
    views.runs,
    training.config,
    views.report,
    views.ui,
    views.sync,
):
    app.command()(command)
app.add_typer(run.app)
app.add_typer(bundle.app)
app.add_typer(inference.app)
app.add_typer(data.app, name="data")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"mnistlab {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Image-classification experiments that give the same bits on any CPU, and prove it.

    Start with: mnistlab train cnn mnist-mini
    """


def _stop(number: int, _: Any) -> None:
    raise SystemExit(128 + number)


def main() -> None:
    gc.set_threshold(100_000)  # or a fifth of importing torch goes on looking for garbage in it
    logging.getLogger("mnistlab").addHandler(LogLines(logging.INFO))
    logging.getLogger("mnistlab").setLevel(logging.INFO)
    for number in (signal.SIGTERM, *hang_up()):
        signal.signal(number, _stop)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # class names in a narrow encoding
    try:
        with advice_on_memory():
            app(prog_name="mnistlab")
    except Exception as error:
        if os.environ.get("MNISTLAB_DEBUG"):
            raise
        if isinstance(error, MnistlabError):
            print_error(str(error), "stopped" if isinstance(error, Interrupted) else "error")
            sys.exit(error.exit_status)
        advice = "" if isinstance(error, OSError) else "\nSet MNISTLAB_DEBUG=1 to see where"
        print_error(f"{type(error).__name__}: {error}{advice}")
        sys.exit(MnistlabError.exit_status)
    finally:
        prepare_to_exit()

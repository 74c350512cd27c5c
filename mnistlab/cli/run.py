"""mnistlab run."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from mnistlab.cli.options import parse_tags
from mnistlab.cli.output import err, nearby, print_facts, print_json
from mnistlab.cli.training import GUARANTEES
from mnistlab.processes import hang_up

if TYPE_CHECKING:
    from mnistlab.api.run import ScriptResult

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py", help="All that follows it is the script's.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="ARGS", show_default=False)] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="For what the script does not seed itself.")] = 0,
    threads: Annotated[int | None, typer.Option(metavar="N", help="By default one a core, up to 8.")] = None,
    name: Annotated[
        str | None, typer.Option("--name", "-n", metavar="TEXT", help="A name for the run.")
    ] = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", "-t", metavar="KEY=VALUE", help="A tag for the run.")
    ] = None,
    track: Annotated[bool, typer.Option(help="Copy the run to MLflow, or not.", show_default=False)] = True,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print one JSON document; the script's output goes to stderr.")
    ] = False,
) -> None:
    """Run your own PyTorch script, unchanged, and record it.

    \b
      mnistlab run train.py --epochs 2
      mnistlab run --seed 3 --json train.py --epochs 2
    """
    from mnistlab.api.run import ScriptRequest, hash_seed, run_here

    request = ScriptRequest(script, args or [], seed, threads, name, parse_tags(tag), track)
    if not hash_seed(seed).items() <= os.environ.items():
        _start_again(os.environ | hash_seed(seed))
    for number in (signal.SIGTERM, *hang_up()):
        signal.signal(number, signal.SIG_DFL)
    streams, results = (sys.stdout, sys.stderr), os.dup(1)
    if as_json:
        os.dup2(2, 1)
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    result = run_here(request)
    sys.stdout, sys.stderr = streams
    with suppress(OSError, ValueError):  # the script may have closed them
        os.dup2(results, 1)
        print_json(result) if as_json else _show(result)
    if result.exit_status < 0:
        signal.signal(-result.exit_status, signal.SIG_DFL)
        signal.raise_signal(-result.exit_status)
    raise typer.Exit(result.exit_status)


def _start_again(environment: dict[str, str]) -> NoReturn:
    """As the same process, so that signals go straight to the script. Windows cannot do that."""
    command = [sys.executable, "-P", "-m", "mnistlab", *sys.argv[1:]]
    if os.name != "nt":
        os.execve(sys.executable, command, environment)
    signal.signal(signal.SIGINT, lambda *_: None)  # the console tells the script too
    raise typer.Exit(subprocess.run(command, env=environment).returncode)


def _show(result: ScriptResult) -> None:
    """On stderr, as stdout is the script's."""
    can_be_checked = result.fingerprint and result.steps
    facts: dict[str, object] = {
        "run": nearby(result.run_dir) + ("" if result.fingerprint else ", which did not finish"),
        "steps": f"{result.steps:,}",
        "fingerprint": result.fingerprint if can_be_checked else None,
        "guarantee": result.guarantee and GUARANTEES[result.guarantee],
        "because of": result.native_because,
        "redacted": ", ".join(result.redacted) or None,
        "next": f"mnistlab verify-repro --run {result.run_id}" if can_be_checked else None,
    }
    err.print()
    print_facts(facts, err)

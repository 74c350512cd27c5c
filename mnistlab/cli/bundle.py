"""mnistlab bundle."""

import logging
from pathlib import Path
from typing import Annotated

import typer

import mnistlab
from mnistlab.cli.options import TrustCode
from mnistlab.cli.output import Json, print_facts, print_json, say
from mnistlab.cli.progress import showing_progress

log = logging.getLogger(__name__)
app = typer.Typer()

MAX_LISTED_FILES = 100


@app.command()
def bundle(
    run: Annotated[
        str, typer.Argument(metavar="RUN|SWEEP", help="A run's id, name or folder, or a sweep's id.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE.zip", help="The file to write.")],
    with_data: Annotated[bool, typer.Option("--with-data", help="Include the images and labels.")] = False,
    anonymous: Annotated[
        bool, typer.Option("--anonymous", help="Leave out user name, host, paths, git details and tags.")
    ] = False,
    keep_credentials: Annotated[
        bool, typer.Option("--keep-credentials", help="Do not redact what looks like one in source and data.")
    ] = False,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Pack a run or a sweep into one file that anyone can check."""
    from mnistlab.records.sweep_summary import names_sweep

    pack = mnistlab.bundle_sweep if names_sweep(run) else mnistlab.bundle
    with showing_progress() as progress:
        made = pack(
            run,
            output,
            with_data=with_data,
            anonymous=anonymous,
            keep_credentials=keep_credentials,
            trust_code=trust_code,
            progress=progress,
        )
    for warning in made.warnings:
        log.warning("%s", warning)
    if as_json:
        print_json(made)
    else:
        holds = dict.fromkeys("".join(name.partition("/")[:2]) for name in made.members)
        say(f"{output} holds {', '.join(holds)}")
        for name in made.files[:MAX_LISTED_FILES]:
            say(name, 2)
        if (remainder := len(made.files) - MAX_LISTED_FILES) > 0:
            say(f"and {remainder:,} more, which --json lists", 2)
        print_facts({"redacted": ", ".join(made.redacted) or None, "check it": made.command})

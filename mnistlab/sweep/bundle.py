"""Packing a whole sweep: a bundle for each finished trial, and the summary."""

import re
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from mnistlab.data.progress import Progress, silent
from mnistlab.errors import InputError
from mnistlab.files import write_text
from mnistlab.records.sweep_summary import Sweep, read_sweep
from mnistlab.repro.bundle.anonymous import STAND_IN, Identity
from mnistlab.repro.bundle.archive import TRIALS, write_archive, zip_path
from mnistlab.repro.bundle.pack import Bundle, bundle
from mnistlab.repro.bundle.readme import NEEDS, check_command, name_for_readers

README = """\
# A sweep that you can check

{trials}/ holds a bundle for each of {count} finished trials. With mnistlab installed, this trains them
all again and compares every step bit for bit:

    {command}

summary.csv and summary.json give the figures over seeds. The command recomputes and compares them.

{remarks}
"""


@dataclass(frozen=True)
class SweepBundle:
    path: Path
    sweep_id: str
    members: list[str]
    command: str  # the one that checks it
    files: list[str]  # this and what follows are those of its trials' bundles
    redacted: list[str]
    warnings: list[str]


def bundle_sweep(
    sweep_id: str,
    output: str | PathLike[str],
    *,
    with_data: bool = False,
    anonymous: bool = False,
    keep_credentials: bool = False,
    trust_code: bool = False,
    progress: Progress | None = None,
) -> SweepBundle:
    """As `bundle`, for each finished trial of a sweep."""
    path, sweep = zip_path(output), read_sweep(sweep_id)
    if not (
        runs := {
            re.sub(",? ", "-", f"setting {t.setting} {t.repetition}.zip"): t.run_id
            for t in sweep.trials
            if t.run_id
        }
    ):
        raise InputError(f"{sweep.sweep_id} has no finished trial\nRun its command again")
    pack = partial(
        bundle,
        with_data=with_data,
        anonymous=anonymous,
        keep_credentials=keep_credentials,
        trust_code=trust_code,
    )
    with TemporaryDirectory() as scratch:
        home, bundles = Path(scratch), list[Bundle]()
        (home / TRIALS).mkdir()
        for name, run in runs.items():
            bundles.append(pack(run, home / TRIALS / name))
            (progress or silent)("packing", len(bundles), len(runs))
        shown = _without_author(sweep) if anonymous else sweep
        shown.write(home)
        needs = [need for need in NEEDS if any(need in each.needs for each in bundles)]
        text = README.format(
            trials=TRIALS,
            count=len(runs),
            command=check_command(name_for_readers(path, anonymous), needs),
            remarks="\n".join([*(NEEDS[need] for need in needs), *sweep.notes]),
        )
        write_text(home / "README.md", text)
        members = write_archive(home, path)
    files, redacted, warnings = (
        list(dict.fromkeys(item for trial in bundles for item in getattr(trial, name)))
        for name in ("files", "redacted", "warnings")
    )
    command = check_command(str(path), needs)
    return SweepBundle(path.absolute(), sweep.sweep_id, members, command, files, redacted, warnings)


def _without_author(sweep: Sweep) -> Sweep:
    """Swept values and errors may hold paths."""
    author = Identity().pattern
    settings = [
        replace(each, values={k: author.sub(STAND_IN, Path(v).name) for k, v in each.values.items()})
        for each in sweep.settings
    ]
    return replace(sweep, settings=settings, trials=[replace(each, error=None) for each in sweep.trials])

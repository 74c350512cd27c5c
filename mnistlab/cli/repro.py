"""mnistlab verify-repro and compare, and how their results are shown."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

import mnistlab
from mnistlab.cli.options import TrustCode, takes_request
from mnistlab.cli.output import Json, figure, out, print_facts, print_json, print_table, printable, say
from mnistlab.cli.progress import showing_progress
from mnistlab.cli.sweep import print_settings_table
from mnistlab.config.flags import Request

if TYPE_CHECKING:
    from mnistlab.repro.compare import Comparison
    from mnistlab.repro.judge import Verification
    from mnistlab.sweep.compare import Difference

COLOURS = {"diverged": "red", "cannot-check": "yellow", "prefix-matches": "yellow"}


@takes_request
def verify_repro(
    request: Request,
    run: Annotated[
        list[str] | None,
        typer.Option(
            "--run", metavar="RUN", help="A run, receipt, bundle or folder of them. May be repeated."
        ),
    ] = None,
    runs: Annotated[
        int | None, typer.Option(help="With MODEL DATASET: how often to train (default 2).")
    ] = None,
    against: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="With MODEL DATASET: a baseline receipt to compare with."),
    ] = None,
    update: Annotated[bool, typer.Option("--update", help="Write the baseline anew.")] = False,
    reference: Annotated[
        bool, typer.Option("--reference", help="Check this machine against the shipped receipts.")
    ] = False,
    steps: Annotated[int | None, typer.Option(help="Check only this many steps.")] = None,
    data: Annotated[Path | None, typer.Option(help="Where the run's dataset lies on this machine.")] = None,
    trust_code: TrustCode = False,
    expect: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The dataset, settings and accuracy to require.")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a row for each run here.")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", help="Replays at once (default: one a core, up to 8).")
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="For a replay of another's run (default 3600).")
    ] = None,
    memory_limit: Annotated[
        float | None, typer.Option(metavar="GIB", help="For a replay of another's run (default 8).")
    ] = None,
    no_limits: Annotated[
        bool, typer.Option("--no-limits", help="Replay another's run whatever its size.")
    ] = False,
    checkpoint: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A file that must have tensors which the script saved."),
    ] = None,
    allow_side_effects: Annotated[
        bool,
        typer.Option(
            "--allow-side-effects", help="Replay a script even where its writes cannot be confined."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Train again in a fresh process and compare bit for bit.

    Without arguments it replays the latest finished run. With MODEL DATASET it compares fresh runs, and
    so it does with a script, whose arguments follow `--`.
    """
    with showing_progress() as progress:
        result = mnistlab.verify(
            request.model,
            request.dataset,
            *request.overrides,
            run=run or (),
            runs=runs,
            against=against,
            update=update,
            reference=reference,
            expect=expect,
            csv=csv,
            jobs=jobs,
            time_limit=time_limit,
            memory_limit=memory_limit,
            no_limits=no_limits,
            checkpoint=checkpoint,
            allow_side_effects=allow_side_effects,
            steps=steps,
            data=data,
            trust_code=trust_code,
            config_dir=request.config_dir,
            progress=progress,
            **request.flags,
        )
    if as_json:
        print_json(result)
    else:
        _show_verification(result)
    raise typer.Exit(result.exit_status)


def compare(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN", help="Runs, receipts or bundles; the first is the base."),
    ],
    replay: Annotated[bool, typer.Option(help="Take the step that differs again, to find the layer.")] = True,
    trust_code: TrustCode = False,
    as_json: Json = False,
) -> None:
    """Show where and why runs differ.

    For settings of a sweep (SWEEP:NUMBER), show whether they differ by more than seed noise.
    """
    from mnistlab.records.sweep_summary import names_sweep

    if any(map(names_sweep, runs)):
        differences = mnistlab.compare_settings(*runs)
        print_json({"comparisons": differences}) if as_json else _show_differences(differences)
        return
    with showing_progress() as progress:
        comparisons = mnistlab.compare(*runs, replay=replay, trust_code=trust_code, progress=progress)
    if as_json:
        print_json({"identical": all(each.identical for each in comparisons), "comparisons": comparisons})
        return
    for each in comparisons:
        _show_comparison(each)


def _show_verification(result: Verification) -> None:
    if not result.checks:
        _show_one(result)
        return
    for check in result.checks:
        if check.exit_status or check.notes:
            _show_one(check)
            out.print()
    twins = any(check.duplicates for check in result.checks)
    leaks = any(check.test_images_in_train for check in result.checks)
    rows: list[list[object]] = [
        [
            check.subject,
            f"{check.verdict}, unmet" if check.unmet else check.verdict,
            *[_first_of(check.duplicates)] * twins,
            check.claimed_accuracy,
            check.recomputed_accuracy,
            *[check.test_images_in_train] * leaks,
        ]
        for check in result.checks
    ]
    headers = [
        "run",
        "verdict",
        *["same result as"] * twins,
        "claimed",
        "recomputed",
        *["test images in train"] * leaks,
    ]
    print_table(headers, rows, text_columns=2 + twins)
    if result.sweep:
        out.print()
        print_settings_table(result.sweep)
        for note in result.sweep.notes:
            say(f"note: {note}")
    _show_causes(result.causes)
    out.print(Text(printable(result.message), f"bold {_colour(result)}"), soft_wrap=True)


def _show_comparison(comparison: Comparison) -> None:
    runs = " and ".join(comparison.runs)
    if comparison.identical:
        _headline("identical", "green", runs)
        say("every step, the metrics and the final state match", 2)
    else:
        _headline("different", "yellow", runs)
        say(f"they part {comparison.first_divergence}", 2)
    if any(each is not None for each in comparison.test_accuracies):  # a script need not log one
        print_facts({"  test accuracy": " -> ".join(map(figure, comparison.test_accuracies))})
    _show_causes(comparison.causes)


def _show_differences(differences: list[Difference]) -> None:
    for each in differences:
        verdict = "exceeds seed noise" if each.exceeds_noise else "is within seed noise"
        names = printable(" -> ".join(each.settings))
        out.print(f"{names}: the difference {verdict}", style="bold", soft_wrap=True)
        print_facts(
            {
                f"  {each.metric.replace('_', ' ')}": "{:.4f} -> {:.4f}".format(*each.means),
                "  difference": f"{each.difference:+.4f}, 95 % interval [{each.low:+.4f}, {each.high:+.4f}]",
            }
        )


def _show_one(check: Verification) -> None:
    word = f"{check.verdict}, but not as expected" if check.unmet and check.reproduced else check.verdict
    _headline(word, _colour(check), check.subject)
    say(check.message, 2)
    accuracy = f"{figure(check.claimed_accuracy)} claimed, {figure(check.recomputed_accuracy)} recomputed"
    print_facts(
        {
            "  accuracy": None if check.recomputed_accuracy is None else accuracy,
            "  dataset": check.dataset_digest,
            "  fingerprint": check.fingerprint,
        }
    )
    _show_causes(check.causes)
    for label, texts in (("compared", check.compared), ("not compared", check.not_compared)):
        for index, text in enumerate(texts):
            say(f"{label if index == 0 else '':14}{text}", 2)
    for label, texts in (("unmet", check.unmet), ("note", check.notes)):
        for text in texts:
            say(f"{label}: {text}", 2)


def _headline(word: str, colour: str, subject: str) -> None:
    out.print(Text.assemble((word, f"bold {colour}"), printable(f"  {subject}")), soft_wrap=True)


def _show_causes(causes: list[str]) -> None:
    if causes:
        say("What differs, likeliest cause first:", 2)
    for cause in causes:
        say(cause, 4)


def _colour(check: Verification) -> str:
    return "red" if check.unmet else COLOURS.get(check.verdict, "green")


def _first_of(names: list[str]) -> str:
    return f"{names[0]} +{len(names) - 1}" if len(names) > 1 else "".join(names)

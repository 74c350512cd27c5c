"""mnistlab sweep."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import mnistlab
from mnistlab.cli.options import takes_request
from mnistlab.cli.output import Json, out, print_facts, print_json, print_table, say
from mnistlab.cli.progress import showing_progress
from mnistlab.config.flags import Request
from mnistlab.errors import MnistlabError

if TYPE_CHECKING:
    from mnistlab.records.sweep_summary import Setting, Spread, Sweep


@takes_request
def sweep(
    request: Request,
    launcher: Annotated[str, typer.Option(help="local, slurm, ray or submitit-local.")] = "local",
    jobs: Annotated[
        int | None, typer.Option("--jobs", "-j", help="Trials at once (local default: one a core).")
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write a row for each setting here.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Train every combination of KEY=A,B values, and sum them up.

    The same command again skips the finished trials and resumes the rest.
    """
    with showing_progress() as progress:
        result = mnistlab.run_sweep(
            request.model,
            request.dataset,
            *request.overrides,
            launcher=launcher,
            jobs=jobs,
            csv=csv,
            config_dir=request.config_dir,
            progress=progress,
            **request.flags,
        )
    print_json(result) if as_json else _show(result)
    raise typer.Exit(0 if result.complete else MnistlabError.exit_status)


def print_settings_table(result: Sweep) -> None:
    settings = _sort_by_rank(result)
    ranked = any(each.rank for each in settings)
    rows: list[list[object]] = [
        [
            each.number,
            "\n".join(f"{key}={value}" for key, value in each.values.items()) or "as given",
            len(each.seeds),
            *[each.rank] * ranked,
            *[_figures(each.validation_accuracy)] * ranked,
            _figures(each.test_accuracy),
        ]
        for each in settings
    ]
    headers = ["#", "setting", "seeds", *["rank", "validation accuracy"] * ranked, "test accuracy"]
    print_table(headers, rows, text_columns=2)
    if any(len(each.seeds) > 1 for each in settings):
        out.print("mean ± standard deviation over seeds, and the mean's [95 % interval]", style="dim")
    out.print()


def _sort_by_rank(result: Sweep) -> list[Setting]:
    return sorted(result.settings, key=lambda each: each.rank or len(result.settings) + 1)


def _show(result: Sweep) -> None:
    print_settings_table(result)
    settings = _sort_by_rank(result)
    noisy = [each.number for each in settings if len(each.seeds) > 1]
    for trial in result.trials:
        if trial.error:
            say(f"setting {trial.setting}, {trial.repetition} failed:")
            say(trial.error, 2)
    for note in result.notes:
        say(f"note: {note}")
    name, best = result.sweep_id, [f"{result.sweep_id}:{number}" for number in noisy[:2]]
    print_facts(
        {
            "sweep": f"runs/sweeps/{name}",
            "compare": f"mnistlab compare {' '.join(best)}" if len(best) == 2 else None,
            "share": f"mnistlab bundle {name} -o sweep.zip" if any(each.seeds for each in settings) else None,
        }
    )


def _figures(spread: Spread | None) -> object:
    if spread is None or spread.std is None:
        return spread and spread.mean
    return f"{spread.mean:.4f} ± {spread.std:.4f}\n[{spread.low:.4f}, {spread.high:.4f}]"

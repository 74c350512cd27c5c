"""Under torchrun, rank 0 does the job. The others train along with it, and write nothing."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mnistlab.api.active_run import ActiveRun, load_data, open_run
from mnistlab.config.compose import RunSpec
from mnistlab.errors import InputError
from mnistlab.processes import deferred_signals
from mnistlab.training.checkpoints import Checkpoint
from mnistlab.training.ranks import from_leader


class Briefing(NamedTuple):
    spec: RunSpec
    inputs: tuple[str, dict[str, str]]  # the digests of the data and of the user's modules
    start: Checkpoint


def brief_followers(run: ActiveRun) -> None:
    spec = replace(run.spec, roots=run.sources.roots, parsed=run.spec.config)
    from_leader(Briefing(spec, _inputs(run), run.trainer.checkpoint()))


def follow_leader() -> Any:
    """Return rank 0's result. Signals are left to it too: it saves the run before the job ends."""
    briefing: Briefing = from_leader(None)
    config = briefing.spec.config
    if config.device.name == "cuda":
        device = config.device.model_copy(update={"id": int(os.environ["LOCAL_RANK"])})
        config = config.model_copy(update={"device": device})
    spec = replace(briefing.spec, roots=[*briefing.spec.roots, Path.cwd()], parsed=config)
    with open_run(spec, load_data(config)) as run, deferred_signals():
        if _inputs(run) != briefing.inputs:
            raise InputError(f"rank {os.environ['RANK']} sees other data or model code than rank 0")
        run.trainer.restore(briefing.start)
        run.trainer.fit(lambda _: None)
    return from_leader(None)


def _inputs(run: ActiveRun) -> tuple[str, dict[str, str]]:
    return run.trainer.dataset.digest, run.sources.hashes

"""A process that a sweep starts: it trains trials itself, or hands them to one of Hydra's launchers."""

import logging
import signal
import threading
from typing import Any, NamedTuple

from mnistlab.processes import hang_up, requests
from mnistlab.sweep.launchers import Launcher
from mnistlab.sweep.trial import Task


class Assignment(NamedTuple):
    worker: int  # its number
    tasks: list[Task]  # all of the launch's: local workers claim them one by one
    launcher: Launcher
    overrides: list[str]  # for Hydra


def main() -> None:
    # These are for the sweep to act on: a launcher would kill its workers before they have saved.
    for number in (signal.SIGINT, *hang_up()):
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)
    worker, tasks, launcher, overrides = next(requests())
    status = tasks[0].status

    def stop_with_sweep() -> None:
        next(requests(), None)
        status.stop()

    if not launcher.outlives_sweep:
        threading.Thread(target=stop_with_sweep, daemon=True).start()
    if launcher.is_local:
        logging.basicConfig(level=logging.INFO, format="%(message)s")
        for task in tasks:
            if status.claim(task.trial, worker):
                task()
    else:
        _launch(tasks, overrides)


def _launch(tasks: list[Task], overrides: list[str]) -> None:
    """Not by `hydra.main`, whose command line Python 3.14's argparse refuses."""
    from hydra import initialize
    from hydra.core.global_hydra import GlobalHydra

    def work(config: Any) -> None:
        tasks[config.task]()

    with initialize(version_base="1.3", job_name="mnistlab"):
        hydra = GlobalHydra.instance().hydra
        assert hydra
        hydra.multirun(None, work, [f"+task=range({len(tasks)})", "hydra.mode=MULTIRUN", *overrides])

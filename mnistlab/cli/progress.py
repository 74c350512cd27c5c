"""Progress on stderr, of data and of training: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any, Self

from mnistlab.cli.output import err
from mnistlab.training.events import EpochFinished, Event, Logged, Started, Step

if TYPE_CHECKING:
    from rich.progress import TaskID

    from mnistlab.data.progress import Progress

SECONDS_BETWEEN_LINES = 10
SECONDS_BETWEEN_FRAMES = 0.2


@contextmanager
def showing_progress() -> Iterator[Progress]:
    """A bar on a terminal, and a few plain lines in a log."""
    shown = Bar() if err.is_terminal else Lines()
    try:
        with redirect_stdout(sys.stderr):  # a model that prints must not garble the result
            yield shown
    finally:
        if isinstance(shown, Bar):
            shown.display.stop()


class Bar:
    """One bar that is on screen only while work is under way, so that other displays can follow it."""

    def __init__(self) -> None:
        from rich import progress

        self.display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=err,
            transient=True,
            redirect_stdout=False,
        )
        self.task = self.display.add_task("")
        self.what = ""

    def __call__(self, what: str, done: int, total: int | None) -> None:
        if what != self.what:
            self.display.remove_task(self.task)
            self.task, self.what = self.display.add_task(what, total=total), what
        self.display.update(self.task, completed=done)
        if done == total:
            self.display.stop()
        else:
            self.display.start()


class Lines:
    """A line as each job starts, and more only if it is slow."""

    def __init__(self) -> None:
        self.what = ""
        self.printed_at = 0.0

    def __call__(self, what: str, done: int, total: int | None) -> None:
        if what != self.what:
            err.print(what, soft_wrap=True)
        elif time.monotonic() - self.printed_at > SECONDS_BETWEEN_LINES:
            err.print(f"{what}: {done / total:.0%}" if total else f"{what}: {done:,}", soft_wrap=True)
        else:
            return
        self.what, self.printed_at = what, time.monotonic()


class Monitor:
    """The observer that shows training as it goes."""

    _plan: Started
    _epochs: int
    _task: TaskID

    def __init__(self) -> None:
        from rich import progress

        # Redrawn from the loop: a refresh thread would fight it for the interpreter.
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[figures]}"),
            progress.TimeRemainingColumn(),
            console=err,
            transient=True,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._live, self._drawn = err.is_terminal, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def __call__(self, event: Event) -> None:
        match event:
            case Step() if self._live and self._due(SECONDS_BETWEEN_FRAMES):
                epoch = f"epoch {-(-event.number // self._plan.steps_per_epoch)}/{self._epochs}"
                self._bar.update(self._task, completed=event.number, description=epoch, refresh=True)
            case Logged(step, metrics):
                figures = f"loss {metrics['batch_loss']:.4f}  accuracy {metrics['batch_accuracy']:.4f}"
                self._bar.update(self._task, figures=figures)
                if not self._live and self._due(SECONDS_BETWEEN_LINES):
                    err.print(f"step {step}/{self._plan.total_steps}  {figures}", soft_wrap=True)
            case EpochFinished(metrics):
                shown = next(
                    split for split in ("validation", "test", "train") if f"{split}_accuracy" in metrics
                )
                err.print(
                    f"epoch {metrics['epoch']}/{self._epochs}  loss {metrics['train_loss']:.4f}  "
                    f"{shown} accuracy {metrics[f'{shown}_accuracy']:.4f}  {metrics['elapsed_s']:.1f} s",
                    soft_wrap=True,
                )
            case Started(step, total, per_epoch):
                self._plan, self._epochs = event, -(-total // per_epoch)
                self._task = self._bar.add_task("starting", total=total, completed=step, figures="")
                if self._live:
                    self._bar.start()

    def _due(self, seconds: float) -> bool:
        if due := time.monotonic() - self._drawn >= seconds:
            self._drawn = time.monotonic()
        return due

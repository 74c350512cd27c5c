"""Results and progress in Jupyter."""

import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import fields
from html import escape
from typing import Any

from mnistlab.training.events import EpochFinished, Event, Logged, Started, Step

SECONDS_BETWEEN_FRAMES = 0.25
MOST_ROWS = 10


def _cell(value: object, tag: str = "td") -> str:
    if isinstance(value, list | tuple) and value and all(isinstance(each, Mapping) for each in value):
        keys = list(value[-1])
        text = _table([keys, *([each.get(key, "") for key in keys] for each in value[-MOST_ROWS:])], True)
    elif isinstance(value, list | tuple):
        text = "<br>".join(
            each._repr_html_() if isinstance(each, Shown) else escape(str(each)) for each in value
        )
    elif isinstance(value, Mapping):
        text = _table(value.items())
    else:
        text = escape(f"{value:.4f}" if isinstance(value, float) else str(value))
    return f'<{tag} style="text-align: left">{text}</{tag}>'


def _table(rows: Iterable[Iterable[object]], has_header: bool = False) -> str:
    lines = [
        "".join(_cell(each, "th" if (i if has_header else j) == 0 else "td") for j, each in enumerate(row))
        for i, row in enumerate(rows)
    ]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


class Shown:
    """A dataclass that a notebook shows as a table of the fields that say something."""

    def _repr_html_(self) -> str:
        values = {each.name.replace("_", " "): getattr(self, each.name) for each in fields(self)}  # type: ignore[arg-type]
        return _table((name, value) for name, value in values.items() if value not in (None, [], {}))


class ProgressBar:
    """It observes training, and takes the progress of loading and replaying. Elsewhere it shows nothing."""

    def __init__(self) -> None:
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        self._is_shown = hasattr(shell, "kernel")
        self._handle: Any = None
        self._drawn, self._figures, self._plan = 0.0, "", Started(0, 1, 1, [])

    def observe(self, event: Event) -> None:
        match event:
            case Started():
                self._plan = event
            case Step() if self._is_shown:
                self("training", event.number, self._plan.total_steps)
            case Logged(_, metrics):
                self._figures = f"loss {metrics['batch_loss']:.4f}"
            case EpochFinished(metrics):
                scores = [
                    f"{k.replace('_', ' ')} {v:.4f}" for k, v in metrics.items() if k.endswith("accuracy")
                ]
                self._figures, self._drawn = f"epoch {metrics['epoch']}: {', '.join(scores)}", 0.0
                self("training", int(metrics["step"]), self._plan.total_steps)

    def __call__(self, what: str, done: int, total: int | None) -> None:
        if not self._is_shown or (done != total and time.monotonic() - self._drawn < SECONDS_BETWEEN_FRAMES):
            return
        count = f"{done:,} of {total:,}" if total else f"{done:,}"
        bar = f'<progress value="{done}" max="{total}"></progress>' if total else "<progress></progress>"
        frame = {
            "text/html": f"{escape(what)} {bar} {count} &nbsp; {escape(self._figures)}",
            "text/plain": f"{what}: {count}  {self._figures}",
        }
        if self._handle:
            self._handle.update(frame, raw=True)
        else:
            self._handle = sys.modules["IPython.display"].display(frame, raw=True, display_id=True)
        self._drawn = time.monotonic()

"""A script's losses and named metrics, on their way to the run's journal."""

import math
from collections import defaultdict
from collections.abc import Callable

from mnistlab.records.script import is_timing
from mnistlab.scripts.learning import Update
from mnistlab.training.events import Metrics

EACH_STEP_UNTIL, THEN_EVERY = 1000, 50  # steps whose loss is logged; later ones are logged as means


class Curves:
    """Each metric has one value a step, as MLflow expects."""

    def __init__(self, emit: Callable[[Metrics], None], has_script_context: bool) -> None:
        self.timing_names = set[str]()  # of the metrics that are left out of `claimed`
        self._has_script_context = has_script_context
        self.claimed: list[Metrics] = []  # the script's own, which a replay must give too
        self._emit, self._losses, self._reached = emit, defaultdict[str, list[float]](list), dict[str, int]()

    def add_loss(self, update: Update) -> None:
        if update.loss is not None:
            self._losses["batch_loss" + f"_{update.learner}" * (update.learner > 1)].append(update.loss)
        if update.number <= EACH_STEP_UNTIL or update.number % THEN_EVERY == 0:
            self.flush(update.number)

    def flush(self, step: int) -> None:
        if means := {name: sum(losses) / len(losses) for name, losses in self._losses.items()}:
            self._emit({"step": step, **means})
        self._losses.clear()

    def add_named(self, given: Metrics, step: int) -> None:
        named = {name + "_s" * (name == "time"): value for name, value in given.items() if name != "step"}
        step = max([int(given.get("step", step)), *(self._reached.get(name, -1) + 1 for name in named)])
        self._reached |= dict.fromkeys(named, step)
        self._emit({"step": step, **named})
        self.timing_names.update(name for name in named if is_timing(name, self._has_script_context))
        if checked := {k: v for k, v in named.items() if math.isfinite(v) and k not in self.timing_names}:
            self.claimed.append({"step": step, **checked})

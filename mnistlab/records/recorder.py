"""Keeping the run folder up to date while it trains: the observer of its events, and its log."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mnistlab.records.folder import RunFolder
from mnistlab.records.receipt import MOST_STEPS
from mnistlab.training import checkpoints
from mnistlab.training.checkpoints import Checkpoint
from mnistlab.training.events import Checkpointed, EpochFinished, Event, Logged, Sampled, Started

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, folder: RunFolder, run_id: str | None, keep_checkpoints: int) -> None:
        self._folder, self._run_id, self._keep = folder, run_id, keep_checkpoints
        self._metrics, self._layers = folder.metrics(), folder.layers()

    def __call__(self, event: Event) -> None:
        match event:
            case Logged(step, metrics):
                self._metrics.append({"step": step, "time": time.time(), **metrics})
            case Sampled(step, layers):
                self._layers.append({"step": step, "layers": layers})
            case Checkpointed(checkpoint):
                self.save(checkpoint)
            case EpochFinished(metrics, best, checkpoint):
                self._metrics.append({"time": time.time(), **metrics})
                log.debug("epoch finished: %s", metrics)
                if best:
                    best.save(self._folder / "best.safetensors")
                if checkpoint:
                    self.save(checkpoint)
                self._folder.update(epochs=metrics["epoch"], test_accuracy=metrics.get("test_accuracy"))
            case Started(step, total_steps, _, epochs):
                log.debug("training from step %d of %d", step, total_steps)
                # What was logged after the checkpoint is about to be logged again.
                epoch_ends = {epoch["step"] for epoch in epochs}
                for journal in (self._metrics, self._layers):
                    journal.keep(lambda e: e["step"] in epoch_ends if "epoch" in e else e["step"] <= step)
                if total_steps > MOST_STEPS:
                    log.warning("past %s steps a receipt is too large to verify or use", f"{MOST_STEPS:,}")

    def save(self, checkpoint: Checkpoint) -> None:
        named = checkpoint._replace(extras={"run_id": self._run_id} | checkpoint.extras)
        checkpoints.save(self._folder / "checkpoints", named, self._keep)


class _LogFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the run's own error says so, with no traceback."""


@contextmanager
def logging_to(folder: RunFolder) -> Iterator[None]:
    """Everything that mnistlab logs also goes to the run's log."""
    logger = logging.getLogger("mnistlab")
    handler = _LogFile(folder / "log.txt", encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    # Any handler of ours stops Python from printing warnings by itself.
    handlers = [handler] if logger.hasHandlers() else [handler, logging.lastResort or handler]
    level, logger.handlers = logger.level, [*logger.handlers, *handlers]
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.handlers = [other for other in logger.handlers if other not in handlers]
        logger.setLevel(level)
        with suppress(OSError):
            handler.close()

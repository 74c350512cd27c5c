"""Running a script in this process as `python` would, with the instrumentation installed."""

import atexit
import builtins
import gc
import os
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from mnistlab.processes import finalizers_needed
from mnistlab.records.environment import environment
from mnistlab.records.receipt import Guarantee, Receipt, Setup
from mnistlab.scripts import metrics
from mnistlab.scripts.curves import Curves
from mnistlab.scripts.instrumentation import ProcessSettings, instrument_process, instrument_torch
from mnistlab.scripts.learning import Learning, Update
from mnistlab.scripts.recording.evaluation import EvaluationRecorder
from mnistlab.scripts.recording.file_record import FileRecord, FileRecorder
from mnistlab.training.events import Metrics

# The number of new objects after which Python collects garbage: while the script imports, and otherwise.
IMPORT_GC_THRESHOLD, DEFAULT_GC_THRESHOLD = 100_000, gc.get_threshold()[0]


@dataclass(frozen=True)
class ExitStatus:
    code: int = 0  # below 0, a signal
    error: str | None = None


class Execution:
    """It changes the process irreversibly, so a process has at most one."""

    def __init__(
        self,
        setup: Setup,
        settings: ProcessSettings,
        on_update: Callable[[Update], None] = lambda _: None,
        on_metrics: Callable[[Metrics], None] = lambda _: None,
    ) -> None:
        assert setup.script
        self._setup, self._script, self._process_id = setup, setup.script, os.getpid()
        self._on_update, self._is_on_gpu = on_update, False
        self.curves = Curves(on_metrics, settings.has_script_context)
        self.log = instrument_process(settings, setup.config["seed"])
        self._file_recorder = FileRecorder(
            self.log, self._script.file, settings.monitor_id is not None, settings.has_script_context
        )
        self._torch = instrument_torch(settings, self.log, setup.environment.threads, is_child=False)
        self._learning = Learning(self._on_step, lambda: self._torch.record_fallback("an optimizer's step"))
        self._evaluation = EvaluationRecorder(self.log.classifier)
        metrics.listeners.append(self._on_metrics)

    def _on_step(self, update: Update) -> None:
        if update.number == 1:
            self.log.add_note("phase", "training")
            if gc.get_threshold()[0] == IMPORT_GC_THRESHOLD:
                gc.set_threshold(DEFAULT_GC_THRESHOLD)
        self._is_on_gpu |= not update.on_cpu
        self._torch.on_step_end()
        self.curves.add_loss(update)
        self._on_update(update)

    def _on_metrics(self, values: Metrics, step: int | None) -> None:
        if os.getpid() == self._process_id:
            self.curves.add_named(values, len(self._learning.digests) if step is None else step)

    def run(self, path: str, argv: Sequence[str], import_paths: Sequence[str] = ()) -> ExitStatus:
        """Execute the file `path` as `__main__`. Afterwards its threads and `atexit` functions are done."""
        main, previous = ModuleType("__main__"), (sys.argv, sys.modules["__main__"])  # which must stay alive
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __loader__=loader, __cached__=None, __builtins__=builtins)
        sys.argv, sys.modules["__main__"] = list(argv), main
        sys.path[: not sys.flags.safe_path] = [os.path.dirname(path)]
        sys.path += import_paths
        self._args = argv[1:]
        gc.set_threshold(IMPORT_GC_THRESHOLD)
        finalizers_needed.set()  # they flush the files that the script leaves open
        atexit.register(self._torch.close)  # after the script's own, and before torch is torn down
        status = _execute_file(path, main)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):
                stream.flush()
        if os.getpid() != self._process_id:  # the script has forked by itself
            os._exit(status.code)
        sys.argv = previous[0]
        return status

    def create_receipt(self, record: Receipt | None = None) -> tuple[Receipt, FileRecord]:
        """The files that `record` names count too, as a replay may stop before it has read them."""
        learning = self._learning
        fingerprint = learning.finish()
        self.curves.flush(len(learning.digests))
        files = self._file_recorder.finish(self._args, record)
        fallback_reason = self._torch.fallback_reason or next(iter(self.log.notes["fallback"]), None)
        self._is_on_gpu |= bool(fallback_reason) and torch.cuda.is_initialized()  # such as for its features
        guarantee, reason = self._get_guarantee(fallback_reason)
        with self.log.suspend():
            initial = self._setup.environment
            final = environment(
                initial.threads, files.sources.distributions(), git=False, gpu=0 if self._is_on_gpu else None
            )
        results: dict[str, Any] = {
            "sources": files.sources.hashes,
            "environment": final.model_copy(update={"git": initial.git, "numpy_setup": initial.numpy_setup}),
            "start": learning.start,
        }
        receipt = Receipt(
            **dict(self._setup) | results | files.receipt_fields,
            guarantee=guarantee,
            native_because=reason,
            engine="native" if fallback_reason else "general",
            epochs=self.curves.claimed,
            weights=None,
            best_weights=None,
            fingerprint=fingerprint,
            digests=learning.digests,
            evaluations=self._evaluation.get_evaluations(),
        )
        return receipt, files

    def _get_guarantee(self, fallback_reason: str | None) -> tuple[Guarantee, str | None]:
        if not self._learning.digests:
            return "none", "the script trained nothing in its own process"
        if not self._is_on_gpu:
            reason = fallback_reason or next(iter(self.log.notes["host dependence"]), None)
            return "same-setup" if reason else "portable", reason
        if torch.get_deterministic_debug_mode() == 2 and not torch.backends.cudnn.benchmark:
            return "same-setup", "a GPU"
        return "none", "a GPU, without torch.use_deterministic_algorithms(True)"


def _execute_file(path: str, main: ModuleType) -> ExitStatus:
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            code = (stop.code or 0) % 256 if os.name != "nt" else stop.code or 0
            return ExitStatus(code, f"it exited with status {code}" if code else None)
        print(stop.code, file=sys.stderr)
        return ExitStatus(1, str(stop.code))
    except BaseException as error:
        assert error.__traceback__
        sys.excepthook(type(error), error, error.with_traceback(error.__traceback__.tb_next).__traceback__)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return ExitStatus(-2 if isinstance(error, KeyboardInterrupt) else 1, summary)
    return ExitStatus()

"""Finding by experiment which of a script's results measure time: they scale with the clock's rate."""

import sys
import time
import timeit
from collections.abc import Sequence
from typing import Any

from mnistlab.records.receipt import Receipt
from mnistlab.records.tensor_files import TensorSummary
from mnistlab.scripts.patching import Wrapper, wrap_function
from mnistlab.scripts.path_classifier import PathClassifier

CLOCK_FACTOR = 100  # at which a timestamp is still a valid date
TOLERANCE = 8  # the factor by which a timing may vary between two replays
TIMED_STAGES = ("metrics", "saved tensors")  # in which a difference may be a timing
CLOCKS = ("time", "perf_counter", "monotonic", "process_time")


def accelerate_clocks(classifier: PathClassifier) -> None:
    """Multiply each clock reading that the user's own code takes by `CLOCK_FACTOR`."""

    def read_clock(original: Wrapper) -> Any:
        return original() * (CLOCK_FACTOR if classifier.is_user_frame(sys._getframe(2)) else 1)

    wrap_function(timeit, "default_timer", read_clock)
    for name in CLOCKS:
        wrap_function(time, name, read_clock)
        wrap_function(time, f"{name}_ns", read_clock)


def _scales_with_clock(normal: Sequence[float], accelerated: Sequence[float]) -> bool:
    """Return whether some values differ, and each of them by about `CLOCK_FACTOR` or its inverse."""
    if len(normal) != len(accelerated):
        return False
    pairs = [(a, b) for a, b in zip(normal, accelerated, strict=True) if a != b]
    ratios = [max(a / b, b / a) if a > 0 and b > 0 else 0 for a, b in pairs]
    return bool(ratios) and all(CLOCK_FACTOR / TOLERANCE <= x <= CLOCK_FACTOR * TOLERANCE for x in ratios)


def find_timing_metrics(normal: Receipt, accelerated: Receipt) -> set[str]:
    def list_values(receipt: Receipt, name: str) -> list[float]:
        return [entry[name] for entry in receipt.epochs if name in entry]

    names = {name for entry in normal.epochs for name in entry} - {"step", "test_accuracy"}
    return {
        name for name in names if _scales_with_clock(*(list_values(r, name) for r in (normal, accelerated)))
    }


def find_timing_files(normal: dict[str, TensorSummary], accelerated: dict[str, TensorSummary]) -> set[int]:
    """Return the indices of the tensor files in which only timings differ. A name may hold a date."""
    pairs = enumerate(zip(normal.values(), accelerated.values(), strict=False))
    return {
        index
        for index, (a, b) in pairs
        if a.large_digest == b.large_digest and _scales_with_clock(a.small_values, b.small_values)
    }

"""`mnistlab.log`. It imports nothing heavy, as scripts call it under plain `python` too."""

from collections.abc import Callable, Mapping
from typing import Any

from mnistlab.errors import InputError

# Of the script that `mnistlab run` is running in this process.
listeners: list[Callable[[dict[str, float], int | None], None]] = []


def log(
    metrics: Mapping[str, Any] | str | None = None,
    value: Any = None,
    /,
    step: int | None = None,
    **named: Any,
) -> None:
    """Add metrics to the run: `log(test_accuracy=0.98)`, `log({"val/loss": 0.1})` or `log("lr", 0.1)`.

    `step` is by default the number of optimizer steps so far. Outside `mnistlab run` nothing is kept.
    """
    numbers = {}
    for name, given in (
        dict({metrics: value} if isinstance(metrics, str) else metrics or {}) | named
    ).items():
        try:
            numbers[str(name)] = float(given.item() if hasattr(given, "item") else given + 0)
        except TypeError, ValueError, RuntimeError:
            raise InputError(f"the metric {name} is {given!r:.60}\nGive one number") from None
    for listener in listeners:
        listener(numbers, step)

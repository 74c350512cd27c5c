"""Time spent in each portable operation."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mnistlab.numerics.fast.operations import Operation
from mnistlab.numerics.fast.tape import Gradient, Node, Step, propagate


class Profile:
    """A value that is fused into a later operation is computed, and so timed, there."""

    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()
        self._labels: dict[int, str] = {}

    @contextmanager
    def timing(self, label: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[label] += time.perf_counter() - start  # type: ignore[assignment]

    def forward(self, operation: Operation, args: list[Any], kwargs: dict[str, Any]) -> Any:
        shapes = (
            "x".join(map(str, node.shape[i == 0 :]))
            for i, node in enumerate(args[:2])
            if isinstance(node, Node)
        )
        label = " ".join([operation.name, *shapes])
        with self.timing(label):
            result = operation.function(*args, **kwargs)
        if isinstance(result, Node) and result.learns:
            self._labels[result.birth] = label
        return result

    def backward(self, step: Step, gradient: Gradient) -> Any:
        with self.timing(f"{self._labels.pop(step.birth, 'other')} backward"):
            return propagate(step, gradient)

"""Reverse-mode differentiation with a fixed order.

Nodes are visited newest first, and a node with several consumers adds their gradients in that order. Fusion
never changes this graph: it only lets a node skip computing a value that nobody asks for.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from mnistlab.numerics.kernels import formulas
from mnistlab.numerics.kernels.pooling import Windows
from mnistlab.numerics.kernels.strided import apply, flat
from mnistlab.numerics.runtime import buffers
from mnistlab.numerics.runtime.buffers import Array, Shape, shaped
from mnistlab.numerics.runtime.lanes import LINEAR
from mnistlab.numerics.runtime.threads import settle

_births = itertools.count()


class Pooled(NamedTuple):
    """The gradient of a 2x2 max-pool's input, still in the shape of its output."""

    values: Array
    winners: Array
    output: Array
    windows: Windows

    def dense(self) -> Array:
        return self.windows.unpool(self.values, self.winners)


class Gated(NamedTuple):
    """The gradient of a ReLU's output, not yet stopped where that was 0 or at its ceiling."""

    values: Array
    output: Callable[[], Array]
    ceiling: float

    def dense(self) -> Array:
        return apply(formulas.clamp_gradient, self.values, self.output(), q=self.ceiling)


Gradient = Array | Pooled | Gated


class Step(NamedTuple):
    """A node's place in the graph. It holds no value, so only what `backward` needs stays in memory."""

    birth: int
    links: list[Any]  # the inputs' steps, and `backward`; nothing for a leaf, or once it has been taken
    takes: type | None  # the unfinished kind of gradient that `backward` can use as it is
    queues: bool  # whether `backward` leaves all reading to kernels, so the queue need not be settled first


class Node:
    """One immutable float32 value. `backward` maps its gradient to one gradient for each input."""

    __slots__ = ("_memory", "_value", "birth", "home", "learns", "recipe", "shape", "step")

    def __init__(
        self,
        value: Array | Recipe,
        inputs: tuple[Node | None, ...] = (),
        backward: Callable[[Any], Iterable[Gradient | None]] | None = None,
        takes: type | None = None,
        queues: bool = False,
    ) -> None:
        self.recipe: Recipe | None = value if isinstance(value, Recipe) else None
        self._value: Array | None = None if isinstance(value, Recipe) else value
        self._memory: Array | None = None
        self.shape: Shape = value.shape
        self.birth = next(_births)
        sources = [node.step if node and node.learns else None for node in inputs]
        self.learns: bool = any(sources)
        self.step: Step = Step(self.birth, [sources, backward] if self.learns else [], takes, queues)
        self.home: Array | None = None  # where a parameter's gradient belongs, until it has one

    @property
    def value(self) -> Array:
        """For NumPy to read."""
        value = self.promised
        settle()
        return value

    @property
    def promised(self) -> Array:
        """Where the value will be, once the queued kernels have run."""
        if self._value is None:
            self._value = shaped(self.memory, self.shape)
        return self._value

    @property
    def memory(self) -> Array:
        """The value as kernels read it."""
        if self._memory is None:
            self._memory = self.recipe.compute(LINEAR) if self.recipe else flat(self.promised)
            self.recipe = self._value = None
        return self._memory

    def gradient_memory(self) -> Array:
        """Where to compute this node's gradient. The first one of a parameter needs no copy."""
        home, self.home = self.home, None
        return buffers.allocate(math.prod(self.shape)) if home is None else home


class Recipe(NamedTuple):
    """A value yet to be computed, with a ReLU's ceiling. `pooled` gives its 2x2 maxima and their winners."""

    shape: Shape
    compute: Callable[[float], Array]
    pooled: Callable[[float], tuple[Array, Array]] | None = None


def dense(gradient: Gradient) -> Array:
    return gradient.dense() if isinstance(gradient, tuple) else gradient


def propagate(step: Step, gradient: Gradient) -> Iterable[Gradient | None]:
    gradient = gradient if type(gradient) is step.takes else dense(gradient)
    if not step.queues:
        settle()
    return step.links[1](gradient)


def differentiate(loss: Node, take: Callable[..., Any] = propagate) -> dict[int, Array]:
    """A scalar's gradient by each leaf that it depends on, by birth and as queued work. Frees the graph."""
    gradients: dict[int, Gradient] = {loss.birth: np.array(1, np.float32)}
    waiting = [(-loss.birth, loss.step)] if loss.learns else []
    leaves = {}
    while waiting:
        _, step = heapq.heappop(waiting)
        if not step.links:
            leaves[step.birth] = dense(gradients.pop(step.birth))
            continue
        for source, gradient in zip(step.links[0], take(step, gradients.pop(step.birth)), strict=True):
            if source is None or gradient is None:
                continue
            if source.birth in gradients:
                gradient = apply(formulas.add, dense(gradients[source.birth]), dense(gradient))
            else:
                heapq.heappush(waiting, (-source.birth, source))
            gradients[source.birth] = gradient
        step.links.clear()
    return leaves

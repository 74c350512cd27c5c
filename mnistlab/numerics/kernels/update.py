"""The update rules, and the kernel that applies one and takes the step's digest on the way.

Each rule is written once: for float32 scalars inside the kernel, and for whole torch tensors. It maps
(weight, gradient, state, coefficients) to (weight, state). Constants such as 1 - beta arrive as coefficients,
because a Python literal would promote the arithmetic to float64.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.extending import overload, register_jitable

from mnistlab.numerics.runtime.buffers import Array
from mnistlab.numerics.runtime.jit import Floats, Ints, Table, inner
from mnistlab.numerics.runtime.lanes import square_root
from mnistlab.numerics.runtime.threads import Kernel, require

SPAN = 8192  # most elements in a task
SMALLEST_NORMAL = np.float32(np.finfo(np.float32).tiny)
Rule = Callable[..., tuple[Any, ...]]
Values = tuple[Any, ...]


def sqrt(x: Any) -> Any:
    return x.sqrt()


@overload(sqrt)
def _scalar_sqrt(x: Any) -> Any:
    def root(x: Any) -> Any:
        return square_root(x)

    return root


def sgd(w: Any, g: Any, state: Values, k: Values) -> Values:
    lr, momentum = k
    v = momentum * state[0] + g
    return w - lr * v, (v,)


def momentum(w: Any, g: Any, state: Values, k: Values) -> Values:
    lr, momentum = k
    v = momentum * state[0] - lr * g
    return w + v, (v,)


def nesterov(w: Any, g: Any, state: Values, k: Values) -> Values:
    lr, momentum = k
    v = momentum * state[0] + g
    return w - lr * (g + momentum * v), (v,)


def adagrad(w: Any, g: Any, state: Values, k: Values) -> Values:
    lr, eps = k
    squares = state[0] + g * g
    return w - lr * g / (sqrt(squares) + eps), (squares,)


def adadelta(w: Any, g: Any, state: Values, k: Values) -> Values:
    lr, keep, mix, eps = k
    squares = keep * state[0] + mix * g * g
    delta = sqrt(state[1] + eps) / sqrt(squares + eps) * g
    return w - lr * delta, (squares, keep * state[1] + mix * delta * delta)


def rmsprop(w: Any, g: Any, state: Values, k: Values) -> Values:
    lr, keep, mix, eps = k
    squares = keep * state[0] + mix * g * g
    return w - lr * g / (sqrt(squares) + eps), (squares,)


def rmsprop_graves(w: Any, g: Any, state: Values, k: Values) -> Values:
    lr, keep, mix, momentum, eps = k
    squares, mean = keep * state[0] + mix * g * g, keep * state[1] + mix * g
    delta = momentum * state[2] - lr * g / sqrt(abs(squares - mean * mean) + eps)  # rounding can dip below 0
    return w + delta, (squares, mean, delta)


def adam(w: Any, g: Any, state: Values, k: Values) -> Values:
    step_size, keep1, mix1, keep2, mix2, correction, eps, shrink = k
    mean, squares = keep1 * state[0] + mix1 * g, keep2 * state[1] + mix2 * g * g
    return shrink * w - step_size * mean / (sqrt(squares) * correction + eps), (mean, squares)


@register_jitable
def position_key(position: Any) -> Any:
    """An odd 32-bit multiplier, so that a change to any one element changes the digest."""
    mixed = (position * 0x2C1B3C6D) & 0xFFFFFFFF
    return (mixed ^ (mixed >> 15)) | 1


@inner
def _weigh(value: float, key: int, slot: int) -> Any:
    return np.uint64(np.float32(value).view(np.uint32)) * np.uint64(np.uint32(key ^ (slot << 29)))


@cache
def _update_kernel(rule: Rule, slots: int, coefficients: int) -> Kernel:
    apply = inner(rule)
    blank_state, blank_coefficients = (np.float32(0),) * slots, (np.float32(0),) * coefficients

    def update(
        task: int, spans: Table, state: Floats, gradient: Floats, values: Floats, digests: Ints
    ) -> None:
        first, end, size = spans[task, 0], spans[task, 1], len(gradient)
        scale, decay, k = values[0], values[1], blank_coefficients
        for j in range(coefficients):
            k = tuple_setitem(k, j, values[2 + j])
        digest = np.uint64(0)
        if spans[task, 2]:
            for i in range(np.uint64(first), np.uint64(end)):
                old = blank_state
                for s in range(slots):
                    old = tuple_setitem(old, s, state[np.uint64((s + 1) * size) + i])
                w, new = apply(state[i], scale * gradient[i] + decay * state[i], old, k)
                # Idle momentum, and weights under decay alone, would sink into slow denormals.
                state[i] = w = np.float32(0) if abs(w) < SMALLEST_NORMAL else w
                key = position_key(np.int64(i))
                digest += _weigh(w, key, 0)
                for s in range(slots):
                    value = np.float32(0) if abs(new[s]) < SMALLEST_NORMAL else new[s]
                    state[np.uint64((s + 1) * size) + i] = value
                    digest += _weigh(value, key, s + 1)
        else:
            for s in range(slots + 1):
                for i in range(np.uint64(first), np.uint64(end)):
                    digest += _weigh(state[np.uint64(s * size) + i], position_key(np.int64(i)), s)
        digests[task] = digest

    return Kernel(update, f"update_{rule.__name__}")


def update(rule: Rule, spans: Table, state: Array, gradient: Array, values: list[float]) -> int:
    """Update the spans (first, end, has a gradient) and return the digest of all of them.

    `state` is the weights followed by each slot of the rule's state; `values` is the gradient's scale, the
    weight decay and then the rule's coefficients. Spans are in ascending order.
    """
    slots, rest = divmod(len(state) - len(gradient), len(gradient))
    require(rest == 0 and spans[-1, 1] <= len(gradient), "an update")
    digests = np.empty(len(spans), np.int64)
    kernel = _update_kernel(rule, slots, len(values) - 2)
    kernel(len(spans), spans, state, gradient, np.array(values, np.float32), digests)
    return int(np.add.reduce(digests.view(np.uint64)))

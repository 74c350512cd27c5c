"""Losses over [batch, classes] scores and integer labels."""

import math

import numpy as np

from mnistlab.numerics import NotPortable
from mnistlab.numerics.fast.ops.arithmetic import div, mean, mul, sub, times, total
from mnistlab.numerics.fast.tape import Node, Recipe
from mnistlab.numerics.kernels import entropy, formulas
from mnistlab.numerics.kernels.strided import apply, flat
from mnistlab.numerics.runtime.blocks import in_block
from mnistlab.numerics.runtime.buffers import Array, zeros
from mnistlab.numerics.runtime.threads import settle


def _labels(input: Node, target: object, ignore_index: int) -> np.ndarray:
    if len(input.shape) != 2 or not isinstance(target, np.ndarray) or ignore_index >= 0:
        raise NotPortable("a loss with soft labels, ignored labels or more than two axes")
    if target.shape != input.shape[:1]:
        raise ValueError(f"{input.shape[0]} rows of scores were given {len(target)} labels")
    return np.ascontiguousarray(target, np.int64)


def _reduced(losses: Node, weight: Node | None, labels: np.ndarray, reduction: str) -> Node:
    shares = Node(weight.value[labels] if weight else np.ones(len(labels), np.float32))
    losses = mul(losses, shares)
    if reduction == "none":
        return losses
    return total(losses) if reduction == "sum" else div(total(losses), total(shares))


def cross_entropy(
    input: Node,
    target: np.ndarray,
    weight: Node | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Node:
    labels = _labels(input, target, ignore_index)
    if weight and label_smoothing:
        raise NotPortable("cross_entropy with both class weights and label smoothing")
    losses, slopes = entropy.cross_entropy(input.memory, labels, label_smoothing)
    if weight or reduction != "mean":
        each = Node(losses, (input,), lambda g: (slopes.reshape(input.shape) * g[:, None],))
        return _reduced(each, weight, labels, reduction)

    def average(ceiling: float) -> Array:
        settle()
        memory = flat(np.array(math.fsum(losses.tolist()) / len(labels), np.float32))
        return apply(formulas.clamp, memory, q=ceiling) if ceiling else memory

    def backward(gradient: Array) -> tuple[Array]:
        if in_block(gradient):  # or no kernel can be writing it
            settle()
        return (times(slopes, np.asarray(gradient / len(labels))).reshape(input.shape),)

    # Nobody needs the mean before the step's end, so the backward pass can join the queue at once.
    return Node(Recipe((), average), (input,), backward, queues=True)


def nll_loss(
    input: Node,
    target: np.ndarray,
    weight: Node | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Node:
    labels = _labels(input, target, ignore_index)
    if labels.min() < 0:  # NumPy would count from the end
        raise NotPortable("a loss with ignored labels")
    picked = (np.arange(len(labels)), labels)

    def backward(gradient: Array) -> tuple[Array]:
        spread = zeros(input.value.size).reshape(input.shape)
        spread[picked] = -gradient
        return (spread,)

    return _reduced(Node(-input.value[picked], (input,), backward), weight, labels, reduction)


def mse_loss(input: Node, target: Node, reduction: str = "mean") -> Node:
    difference = sub(input, target)
    squares = mul(difference, difference)
    return squares if reduction == "none" else total(squares) if reduction == "sum" else mean(squares)

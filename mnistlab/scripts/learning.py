"""A script's steps: each update of its weights, with the batches and the losses that led to it."""

import math
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mnistlab.records.script import step_digest
from mnistlab.scripts.holdings import Holdings, fingerprint, values_of
from mnistlab.scripts.patching import Wrapper, wrap_function


class Update(NamedTuple):
    number: int  # from 1
    digest: int
    learner: int  # which optimizer, from 1
    loss: float | None  # the sum of those since the step before
    on_cpu: bool


def hash_tensors(tensors: Iterable[Tensor], seed: int = 0) -> int:
    for x in tensors:
        if not x.is_cpu:  # so that only a number has to come back from a GPU
            x = x.detach().to_dense().float().view(torch.int32).sum()
        seed = xxhash.xxh3_64_intdigest(values_of(x).data, seed)
    return seed


def _leaves(roots: list[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from these gives a gradient."""
    nodes = [root.grad_fn for root in roots if root.grad_fn]
    seen = set(nodes)
    for node in nodes:
        new = [each for each in dict.fromkeys(n for n, _ in node.next_functions) if each and each not in seen]
        nodes += new
        seen.update(new)
    return [node.variable for node in nodes if hasattr(node, "variable")]


class Learning:
    """Until a script has an optimizer, a backward pass whose leaves then change counts as a step."""

    def __init__(self, on_update: Callable[[Update], None], elsewhere: Callable[[], None]) -> None:
        self.digests: list[int] = []
        self.start = ""  # the fingerprint of the weights that the first step changes, before it
        self._on_update, self._elsewhere, self._process = on_update, elsewhere, os.getpid()
        self._holdings, self._numbers = Holdings(), WeakKeyDictionary[object, int]()
        self._learners, self._batches = 0, 0
        self._losses: list[float] = []
        self._losses_before_closure: int | None = None
        self._has_optimizer = False
        self._by_hand: tuple[list[Tensor], int] | None = None  # the last pass's leaves, and their hash
        wrap_function(torch.autograd, "backward", self._on_backward)
        wrap_function(_BaseDataLoaderIter, "__next__", self._on_batch)
        wrap_function(Optimizer, "__init__", self._on_optimizer)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def finish(self) -> str:
        """The fingerprint of all that was trained."""
        self._notice_update_by_hand()
        return self._holdings.fingerprint()

    def _on_optimizer(self, original: Wrapper, *args: Any, **kwargs: Any) -> None:
        self._notice_update_by_hand()
        self._has_optimizer = True
        original(*args, **kwargs)

    def _on_batch(self, original: Wrapper, batches: object) -> Any:
        batch = original(batches)
        is_flat = type(batch) in (list, tuple) and all(type(each) is Tensor for each in batch)
        parts = batch if is_flat else tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
        self._batches = hash_tensors(
            [x for x in parts if isinstance(x, Tensor) and not x.is_nested], self._batches
        )
        return batch

    def _on_backward(self, original: Wrapper, tensors: Any, *args: Any, **kwargs: Any) -> None:
        given = [tensors] if isinstance(tensors, Tensor) else tree_leaves(tensors)
        roots = [x for x in given if isinstance(x, Tensor)]
        is_outermost = torch._C._current_graph_task_id() < 0  # checkpointing nests them
        if is_outermost and not self._has_optimizer:
            self._notice_update_by_hand()
            self._by_hand = (leaves := _leaves(roots)), hash_tensors(leaves)
            self.start = self.start or fingerprint(leaves)
        original(tensors, *args, **kwargs)
        # An optimizer such as L-BFGS calls its closure several times. The first call has the step's loss.
        if is_outermost and self._losses_before_closure in (None, len(self._losses)):
            self._losses += [float(x.item().real) for x in roots if x.numel() == 1]

    def _notice_update_by_hand(self) -> None:
        if self._by_hand:
            (leaves, before), self._by_hand = self._by_hand, None
            if hash_tensors(leaves) != before:
                self._step(self, leaves)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._losses_before_closure = len(self._losses)
        if not self.digests:
            self.start = fingerprint(x for group in optimizer.param_groups for x in group["params"])

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._losses_before_closure = None
        tensors = [x for group in optimizer.param_groups for x in group["params"]]
        self._step(optimizer, [x for x in tensors if x.requires_grad])

    def _step(self, learner: object, tensors: list[Tensor]) -> None:
        if os.getpid() != self._process:
            self._elsewhere()
            return
        if learner not in self._numbers:
            self._numbers[learner] = self._learners = self._learners + 1
        self._holdings.add(learner, tensors)
        losses = xxhash.xxh3_64_intdigest(repr(self._losses).encode())
        self.digests.append(digest := step_digest(self._batches, losses, hash_tensors(tensors)))
        finite = self._losses and all(map(math.isfinite, self._losses))
        loss = math.fsum(self._losses) if finite else math.nan if self._losses else None
        self._batches, self._losses = 0, []
        on_cpu = all(x.is_cpu for x in tensors)
        self._on_update(Update(len(self.digests), digest, self._numbers[learner], loss, on_cpu))

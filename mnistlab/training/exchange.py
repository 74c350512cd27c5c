"""Taking a batch in parts, each by a rank. One process may play several ranks, which is accumulation.

Sums across ranks go in rank order.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from mnistlab.config.schema import Config
from mnistlab.data.batches import Batch
from mnistlab.errors import InputError
from mnistlab.training.checkpoints import Snapshot
from mnistlab.training.engines import AutoEngine, Output
from mnistlab.training.events import Metrics, Step
from mnistlab.training.ranks import Group, is_joined

PARTS = 8  # with partial exchange, the weights are averaged one such part a step...
SETTLE_EVERY = 64  # ...and the whole state this often, so that there is one state to save


def for_config(config: Config, engine: AutoEngine, total_steps: int, steps_per_epoch: int) -> Exchange:
    if config.parts == 1 and not is_joined():
        return Exchange()
    if config.distributed.exchange == "partial":
        return WeightExchange(config, engine, total_steps, steps_per_epoch)
    return GradientExchange(config, engine)


def total(losses: Sequence[float]) -> float:
    return math.fsum(losses) if all(map(math.isfinite, losses)) else math.nan


class Exchange:
    """With one rank there is nothing to exchange."""

    ranks_agree = True  # whether they have one state, which can be saved

    def split(self, batch: Batch, done: int) -> Iterator[tuple[Batch, int]]:
        """The shares that this process takes, each with the number that keys its random draws."""
        yield batch, done

    def reduce(self, output: Output, learned: set[str]) -> set[str] | None:
        """Take a share's gradients. If the state is now to be updated, say which parameters have one."""
        self._output = output
        return learned

    def updated(self, digest: int | Tensor) -> None:
        self._digest = digest

    def result(self, number: int, samples: int, lr: float) -> Callable[[], Step]:
        output, digest = self._output, self._digest
        del self._output  # so that the next step can reuse its memory
        return lambda: Step(
            number, output.loss, output.correct, samples, lr, int(digest) % (1 << 64), output.metrics
        )

    def map[T](self, score: Callable[[Batch, int], T], batches: Callable[[], Iterator[Batch]]) -> list[T]:
        return [score(batch, number) for number, batch in enumerate(batches())]


class Local(NamedTuple):
    """What a pass changes in the rank that takes it. Every rank takes over rank 0's."""

    buffers: list[Tensor]
    attributes: Snapshot


class Share(NamedTuple):
    """What a rank tells the others of its pass."""

    loss: float  # weighted by the share's size
    metrics: Metrics  # likewise
    correct: int
    learned: set[str]
    engine: str
    local: Local | None  # rank 0's


class DataParallel(Exchange):
    """Each process plays its ranks in turn."""

    def __init__(self, config: Config, engine: AutoEngine) -> None:
        self._engine, self._group = engine, Group(config.parts)

    def split(self, batch: Batch, done: int) -> Iterator[tuple[Batch, int]]:
        count, size = len(batch.labels), self._group.size
        self._shares: list[Share] = []
        for rank in self._turns():
            first, end = -(-count * rank // size), -(-count * (rank + 1) // size)  # rank 0 always has some
            self._rank, self._weight = rank, (end - first) / count
            yield batch.part(slice(first, end)), done * size + rank

    def result(self, number: int, samples: int, lr: float) -> Callable[[], Step]:
        loss, correct = (
            total([each.loss for each in self._shares]),
            sum(each.correct for each in self._shares),
        )
        names = dict.fromkeys(name for each in self._shares for name in each.metrics)
        metrics = {name: total([each.metrics.get(name, 0) for each in self._shares]) for name in names}
        return lambda: Step(number, loss, correct, samples, lr, int(self._digest) % (1 << 64), metrics)

    def map[T](self, score: Callable[[Batch, int], T], batches: Callable[[], Iterator[Batch]]) -> list[T]:
        mine = []
        for rank in self._turns():
            numbered = islice(enumerate(batches()), rank, None, self._group.size)
            mine.append(({i: score(batch, i) for i, batch in numbered}, self._local_to_send(rank)))
        everyone = self._group.gather(mine)
        self._take_over(everyone[0][1])
        return [scored for _, scored in sorted(item for part, _ in everyone for item in part.items())]

    def _turns(self) -> Iterator[int]:
        before = self._local()
        for rank in self._group.ranks:
            self._enter(rank)
            self._set_local(before)
            yield rank

    def _enter(self, rank: int) -> None:
        pass

    def _note(self, output: Output, learned: set[str]) -> None:
        local = self._local_to_send(self._rank)
        metrics = {name: value * self._weight for name, value in output.metrics.items()}
        self._shares.append(
            Share(output.loss * self._weight, metrics, output.correct, learned, self._engine.name, local)
        )

    def _gather(self) -> None:
        self._shares = self._group.gather(self._shares)
        self._engine.pin()
        if len({share.engine for share in self._shares}) > 1:
            raise InputError(
                "only some ranks met an operation that has no portable form\nUse numerics=native"
            )

    def _local(self) -> Local:
        return Local(self._engine.state.copy_of_buffers(), self._engine.snapshot())

    def _set_local(self, local: Local) -> None:
        self._engine.restore(local.attributes)
        self._engine.state.load_buffers(local.buffers)

    def _local_to_send(self, rank: int) -> Local | None:
        if rank:
            return None
        buffers, attributes = self._local()
        return Local(buffers, attributes._replace(alive={}) if self._group.is_real else attributes)

    def _take_over(self, local: Local | None) -> None:
        assert local
        buffers, attributes = local
        if attributes.unsaved and self._group.is_real:  # what cannot be sent stays as this rank has it
            attributes = attributes._replace(alive=self._engine.snapshot().alive)
        self._set_local(Local(buffers, attributes))


class GradientExchange(DataParallel):
    """The ranks add up their gradients, and all take the same update."""

    def __init__(self, config: Config, engine: AutoEngine) -> None:
        super().__init__(config, engine)
        self._dtype = torch.float16 if config.distributed.exchange == "half" else torch.float32
        self._gradients: list[Tensor] = []

    def reduce(self, output: Output, learned: set[str]) -> set[str] | None:
        self._note(output, learned)
        gradient = self._engine.state.gradient
        self._gradients.append((gradient * self._weight).to(self._dtype))
        if not self._group.is_real:  # the same sum, without keeping its terms
            self._gradients = [_ordered_sum(self._gradients)]
        if self._rank != self._group.ranks[-1]:
            return None
        self._gather()
        gradient.copy_(_ordered_sum(self._group.gather_tensors(self._gradients)))
        self._gradients = []
        self._take_over(self._shares[0].local)
        return set().union(*(share.learned for share in self._shares))


class WeightExchange(DataParallel):
    """Each rank updates a state of its own, and they average a part of it after each step."""

    def __init__(self, config: Config, engine: AutoEngine, total_steps: int, steps_per_epoch: int) -> None:
        super().__init__(config, engine)
        self._total_steps, self._periods = total_steps, (SETTLE_EVERY, steps_per_epoch)
        self._replicas: dict[int, Tensor] = {}  # each rank's own state, while they differ
        self._digests: list[int] = []

    def split(self, batch: Batch, done: int) -> Iterator[tuple[Batch, int]]:
        if self.ranks_agree and len(self._group.ranks) > 1:
            # By name, as a hand-over changes the block's layout.
            self._agreed = {name: array.copy() for name, array in self._engine.state.tensors().items()}
        yield from super().split(batch, done)
        self._gather()
        self._average(done + 1)
        self._take_over(self._shares[0].local)
        self._digest, self._digests = sum(self._group.gather(self._digests)), []

    def _enter(self, rank: int) -> None:
        if rank in self._replicas:
            self._engine.state.block.copy_(self._replicas[rank])
        elif self._replicas:
            self._engine.state.load(self._agreed)

    def reduce(self, output: Output, learned: set[str]) -> set[str] | None:
        self._note(output, learned)
        return learned

    def updated(self, digest: int | Tensor) -> None:
        self._digests.append(int(digest))
        block = self._engine.state.block
        self._replicas[self._rank] = block if len(self._group.ranks) == 1 else block.clone()

    def _average(self, step: int) -> None:
        blocks = list(self._replicas.values())
        self.ranks_agree = step == self._total_steps or any(step % period == 0 for period in self._periods)
        weights, part = blocks[0].shape[1], step % PARTS
        span = (
            slice(None) if self.ranks_agree else slice(weights * part // PARTS, weights * (part + 1) // PARTS)
        )
        parts = self._group.gather_tensors([block.view(-1)[span] for block in blocks])
        # By way of differences, so that what the ranks agree on stays exactly as it is.
        mean = parts[0] + _ordered_sum([part - parts[0] for part in parts]) / len(parts)
        for block in blocks:
            block.view(-1)[span] = mean
        self._engine.state.block.copy_(blocks[0])
        if self.ranks_agree:
            self._replicas = {}


def _ordered_sum(parts: list[Tensor]) -> Tensor:
    total = parts[0].float()
    for part in parts[1:]:
        total = total + part.float()
    return total

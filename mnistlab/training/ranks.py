"""The processes of a data-parallel job. Without torchrun, one process plays every rank in turn."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from mnistlab.errors import InputError, MnistlabError

if TYPE_CHECKING:
    from torch import Tensor

_joined = ContextVar("joined", default=False)


class RankLost(MnistlabError):
    pass


def launched_size() -> int | None:
    """How many processes torchrun started, if it started several."""
    size = int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1
    return size if size > 1 else None


def is_follower() -> bool:
    return bool(launched_size()) and os.environ["RANK"] != "0"


def is_joined() -> bool:
    return _joined.get()


@contextmanager
def joined() -> Iterator[None]:
    """Be part of torchrun's job, if there is one."""
    if not launched_size():
        yield
        return
    from torch import distributed

    distributed.init_process_group("gloo")
    token = _joined.set(True)
    try:
        yield
    finally:
        _joined.reset(token)
        distributed.destroy_process_group()


@contextmanager
def _collective() -> Iterator[Any]:
    from torch import distributed

    try:
        yield distributed
    except RuntimeError as error:
        raise RankLost(
            f"rank {os.environ['RANK']} lost another process of this job, so the job ends"
        ) from error


def from_leader(value: Any) -> Any:
    """Rank 0's `value`, on every rank."""
    box = [value]
    if is_joined():
        with _collective() as distributed:
            distributed.broadcast_object_list(box)
    return box[0]


class Group:
    """`ranks` are those that this process plays. Gathering turns an item for each into one for all."""

    def __init__(self, size: int) -> None:
        self.size, self.is_real = size, is_joined()
        self._processes = (launched_size() or 1) if self.is_real else 1
        if size % self._processes:
            raise InputError(
                f"the run has {size} ranks, which torchrun's {self._processes} processes cannot share evenly"
            )
        each, process = size // self._processes, int(os.environ["RANK"]) if self.is_real else 0
        self.ranks = list(range(process * each, (process + 1) * each))
        self._on_gpus: Any = None

    def gather[T](self, mine: list[T]) -> list[T]:
        if not self.is_real:
            return mine
        everyone = [mine] * self._processes
        with _collective() as distributed:
            distributed.all_gather_object(everyone, mine)
        return [item for some in everyone for item in some]

    def gather_tensors(self, mine: list[Tensor]) -> list[Tensor]:
        """Not all_reduce: its order of addition depends on the backend and the topology."""
        if not self.is_real:
            return mine
        everyone = [mine[0].new_empty(mine[0].shape) for _ in range(self.size)]
        with _collective() as distributed:
            if mine[0].is_cuda and self._on_gpus is None:  # only a job that uses GPUs asks for NCCL
                self._on_gpus = distributed.new_group(
                    backend="nccl" if distributed.is_nccl_available() else "gloo"
                )
            for turn, tensor in enumerate(mine):
                group = self._on_gpus if tensor.is_cuda else None
                distributed.all_gather(everyone[turn :: len(mine)], tensor.contiguous(), group)
        return everyone

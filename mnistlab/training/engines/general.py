"""The general engine: torch's own tensors and autograd, with portable arithmetic below the dispatcher."""

from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mnistlab.config.schema import Config
from mnistlab.numerics.layout import LayoutGuard
from mnistlab.numerics.runtime import buffers
from mnistlab.numerics.runtime.threads import thread_pool
from mnistlab.training.components import Built
from mnistlab.training.engines.native import NativeEngine

if TYPE_CHECKING:
    from mnistlab.numerics.general import PortableMode


class GeneralEngine(NativeEngine):
    name = "general"

    def __init__(
        self, built: Built, config: Config, threads: int, stack: ExitStack, mode: PortableMode
    ) -> None:
        super().__init__(built, config, 1, stack)  # torch's threads would fight ours for the cores
        torch.set_deterministic_debug_mode("default")  # which would fill every new tensor
        stack.enter_context(thread_pool(threads))
        buffers.reuse(config.trainer.graph)
        self._mode = mode

    def _arithmetic(self, guard: LayoutGuard | None = None) -> AbstractContextManager[object]:
        return self._mode.active(self._channels_last, guard)

    def _copy(self, source: Tensor, target: Tensor) -> Tensor:
        from mnistlab.numerics.general.elementwise import copy_

        return target if not source.is_sparse and copy_(target, source) is not None else target.copy_(source)

"""Declining what the portable operations would not do as torch does. Built-in models need no guard."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mnistlab.numerics import NotPortable
from mnistlab.numerics.fast.operations import ASKING, OPERATIONS, Operation
from mnistlab.numerics.fast.routing import Router, Standin
from mnistlab.numerics.fast.watching import GeneratorMark, Watcher
from mnistlab.numerics.origins import distrusted, tensors_in

REQUIRES_GRAD = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class Guard(Watcher):
    """Stands between a model's own code and the router, for one pass."""

    def __init__(self, router: Router, legacy: bool) -> None:
        self._legacy = legacy
        self._router, self._learning, self._generator = router, torch.is_grad_enabled(), GeneratorMark()
        self._knows_requires_grad = True
        self._read: set[int] = set()  # the births of the nodes that have been an operation's input
        self.views: list[Standin] = []  # of parameters and buffers
        self._failure: Exception | None = None
        self.inexact: str | None = None  # the origin of a constant whose bits may depend on the CPU

    def see(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return self._checked(func, args, kwargs)
        except Exception as error:
            self._failure = self._failure or error
            raise

    def __exit__(self, *failure: Any) -> None:
        super().__exit__(*failure)
        # TorchScript wraps it, and a model may catch it and go on as it would not with torch.
        if self._failure:
            raise self._failure

    def _checked(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in ASKING:
            if func == REQUIRES_GRAD and type(args[0]) is Standin and not self._knows_requires_grad:
                raise NotPortable("asking for requires_grad after a change of grad mode")
            return func(*args, **kwargs)
        tensors = list(tensors_in([*args, *kwargs.values()]))
        self.inexact = self.inexact or distrusted(tensors)
        if (operation := OPERATIONS.get(func)) is None:
            return self._router.__torch_function__(func, (), args, kwargs)

        self._require_plain_modes(operation, tensors)
        if operation.name == "batch_norm":
            statistics = list(tensors_in(args[1:3]))
            tensors = [tensor for tensor in tensors if not any(tensor is each for each in statistics)]
            for statistic in statistics if kwargs["training"] else ():
                self._before_tracking(statistic)
        result = self._router.__torch_function__(func, (), args, kwargs)
        if "stream" in operation.keywords and kwargs.get("training", True) and kwargs.get("p", True):
            if self._generator.disturbed:
                raise NotPortable("seeding torch's generator for dropout")
            self._generator.advance()

        self._read.update(tensor.node.birth for tensor in tensors if type(tensor) is Standin)
        for made in tensors_in([result]):
            if type(made) is not Standin:
                continue
            if self._router.leaf(made.source):
                self.views.append(made)
            elif any(map(self._is_statistic, tensors)):
                _ = made.node.memory  # now, as batch norm may move the statistic before it is asked for
        return result

    def _require_plain_modes(self, operation: Operation, tensors: list[Tensor]) -> None:
        if torch.is_autocast_enabled("cpu"):
            raise NotPortable("autocast")
        if not torch.is_grad_enabled():
            if operation.views and tensors and tensors[0].requires_grad:
                self._knows_requires_grad = False  # torch's view says that it has a gradient, and passes none
                if operation.name == "contiguous" and self._learning:  # torch may return its input itself
                    raise NotPortable("contiguous under no_grad on a tensor that has a gradient")
        elif not self._learning:
            self._knows_requires_grad = False  # evaluation records no graph
        elif hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            if getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":  # which only saves memory
                raise NotPortable("a hook on saved tensors")
            if operation.name == "batch_norm" and not self._legacy:  # torch would move its statistics twice
                raise NotPortable("batch norm inside a checkpoint")

    def _is_statistic(self, tensor: Tensor) -> bool:
        """Whether it is a buffer, or a view of one."""
        source = tensor.source if type(tensor) is Standin else tensor
        return not isinstance(source, nn.Parameter) and bool(self._router.leaf(source))

    def _before_tracking(self, statistic: Tensor) -> None:
        """Batch norm is about to write to it, which no other operation does to a node."""
        source = statistic.source if type(statistic) is Standin else statistic
        if leaf := self._router.leaf(source):
            in_reach = type(statistic) is not Standin or np.may_share_memory(
                statistic.node.memory, leaf.memory
            )
            for view in self.views:
                if view.source is source and not np.may_share_memory(view.node.promised, leaf.memory):
                    view.current_at = -1  # it has become a copy, which will be out of date
        else:
            in_reach = (
                type(statistic) is Standin and source is None and statistic.node.birth not in self._read
            )
        if not in_reach:
            raise NotPortable("batch norm whose running statistics are not buffers")

"""A model's graph with its shapes, as one forward pass really runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


@dataclass(frozen=True)
class GraphNode:
    operation: str
    name: str  # of the layer; empty for a plain function
    shape: tuple[int, ...]  # of the result, without the batch
    parameters: int
    inputs: list[int]  # earlier nodes


class _Tracer(TorchFunctionMode):
    """Each of torch's own layers is one node, and so is each function that is called outside them."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.nodes = [GraphNode("input", "", tuple(images.shape[1:]), 0, [])]
        self._origins = {id(images): (0, images)}  # holding each tensor keeps its id unique
        self._names = {module: name for name, module in model.named_modules()}
        self._depth = 0
        for module in model.modules():
            if type(module).__module__.startswith("torch.") and not any(True for _ in module.children()):
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave)

    def _enter(self, *_: Any) -> None:
        self._depth += 1

    def _leave(self, layer: nn.Module, arguments: Any, result: Any) -> None:
        self._add(type(layer).__name__, self._names[layer], [arguments, list(layer.parameters())], result)
        self._depth -= 1

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        if not self._depth:
            self._add(function.__name__.strip("_"), "", [arguments, keywords], result)
        return result

    def _add(self, operation: str, name: str, arguments: Any, result: Any) -> None:
        given, results = (
            [t for t in tree_leaves(tree) if isinstance(t, Tensor)] for tree in (arguments, result)
        )
        inputs = sorted({self._origins[id(t)][0] for t in given if id(t) in self._origins})
        if inputs and results:
            self._origins |= {id(t): (len(self.nodes), t) for t in results}
            parameters = sum(t.numel() for t in given if isinstance(t, nn.Parameter))
            self.nodes.append(GraphNode(operation, name, tuple(results[0].shape[1:]), parameters, inputs))


def trace(model: nn.Module, channels: int, size: list[int]) -> list[GraphNode]:
    """It leaves hooks on the model."""
    images = torch.zeros(2, channels, *size)
    with torch.no_grad(), torch.random.fork_rng([]), _Tracer(model, images) as tracer:
        model(images)
    return tracer.nodes

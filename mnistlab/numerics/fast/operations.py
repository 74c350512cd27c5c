"""The allow-list: which torch function stands for which portable operation."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mnistlab.numerics.fast.ops import activations, arithmetic, layers, losses, normalisation, pooling, shapes

# Keyed by the names that a function has in torch, torch.Tensor and torch.nn.functional.
COMPUTING: dict[str, Callable[..., Any]] = {
    "linear": layers.linear,
    "conv2d": layers.conv2d,
    "matmul mm __matmul__": layers.matmul,
    "max_pool2d": pooling.max_pool2d,
    "avg_pool2d": pooling.avg_pool2d,
    "adaptive_avg_pool2d": pooling.adaptive_avg_pool2d,
    "adaptive_max_pool2d": pooling.adaptive_max_pool2d,
    "batch_norm": normalisation.batch_norm,
    "layer_norm": normalisation.layer_norm,
    "group_norm": normalisation.group_norm,
    "relu": activations.relu,
    "relu6": activations.relu6,
    "hardtanh": activations.hardtanh,
    "leaky_relu": activations.leaky_relu,
    "gelu": activations.gelu,
    "silu": activations.silu,
    "sigmoid": activations.sigmoid,
    "tanh": activations.tanh,
    "exp": activations.exp,
    "log": activations.log,
    "softmax": activations.softmax,
    "log_softmax": activations.log_softmax,
    "dropout": activations.dropout,
    "dropout2d": activations.dropout2d,
    "cross_entropy": losses.cross_entropy,
    "nll_loss": losses.nll_loss,
    "mse_loss": losses.mse_loss,
    "add __add__ __radd__": arithmetic.add,
    "sub subtract __sub__": arithmetic.sub,
    "__rsub__": lambda input, other: arithmetic.sub(other, input),
    "mul multiply __mul__ __rmul__": arithmetic.mul,
    "div divide true_divide __truediv__": arithmetic.div,
    "__rtruediv__": lambda input, other: arithmetic.div(other, input),
    "neg __neg__": arithmetic.neg,
    "abs __abs__": arithmetic.absolute,
    "sqrt": arithmetic.sqrt,
    "rsqrt": arithmetic.rsqrt,
    "pow __pow__": arithmetic.power,
    "square": lambda input: arithmetic.mul(input, input),
    "clamp clip": arithmetic.clamp,
    "where": arithmetic.where,
    "sum": arithmetic.total,
    "mean": arithmetic.mean,
    "gt __gt__": arithmetic.comparison(np.greater),
    "ge __ge__": arithmetic.comparison(np.greater_equal),
    "lt __lt__": arithmetic.comparison(np.less),
    "le __le__": arithmetic.comparison(np.less_equal),
    "item __float__": lambda input: input.value.item(),
    "cat concat": shapes.cat,
    "stack": shapes.stack,
    "pad": shapes.pad,
    "flip": shapes.flip,
    "clone": shapes.clone,
    "float cpu": shapes.same,
}
# In torch these may share memory with their input.
VIEWING: dict[str, Callable[..., Any]] = {
    "reshape view": shapes.reshape,
    "reshape_as view_as": shapes.reshape_as,
    "flatten": shapes.flatten,
    "unflatten": shapes.unflatten,
    "squeeze": shapes.squeeze,
    "unsqueeze": shapes.unsqueeze,
    "permute": shapes.permute,
    "transpose t": shapes.transpose,
    "expand": arithmetic.expand,
    "expand_as": lambda input, other: arithmetic.expand(input, other.shape),
    "detach": shapes.detach,
    "contiguous": shapes.same,
    "__getitem__": shapes.select,
    "split": shapes.split,
    "chunk": shapes.chunk,
}
# Same names, other parameters.
LOOKALIKES = {torch.batch_norm, Tensor.where}

# Asking about a tensor computes nothing, and whole numbers are exact: torch may answer these itself.
QUESTIONS = "size dim numel __len__ is_floating_point shape ndim dtype requires_grad is_cuda"
EXACT = (
    "add_ add sub mul eq ne any all sum item tolist __bool__ __int__ __float__ __index__ __invert__ __eq__"
)
CONSTRUCTORS = "tensor as_tensor zeros ones full one_hot float"


class Operation(NamedTuple):
    name: str
    function: Callable[..., Any]
    keywords: frozenset[str]
    supplied: tuple[str, ...]  # those that the router gives, and not the model
    views: bool
    in_place: bool


def spellings(names: str) -> Iterator[Any]:
    for name in names.split():
        for home in (torch, Tensor, functional):
            found = vars(home).get(name) if home is not Tensor else getattr(home, name, None)
            if inspect.isdatadescriptor(found):
                yield found.__get__  # type: ignore[union-attr]
            elif callable(found) and found not in LOOKALIKES:
                yield found


def _table() -> dict[Any, Operation]:
    table: dict[Any, Operation] = {}
    for names, function in (COMPUTING | VIEWING).items():
        name, keywords = names.split()[0], frozenset(inspect.signature(function).parameters)
        supplied = tuple(keywords & {"stream", "version"})
        mutating = " ".join(f"__i{n[2:]}" if n.startswith("__") else f"{n}_" for n in names.split())
        for in_place, spelled in ((False, names), (True, mutating)):
            operation = Operation(name, function, keywords, supplied, names in VIEWING, in_place)
            table |= dict.fromkeys(spellings(spelled), operation)
    return table


OPERATIONS = _table()
ASKING, EXACT_ON_INTEGERS, CONSTRUCTING = (
    frozenset(spellings(names)) for names in (QUESTIONS, EXACT, CONSTRUCTORS)
)


def name_of(function: Any) -> str:
    if isinstance(function, torch._ops.OpOverload):
        return f"{function.overloadpacket.__name__} in TorchScript or an extension"
    name = getattr(function, "__name__", repr(function))
    return function.__self__.__name__ if name == "__get__" else name

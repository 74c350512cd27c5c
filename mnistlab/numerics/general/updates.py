"""What torch.optim calls: quick forms with the bits of those in `pointwise`, and forms that take lists."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from mnistlab.numerics import NotPortable, dispatch_key
from mnistlab.numerics.general import elementwise  # noqa: F401 - its `add` is extended here
from mnistlab.numerics.general.arrays import new_like
from mnistlab.numerics.general.primitives import DIRECT, PRIMITIVES, aten
from mnistlab.numerics.kernels import dense

Tensors = Sequence[Tensor]
PLAIN = (Tensor, torch.nn.Parameter)


def _addresses(x: Any, *others: Any) -> list[int] | None:
    """If all are float32 values of one shape, in row-major order."""
    addresses = []
    for each in (x, *others):
        if type(each) not in PLAIN or each.dtype is not torch.float32 or each.layout is not torch.strided:
            return None
        if not (each.is_cpu and each.is_contiguous() and each.shape == x.shape and (at := each.data_ptr())):
            return None
        addresses.append(at)
    return addresses


def _dense(formula: dense.Formula, in_place: bool, p: Any, x: Any, *others: Any) -> Tensor | None:
    if type(p) not in (int, float) or not (at := _addresses(x, *others)):
        return None
    size, first, a, b = x.numel(), at[0], at[min(1, len(others))], at[-1]
    if in_place and (0 < abs(a - first) < 4 * size or 0 < abs(b - first) < 4 * size):
        return None
    out = x if in_place else new_like(x)
    dense.apply(formula, size, out.data_ptr(), first, a, b, p)
    return out


def _register(name: str, function: Callable[..., Tensor | None]) -> None:
    DIRECT[name], DIRECT[f"{name}_"] = partial(function, False), partial(function, True)


def _scaling(name: str, sign: int) -> Callable[..., Tensor | None]:
    unscaled = DIRECT[name], DIRECT[f"{name}_"]

    def function(in_place: bool, x: Any, other: Any, *rest: Any, **options: Any) -> Tensor | None:
        if "alpha" not in options:
            return unscaled[in_place](x, other, *rest)
        return _dense(dense.add_scaled, in_place, sign * options["alpha"], x, other)

    return function


def _from_nearer_end(weight: float) -> tuple[bool, float]:
    return (False, weight) if np.float32(weight) < 0.5 else (True, 1 - weight)


def _lerp(in_place: bool, start: Tensor, end: Tensor, weight: Any) -> Tensor | None:
    if type(weight) is not float:
        return None
    is_end, share = _from_nearer_end(weight)
    return _dense(dense.from_end if is_end else dense.from_start, in_place, share, start, end)


_register("add", _scaling("add", 1))
_register("sub", _scaling("sub", -1))
_register("addcmul", lambda in_place, *tensors, value=1: _dense(dense.add_product, in_place, value, *tensors))
_register("addcdiv", lambda in_place, *terms, value=1: _dense(dense.add_quotient, in_place, value, *terms))
_register("lerp", _lerp)
_register("sqrt", lambda in_place, x: _dense(dense.root, in_place, 0, x))


def _for_each(name: str) -> Callable[..., list[Tensor] | None]:
    """`_foreach_add_` is `add_` for each tensor of a list, with the same item of any other list."""

    def function(*args: Any, **options: Any) -> list[Tensor] | None:
        count = len(next(each for each in args if isinstance(each, list)))
        columns = [each if isinstance(each, list) else [each] * count for each in args]
        if name.startswith("addc") and len(args) == 4:  # here the factor has no keyword
            factors = args[3].tolist() if isinstance(args[3], Tensor) else columns[3]
            rows = zip(*columns[:3], factors, strict=True)
            results = [getattr(aten, name)(*row[:3], value=row[3]) for row in rows]
        else:
            operation = OTHERWISE_NAMED.get(name) or getattr(aten, name)
            results = [operation(*row, **options) for row in zip(*columns, strict=True)]
        return None if name.endswith("_") else results

    return function


OTHERWISE_NAMED: dict[str, Callable[..., Tensor]] = {
    "norm": aten.linalg_vector_norm,
    "maximum": aten.clamp_min,
    "maximum_": aten.clamp_min_,
    "minimum": aten.clamp_max,
    "minimum_": aten.clamp_max_,
}
FOR_EACH = """
    add sub mul div addcmul addcdiv lerp sqrt rsqrt pow neg abs sign reciprocal maximum minimum clamp_min
    clamp_max
"""
NAMES = [*(name + end for name in FOR_EACH.split() for end in ("", "_")), "copy_", "zero_", "norm", "max"]
PRIMITIVES |= {f"_foreach_{name}": _for_each(name) for name in NAMES}


def adam_in_one_pass(original: Callable[..., None], *lists: Any, **o: Any) -> None:
    """In place of the loop in torch's Adam and AdamW, with its bits. It takes much of a small step."""
    weights, gradients, means, squares, _, steps = lists[:6]
    lr, first, second, eps, decay = numbers = [o[k] for k in ("lr", "beta1", "beta2", "eps", "weight_decay")]
    is_usual = not any(o[k] for k in ("amsgrad", "maximize", "capturable", "differentiable"))
    if not (is_usual and all(isinstance(each, int | float) for each in numbers) and dispatch_key.is_on()):
        return original(*lists, **o)
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(dispatch_key.BOTH):
        addresses = list(map(_addresses, weights, gradients, means, squares, strict=True))
        if is_dense := all(addresses):
            is_end, mix = _from_nearer_end(1 - first)
            shrink, decay = (1 - lr * decay, 0) if o["decoupled_weight_decay"] else (1, decay)
            torch._foreach_add_(steps, 1) if steps else None
            for w, at, step in zip(weights, addresses, map(Tensor.item, steps), strict=True):
                factors = second, 1 - second, (1 - second**step) ** 0.5, eps, -(lr / (1 - first**step))
                dense.adam(
                    -(-w.numel() // dense.SPAN), w.numel(), *at or (), shrink, decay, mix, is_end, *factors
                )
            torch.autograd.graph.increment_version(weights)
    return None if is_dense else original(*lists, **o)


def _unscaled(options: dict[str, Any]) -> dict[str, Any]:
    if options.pop("grad_scale", None) is not None or options.pop("found_inf", None) is not None:
        raise NotPortable("a scaled loss")
    return options | {"lr": float(options["lr"]), "foreach": False, "fused": False}


def _fused_adam(decoupled: bool, *lists: Any, **options: Any) -> None:
    """torch's own loop, which counts the step once more."""
    lists = (*lists[:5], [step - 1 for step in lists[5]])
    adam(*lists, **_unscaled(options | {"decoupled_weight_decay": decoupled}))


def _fused_sgd(
    weights: Tensors, gradients: Tensors, kept: Tensors, is_first_step: bool, **options: Any
) -> None:
    velocities: list[Any] = [*kept] if kept and not is_first_step else [None] * len(weights)
    sgd([*weights], [*gradients], velocities, **_unscaled(options))
    for target, velocity in zip(kept, velocities, strict=False) if is_first_step else ():
        target.copy_(velocity)


PRIMITIVES |= {
    "_fused_adam_": partial(_fused_adam, False),
    "_fused_adamw_": partial(_fused_adam, True),
    "_fused_sgd_": _fused_sgd,
}

"""Functions of each element."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mnistlab.numerics import NotPortable
from mnistlab.numerics.general.primitives import PRIMITIVES, aten, floating, primitive, unwatched
from mnistlab.numerics.kernels import curves
from mnistlab.numerics.kernels.elementary import LN2

LN10 = 2.302585092994046
GOOD_TO_FLOAT32 = (curves.error_function, curves.inverse_error_function)


def _in_storage_order(x: Tensor) -> np.ndarray:
    return x.detach().as_strided([x.numel()], [1]).numpy()


def along(curve: curves.Curve, x: Tensor) -> tuple[Tensor, Tensor]:
    """The curve's values and slopes, laid out as torch would."""
    x = floating(x)
    if x.dtype == torch.float64 and curve in GOOD_TO_FLOAT32:
        raise NotPortable(str(x.dtype))
    with unwatched():
        values, slopes = torch.empty_like(x), torch.empty_like(x)
        source = x if x.stride() == values.stride() else torch.empty_like(x).copy_(x)
        curves.apply_into(curve, *map(_in_storage_order, (source, values, slopes)))
    return values, slopes


def _value_of(curve: curves.Curve) -> Callable[[Tensor], Tensor]:
    return lambda x: along(curve, x)[0]


def _in_float64(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """So that a formula of several steps rounds to float32 once."""
    return lambda x: function(x.double()).to(floating(x).dtype)


def _softplus(x: Tensor) -> Tensor:
    return x.relu() + (-x.abs()).exp().log1p()


PRIMITIVES |= {
    "log": _value_of(curves.logarithm),
    "log1p": _value_of(curves.logarithm_of_one_more),
    "expm1": _value_of(curves.exponential_less_one),
    "sigmoid": _value_of(curves.sigmoid),
    "tanh": _value_of(curves.tanh),
    "sin": _value_of(curves.sine),
    "atan": _value_of(curves.arctangent),
    "erf": _value_of(curves.error_function),
    "erfinv": _value_of(curves.inverse_error_function),
    "cos": lambda x: along(curves.sine, x)[1],
    "erfc": lambda x: 1 - x.erf(),
    "rsqrt": lambda x: x.sqrt().reciprocal(),
    "relu": lambda x: aten.threshold(x, 0, 0),
    "hardsigmoid": lambda x: (x + 3).clamp_(0, 6).div_(6),
    "hardswish": lambda x: (x + 3).clamp_(0, 6).mul_(x).div_(6),
    "log_sigmoid_forward": lambda x: (-_softplus(-x), torch.zeros_like(x)),
    "mish": _in_float64(lambda x: x * _softplus(x).tanh()),
    "log2": _in_float64(lambda x: x.log() / LN2),
    "log10": _in_float64(lambda x: x.log() / LN10),
    "exp2": lambda x: 2 ** floating(x),
    "tan": _in_float64(lambda x: x.sin() / x.cos()),
    "asin": _in_float64(lambda x: (x / ((1 - x) * (1 + x)).sqrt()).atan()),
    "acos": _in_float64(lambda x: 2 * ((1 - x) / (1 + x)).sqrt().atan()),
    "sinh": _in_float64(lambda x: (x.expm1() - (-x).expm1()) / 2),
    "cosh": _in_float64(lambda x: (x.exp() + (-x).exp()) / 2),
    "asinh": _in_float64(lambda x: (x.abs() + x * x / (1 + (1 + x * x).sqrt())).log1p().copysign(x)),
    "acosh": _in_float64(lambda x: (x + (x - 1).sqrt() * (x + 1).sqrt()).log()),
    "hypot": lambda x, y: (x.double().square() + y.double().square()).sqrt().to(torch.result_type(x, y)),
    "allclose": lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()),
    "atanh": _in_float64(lambda x: (x.log1p() - (-x).log1p()) / 2),
    "sigmoid_backward": lambda g, y: (1 - y).mul_(y) * g,
    "tanh_backward": lambda g, y: (1 - y * y) * g,
    "log_sigmoid_backward": lambda g, x, _: g * (-x).sigmoid(),
    "hardsigmoid_backward": lambda g, x: aten.hardtanh_backward(g / 6, x, -3, 3),
    "hardswish_backward": lambda g, x: aten.threshold_backward(
        torch.where(x < 3, g * (x / 3 + 0.5), g), x, -3
    ),
    "addcmul": lambda x, a, b, value=1: x + a * value * b,
    "addcdiv": lambda x, a, b, value=1: x + a * value / b,
}


@primitive()
def exp(x: Tensor) -> Tensor:
    y = along(curves.exponential, x)[0]
    if y.dtype == torch.float64:  # the curve saturates at +-700
        y.masked_fill_(x < -700, 0).masked_fill_(x > 700, math.inf)
    return y


@primitive()
def sqrt(x: Tensor) -> Tensor:
    """NumPy's is correctly rounded, and torch's is not."""
    with unwatched():
        root = torch.empty_like(x := floating(x))
        np.sqrt(x.detach().numpy(), out=root.numpy())
    return root


@primitive()
def add(x: Tensor, other: Any, alpha: float = 1) -> Tensor:
    return aten.add.Tensor(x, other if alpha == 1 else other * alpha)


@primitive()
def sub(x: Tensor, other: Any, alpha: float = 1) -> Tensor:
    return add(x, other, -alpha)


@primitive()
def rsub(x: Tensor, other: Any, alpha: float = 1) -> Tensor:
    return aten.add.Tensor(x * -alpha, other)


@primitive()
def lerp(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    """From the nearer end, so that both ends come out exactly."""
    gap = end - start
    return torch.where(torch.as_tensor(weight) < 0.5, start + gap * weight, end - gap * (1 - weight))


@primitive()
def atan2(y: Tensor, x: Tensor) -> Tensor:
    dtype, y, x = floating(y * x).dtype, y.double(), x.double()
    angle = torch.where(y == 0, y, (y / x).atan())
    return torch.where(x.signbit(), angle + torch.full_like(y, math.pi).copysign(y), angle).to(dtype)


@primitive("pow")
def power(base: Any, exponent: Any) -> Tensor:
    dtype = torch.result_type(base, exponent)
    if not isinstance(exponent, Tensor) and (exponent in range(-8, 9) or abs(exponent) == 0.5):
        base = base.to(dtype)
        if abs(exponent) == 0.5:
            result = base.sqrt()
        else:
            result = base.clone() if exponent else torch.ones_like(base)
            for _ in range(abs(int(exponent)) - 1):
                result.mul_(base)
        return result.reciprocal_() if exponent < 0 else result
    x, y = (torch.as_tensor(each, dtype=torch.float64) for each in (base, exponent))
    size = torch.where((y == 0) | (x.abs() == 1), 1, (y * x.abs().log()).exp())
    sign = torch.where((y % 1 > 0) & ~x.isinf(), math.nan, torch.where(y % 2 == 1, -1, 1))
    return torch.where(x < 0, size * sign, size).to(dtype)


def _typed(values: Tensor, dtype: torch.dtype | None, device: Any = None, **_: Any) -> Tensor:
    return values.to(device, dtype or torch.get_default_dtype())


@primitive()
def arange(*span: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    start, end, step = (0, *span, 1) if len(span) == 1 else (*span, 1)[:3]
    with unwatched():  # torch says how many, and refuses what makes no sense
        like = torch.arange(start, end, step, dtype=dtype)
    if not like.is_floating_point():
        return like
    return _typed(torch.arange(len(like)).double() * step + start, like.dtype, **options)


@primitive()
def linspace(start: Any, end: Any, steps: int, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    if isinstance(start, complex) or isinstance(end, complex) or (dtype and not dtype.is_floating_point):
        raise NotPortable(str(dtype))
    start, end = float(start), float(end)
    return _typed(torch.from_numpy(np.linspace(start, end, steps)).clone(), dtype, **options)


@primitive()
def logspace(
    start: Any, end: Any, steps: int, base: float = 10, dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    return _typed(power(base, linspace(start, end, steps, torch.float64)), dtype, **options)

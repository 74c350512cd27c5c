"""Random numbers. Each call takes a key from torch's generator, so that seeding and forking work as usual."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mnistlab.numerics import NotPortable
from mnistlab.numerics.general.primitives import PRIMITIVES, unwatched
from mnistlab.numerics.streams import Stream

Generator = torch.Generator | None
TORCHS_TRUNCATED_NORMAL = torch.nn.init._no_grad_trunc_normal_


def _drawn(like: Tensor, generator: Generator, draw: Callable[[Stream, int], np.ndarray]) -> Tensor:
    with unwatched():
        key = int(torch.empty((), dtype=torch.int64).random_(generator=generator))
        return torch.empty_like(like).copy_(
            torch.from_numpy(draw(Stream(key, "torch"), like.numel())).view(like.shape)
        )


def uniform(x: Tensor, low: float = 0, high: float = 1, generator: Generator = None) -> Tensor:
    return _drawn(x, generator, Stream.uniform).mul_(high - low).add_(low)


def normal(x: Any, mean: Any = 0, std: Any = 1, generator: Generator = None) -> Tensor:
    return _drawn(x, generator, Stream.normal).mul_(std).add_(mean)


def any_normal(*args: Any, generator: Generator = None, **options: Any) -> Tensor:
    """torch.normal(mean, std), with a size if both are numbers. Tensor.normal_ has a name of its own here."""
    mean, std, *size = (*args, 1) if len(args) == 1 else args
    like = torch.empty(*size, **options) if size else mean + std
    return normal(like, mean, std, generator)


def truncated_normal(
    x: Tensor, mean: float, std: float, a: float, b: float, generator: Generator = None
) -> Tensor:
    """Most transformers start from it, and torch's method differs between its releases."""
    if x.is_meta or not a + std <= mean <= b - std:  # too few draws would be kept
        return TORCHS_TRUNCATED_NORMAL(x, mean, std, a, b, generator)
    with torch.no_grad():
        x.normal_(mean, std, generator=generator)
        while (outside := (x < a) | (x > b)).any():
            x.copy_(torch.where(outside, torch.empty_like(x).normal_(mean, std, generator=generator), x))
    return x


def bernoulli(x: Tensor, chance: Any = None, generator: Generator = None) -> Tensor:
    lots = _drawn(torch.empty_like(x, dtype=torch.float32), generator, Stream.uniform)
    return (lots < (x if chance is None else chance)).to(x.dtype)


def exponential(x: Tensor, rate: float = 1, generator: Generator = None) -> Tensor:
    """Never 0, as its logarithm is often taken."""
    lots = uniform(torch.empty_like(x, dtype=torch.float64), generator=generator) + 2.0**-25
    return (lots.log() / -rate).to(x.dtype)


def gamma(shape: Tensor, generator: Generator = None) -> Tensor:
    """Marsaglia and Tsang's method for one more than `shape`, scaled back. Beta and mixup rest on it."""
    if not (shape > 0).all():
        raise NotPortable("shapes that are not positive")
    d = shape.double() + 2 / 3
    values, lots = torch.zeros_like(d), lambda: uniform(d, generator=generator) + 2.0**-25
    while (values == 0).any():
        x = normal(d, generator=generator)
        v = (1 + x / (9 * d).sqrt()) ** 3
        values = torch.where(
            (values == 0) & (lots().log() < x * x / 2 + d - d * v + d * v.log()), d * v, values
        )
    return (values * lots() ** (1 / shape.double())).to(shape.dtype).clamp(min=torch.finfo(shape.dtype).tiny)


def dirichlet(shapes: Tensor, generator: Generator = None) -> Tensor:
    parts, limits = gamma(shapes.double(), generator), torch.finfo(shapes.dtype)
    return (parts / parts.sum(-1, keepdim=True)).to(shapes.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


def multinomial(
    weights: Tensor, count: int, replacement: bool = False, generator: Generator = None
) -> Tensor:
    if not (weights >= 0).all() or not ((weights > 0).sum(-1) >= (1 if replacement else count)).all():
        raise RuntimeError("multinomial needs weights that are not negative, and enough that are positive")
    if not replacement:
        return (weights / exponential(weights, generator=generator)).topk(count).indices
    ends = weights.double().cumsum(-1)
    lots = uniform(ends.new_empty(*ends.shape[:-1], count), generator=generator)
    return torch.searchsorted(ends, lots * ends[..., -1:], right=True)


def _new(sampler: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda size, generator=None, **options: sampler(torch.empty(size, **options), generator=generator)


def _like(sampler: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, generator=None, **options: sampler(torch.empty_like(x, **options), generator=generator)


def _whole(name: str) -> Callable[..., Tensor]:
    """Whole numbers come from the generator's raw bits, whatever type they are stored in."""

    def sampler(*args: Any, **options: Any) -> Tensor:
        with unwatched():
            return getattr(torch.ops.aten, name)(*args, **options)

    return sampler


def dropout(x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    p = 0 if training is False else p
    kept = bernoulli(x, 1 - p).bool()
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def randomised_relu(
    x: Tensor,
    slopes: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: Generator = None,
) -> Tensor:
    if not training:
        return torch.ops.aten.leaky_relu(x, (low + high) / 2)
    return x * slopes.copy_(torch.where(x <= 0, uniform(x, low, high, generator), 1))


SAMPLERS: dict[str, Callable[..., Any]] = {
    "uniform": uniform,
    "normal_": normal,
    "normal_functional": normal,
    "normal": any_normal,
    "bernoulli_": lambda x, chance=0.5, generator=None: bernoulli(x, chance, generator),
    "bernoulli": bernoulli,
    "exponential": exponential,
    "log_normal": lambda x, mean=1, std=2, generator=None: normal(x, mean, std, generator).exp(),
    "_standard_gamma": gamma,
    "_sample_dirichlet": dirichlet,
    "multinomial": multinomial,
    "rrelu_with_noise": randomised_relu,
    "native_dropout": dropout,
    "rand": _new(uniform),
    "randn": _new(normal),
    "rand_like": _like(uniform),
    "randn_like": _like(normal),
    **{name: _whole(name) for name in ("random_", "randint", "randint_like", "randperm")},
}
PRIMITIVES |= SAMPLERS

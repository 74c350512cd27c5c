"""The losses that torch does not decompose, and negative log-likelihood, on which most others rest."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.nn.functional import pad

from mnistlab.numerics.general.arrays import array_of, contiguous
from mnistlab.numerics.general.pointwise import along
from mnistlab.numerics.general.primitives import aten, direct, gradients_of, primitive
from mnistlab.numerics.general.reductions import single_mean, single_total
from mnistlab.numerics.kernels import curves
from mnistlab.numerics.kernels.reduction import column_sums, summed
from mnistlab.numerics.kernels.strided import in_rows
from mnistlab.numerics.runtime.buffers import allocate

NONE, MEAN, SUM = range(3)  # torch's reductions
NEVER = -1e30  # as a log-probability; infinity would give NaN gradients


def _picks(x: Tensor, labels: Tensor, weight: Tensor | None, ignored: int) -> tuple[int, Tensor, Tensor]:
    """The classes' axis, each label's place along it, and its weight."""
    array_of(x)  # for the other types, torch has a decomposition
    axis, counts = min(x.ndim - 1, 1), labels != ignored
    places = torch.where(counts, labels, 0).long()
    if places.min() < 0 or places.max() >= x.shape[axis]:
        raise IndexError(f"a label lies outside the model's {x.shape[axis]} outputs")
    shares = counts.to(x.dtype) if weight is None else weight[places] * counts
    return axis, places.unsqueeze(axis) if places.ndim < x.ndim else places, shares


def _plain_places(x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """An index of each row's label, in the common case: a mean, in which every row counts alike."""
    if x.ndim != 2 or weight is not None or reduction != MEAN or ignored >= 0 or labels.dtype != torch.int64:
        return None
    columns = labels.numpy()
    fits = columns.shape == x.shape[:1] != (0,) and np.maximum.reduce(columns.view(np.uint64)) < x.shape[1]
    return (np.arange(len(columns)), columns) if fits else None


@direct("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    if plain := _plain_places(x, labels, weight, reduction, ignored):
        total, count = column_sums(in_rows(-array_of(x)[plain]), allocate(1))[0], np.float32(len(x))
        return torch.from_numpy(np.array(total / count)), torch.from_numpy(np.array(count))
    axis, places, shares = _picks(x, labels, weight, ignored)
    losses = torch.where(labels != ignored, -x.gather(axis, places).squeeze(axis) * shares, 0)
    if reduction == NONE and x.ndim > 1:
        return losses, x.new_zeros(())
    loss, share = (contiguous(summed(array_of(each), range(each.ndim))).view(()) for each in (losses, shares))
    return loss / share if reduction == MEAN else loss, share


@direct("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    g: Tensor, x: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int, total: Tensor
) -> Tensor:
    if plain := _plain_places(x, labels, weight, reduction, ignored):
        gradient = np.zeros(x.shape, np.float32)
        gradient[plain] = -(array_of(g) / array_of(total))
        return torch.from_numpy(gradient)
    axis, places, shares = _picks(x, labels, weight, ignored)
    slopes = torch.where(labels != ignored, -(g / total if reduction == MEAN else g) * shares, 0)
    return x.new_zeros(x.shape).scatter_(axis, places, slopes.view(places.shape))


def _are_alike(x: Tensor, target: Tensor) -> bool:
    return x.shape == target.shape and x.dtype == target.dtype == torch.float32 and array_of(x).ndim > 0


@direct()
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Any:
    if not _are_alike(x, target):
        return None
    if not (x.min() >= 0 and x.max() <= 1):
        raise RuntimeError("all elements of input should be between 0 and 1")
    logs = along(curves.logarithm_of_one_more, -x)[0], along(curves.logarithm, x)[0]
    losses = (target - 1) * logs[0].clamp_min_(-100) - target * logs[1].clamp_min_(-100)
    losses = losses if weight is None else losses * weight
    return losses if reduction == NONE else (single_mean if reduction == MEAN else single_total)(losses)


@direct()
def binary_cross_entropy_backward(
    g: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = MEAN
) -> Tensor | None:
    if not _are_alike(x, target):
        return None
    slopes = g * (x - target) / (x * (1 - x)).clamp_min_(1e-12)
    slopes = slopes if weight is None else slopes * weight
    return slopes / x.numel() if reduction == MEAN else slopes


@primitive()
def multi_margin_loss_backward(g: Tensor, x: Tensor, *options: Any) -> Tensor:
    return gradients_of(lambda x: decomposition_table[aten.multi_margin_loss.default](x, *options), g, x)[0]


@primitive("multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Tensor, labels: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """Each row lists its labels, up to the first -1."""
    scores, listed = torch.atleast_2d(x), torch.atleast_2d(labels)
    counts, places = (listed < 0).cumsum(1) == 0, listed.clamp(min=0)
    is_label = ((places[..., None] == torch.arange(scores.shape[1])) & counts[..., None]).any(1)
    margins = (1 - scores.gather(1, places)[..., None] + scores[:, None]).relu()
    losses = (margins * (counts[..., None] & ~is_label[:, None])).sum((1, 2)) / scores.shape[1]
    loss = (
        losses.mean() if reduction == MEAN else losses if reduction == NONE and x.ndim > 1 else losses.sum()
    )
    return loss, is_label.to(x.dtype).view(labels.shape)


@primitive()
def multilabel_margin_loss_backward(
    g: Tensor, x: Tensor, labels: Tensor, reduction: int, _: Tensor
) -> Tensor:
    return gradients_of(lambda x: multilabel_margin_loss(x, labels, reduction)[0], g, x)[0]


@primitive("_ctc_loss")
def ctc_loss(
    x: Tensor, labels: Tensor, frames: Any, lengths: Any, blank: int = 0, _: bool = False
) -> tuple[Tensor, Tensor]:
    """For each sequence, the sum over every alignment of its labels with its frames."""
    frames, lengths = torch.as_tensor(frames), torch.as_tensor(lengths)
    rows = (
        labels.split(lengths.tolist())
        if labels.ndim == 1
        else [row[:n] for row, n in zip(labels, lengths, strict=True)]
    )
    states = torch.full((len(rows), 2 * int(lengths.max()) + 1), blank)  # a blank before and after each label
    for state, row in zip(states, rows, strict=True):
        state[1 : 2 * len(row) : 2] = row
    cannot_skip, width = states == pad(states, (2, 0), value=blank)[:, :-2], states.shape[1]
    paths = pad(x.new_zeros(len(rows), 1), (0, width - 1), value=NEVER)
    for t in range(int(frames.max())):
        moved, skipped = (pad(paths, (by, 0), value=NEVER)[:, :width] for by in (1, 2))
        arrived = torch.stack([paths, moved, skipped.masked_fill(cannot_skip, NEVER)]).logsumexp(0)
        paths = torch.where((t < frames)[:, None], arrived + x[t].gather(1, states).clamp(min=NEVER), paths)
    ends = pad(paths, (1, 0), value=NEVER).gather(1, 2 * lengths[:, None] + torch.arange(2))
    losses = -ends.logsumexp(1)
    return losses.masked_fill(losses > -NEVER / 2, math.inf), paths.detach()


@primitive("_ctc_loss_backward")
def ctc_loss_backward(
    g: Tensor,
    x: Tensor,
    labels: Tensor,
    frames: Any,
    lengths: Any,
    losses: Tensor,
    _: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    """As in torch, it is the gradient by the scores that log-softmax made x of."""
    (slopes,) = gradients_of(lambda x: ctc_loss(x, labels, frames, lengths, blank)[0], g, x)
    slopes = torch.where(
        losses.isinf()[:, None], 0 if zero_infinity else math.nan, slopes + x.exp() * g[:, None]
    )
    return slopes.masked_fill_((torch.arange(len(x))[:, None] >= torch.as_tensor(frames))[..., None], 0)

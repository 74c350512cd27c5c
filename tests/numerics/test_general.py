"""What torch's samples leave out: recurrent layers, NaN, random numbers and obstacles."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._pytree import tree_leaves

from mnistlab.numerics.general import PortableMode
from mnistlab.numerics.runtime.threads import thread_pool
from tests.numerics.harness import noise


def portably(function):
    with PortableMode().active() as mode:
        result = function()
    assert mode.obstacle is None
    return result


def assert_as_in_float64(module, *inputs):
    def outputs_and_gradients(module, dtype):
        leaves = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in inputs]
        outputs = [y for y in tree_leaves(module(*leaves)) if y is not None]
        upstream = [torch.tensor(noise(*y.shape, seed=9), dtype=dtype) for y in outputs]
        return [*outputs, *torch.autograd.grad(outputs, [*leaves, *module.parameters()], upstream)]

    expected = outputs_and_gradients(copy.deepcopy(module).double(), torch.float64)
    for ours, theirs in zip(
        portably(lambda: outputs_and_gradients(module, torch.float32)), expected, strict=True
    ):
        assert (ours - theirs).abs().max() <= 2e-5 * max(1, theirs.abs().max())


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(8, 5, 2, bidirectional=True, proj_size=3),
        lambda: nn.GRU(8, 5, 2, batch_first=True),
        lambda: nn.RNN(8, 5),
        lambda: nn.TransformerEncoderLayer(8, 2, 12, 0.0, batch_first=True).eval(),
        lambda: parametrizations.weight_norm(nn.Linear(8, 5)),
        lambda: parametrizations.weight_norm(nn.Conv1d(5, 4, 3), dim=2),
        lambda: parametrizations.spectral_norm(nn.Linear(8, 5)),
    ],
)
def test_layers_agree_with_torch(make):
    torch.manual_seed(0)
    assert_as_in_float64(make(), noise(3, 5, 8))


@given(
    st.integers(1, 3),
    st.booleans(),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(1, 2),
    st.data(),
)
def test_convolutions_of_any_rank(rank, transposed, kernel, stride, dilation, groups, data):
    torch.manual_seed(0)
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{rank}d")
    extra = {"output_padding": data.draw(st.integers(0, max(stride, dilation) - 1))} if transposed else {}
    layer = kind(
        2 * groups,
        3 * groups,
        kernel,
        stride,
        data.draw(st.integers(0, 1)),
        dilation=dilation,
        groups=groups,
        **extra,
    )
    assert_as_in_float64(layer, noise(2, 2 * groups, *(data.draw(st.integers(5, 8)) for _ in range(rank))))


@pytest.mark.parametrize(
    "function",
    [
        *(torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.sigmoid, torch.tanh),
        *(torch.sin, torch.cos, torch.atan, torch.asin, torch.erf, torch.erfinv, F.relu, F.relu6, F.elu),
        *(F.softplus, F.logsigmoid, F.hardsigmoid, lambda x: x**0.3, lambda x: x**-3, lambda x: 0.5**x),
        *(lambda x: x.view(-1, 2).softmax(1), lambda x: x.view(-1, 2).sum(1), lambda x: x.sort().values),
    ],
)
def test_nan_infinities_and_extremes(function):
    x = torch.tensor([math.nan, 1, math.inf, 0, -math.inf, -1, 1e-20, -1e-7, 80, -80, 3e4, -3e4])
    torch.testing.assert_close(
        portably(lambda: function(x)), function(x), rtol=2e-6, atol=1e-30, equal_nan=True
    )


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x.uniform_(-1, 3),
        lambda x: x.normal_(1, 2),
        lambda x: torch.normal(x.fill_(2), 0.5),
        lambda x: x.bernoulli_(0.3),
        lambda x: x.fill_(0.8).bernoulli(),
        lambda x: x.exponential_(2),
        lambda x: x.log_normal_(0, 0.3),
        lambda x: nn.init.trunc_normal_(x, 0, 1, -1, 2),
        lambda x: F.dropout(x.fill_(1), 0.2),
        lambda x: F.rrelu(x.fill_(-1), training=True),
        lambda x: torch.tensor([1.0, 0, 2, 5]).multinomial(len(x), replacement=True),
        lambda x: torch.tensor([1.0, 0, 2, 5]).repeat(len(x), 1).multinomial(2)[:, 1],
    ],
)
def test_samplers_have_torchs_distributions_and_follow_its_seed(draw):
    def drawn(seed):
        torch.manual_seed(seed)
        return portably(lambda: draw(torch.empty(100_000))).double()

    ours, theirs = drawn(0), draw(torch.empty(100_000)).double()
    assert torch.equal(ours, drawn(0)) and not torch.equal(ours, drawn(1))
    for power in (1, 2, 3):
        error = (theirs**power).std() / math.sqrt(len(ours))
        assert abs((ours**power).mean() - (theirs**power).mean()) < 6 * error


def test_a_mistake_gets_torchs_own_error():
    with PortableMode().active() as mode, pytest.raises(RuntimeError, match="mat1 and mat2 shapes"):
        torch.ones(2, 3) @ torch.ones(2, 3)
    assert mode.obstacle is None


def test_a_generator_of_the_models_own_is_used():
    first, second = (
        portably(lambda: torch.randn(5, generator=torch.Generator().manual_seed(3))) for _ in range(2)
    )
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x.lgamma(), "lgamma"),
        (lambda x: x.bfloat16() @ x.bfloat16(), "mm on torch.bfloat16"),
        (lambda x: x.double() @ x.double(), "mm on torch.float64"),
        (lambda x: torch.fft.rfft(x).abs(), "_fft_r2c"),
        (lambda x: x.clone().digamma_(), "digamma"),
    ],
)
def test_anything_else_runs_on_torch_and_is_named_with_its_line(function, named):
    x = torch.tensor(np.abs(noise(4, 4)))
    with PortableMode().active() as mode:
        result = function(x)
    assert mode.obstacle == f"{named} in test_general.py, line {function.__code__.co_firstlineno}"
    torch.testing.assert_close(result, function(x))
    assert torch.backends.mkldnn.enabled and torch.backends.mha.get_fastpath_enabled()


def halves(x, y):
    return x[:, ::2] * 2 + y[:, 1].unsqueeze(1)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 0, 2, 1)])
@pytest.mark.parametrize(
    "function",
    [
        *(torch.add, torch.sub, torch.mul, torch.div, halves),
        lambda x, y: y.mean((2, 3), keepdim=True).detach().sign() * x / 0.7 - 3,
        lambda x, y: (x * 1).add_(y).mul_(y[0]).sub_(2).div_(y),
        lambda x, y: F.relu(x) + F.relu6(9 * y) + F.hardtanh_(x * 1) + F.leaky_relu(y, 0.3).relu_(),
        lambda x, y: torch.cat([x, y[:, :3]], 1),
        lambda x, y: torch.stack([x, y], -2),
        lambda x, y: x.contiguous() + y.clone(),
        lambda x, y: torch.empty_like(x).copy_(y[:1]),
        lambda x, y: F.max_pool2d(x, 2, 2, 1, ceil_mode=True, return_indices=True),
    ],
)
def test_large_tensors_get_torchs_bits_and_strides_from_our_threads(function, order):
    def results():
        stored = [torch.tensor(noise(*np.take((4, 10, 37, 31), order), seed=i)) for i in range(2)]
        leaves = [x.permute(*np.argsort(order)).requires_grad_() for x in stored]
        y, *others = tree_leaves(function(*leaves))
        gradients = torch.autograd.grad(y, leaves, torch.tensor(noise(*y.shape)), materialize_grads=True)
        return y, others, gradients

    with thread_pool(3):
        ours, theirs = portably(results), results()
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=0, atol=0, check_stride=True)
    torch.testing.assert_close(ours[2], theirs[2])  # sums have another order


def test_an_overlapping_target_is_refused_as_in_torch():
    x = torch.ones(300, 300)
    for change in (lambda: x[:1].expand(300, 300).add_(x * 1), lambda: x[1:].mul_(x[:-1])):
        with PortableMode().active(), pytest.raises(RuntimeError, match="memory location"):
            change()


@pytest.mark.parametrize(("padding", "transposed"), [(0, False), (1, False), (2, False), (1, True)])
def test_winograd_with_any_padding(padding, transposed):
    torch.manual_seed(0)
    layer = (nn.ConvTranspose2d if transposed else nn.Conv2d)(17, 35, 3, padding=padding)
    assert_as_in_float64(layer, noise(4, 17, 13, 14))

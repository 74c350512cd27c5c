import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given
from hypothesis import strategies as st

from mnistlab.numerics import NotPortable
from mnistlab.numerics.kernels import elementary
from mnistlab.numerics.streams import Stream
from tests.numerics.harness import assert_right, noise, portable

images = st.tuples(st.integers(1, 4), st.integers(1, 37), st.integers(1, 11), st.integers(1, 11))


@given(
    images,
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(0, 2),
    st.integers(1, 2),
    st.booleans(),
    st.booleans(),
)
def test_max_pool_with_ties_and_nan(shape, kernel, stride, padding, dilation, ceil, poisoned):
    assume(2 * padding <= kernel and min(shape[2:]) > dilation * (kernel - 1))
    x = noise(*shape).round()
    if poisoned:
        x.flat[::7] = np.nan
    assert_right(lambda x: F.max_pool2d(x, kernel, stride, padding, dilation, ceil), x)


@given(images, st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.booleans(), st.booleans())
def test_average_pool(shape, kernel, stride, padding, ceil, count_padding):
    assume(2 * padding <= kernel <= min(shape[2:]))
    assert_right(lambda x: F.avg_pool2d(x, kernel, stride, padding, ceil, count_padding), noise(*shape))


@given(images, st.integers(1, 7), st.none() | st.integers(1, 7))
def test_adaptive_pools(shape, height, width):
    assert_right(lambda x: F.adaptive_avg_pool2d(x, (height, width)), noise(*shape))
    assert_right(lambda x: F.adaptive_max_pool2d(x, (height, width)), noise(*shape).round())


@given(images, st.integers(2, 4), st.booleans())
@example((40, 70, 11, 11), 4, True)
def test_batch_norm(shape, rank, training):
    shape, channels = shape[:rank], shape[1]
    assume(not training or math.prod(shape) > 2 * channels)

    def norm(x, weight, bias):
        mean, variance = (torch.full((channels,), value, dtype=x.dtype) for value in (0.25, 2.0))
        y = F.batch_norm(x, mean, variance, weight, bias, training)
        return y + (mean + variance).view(-1, *[1] * (rank - 2))  # shows the running statistics too

    assert_right(norm, 3 + noise(*shape), noise(channels), noise(channels, seed=1), tolerance=2e-4)


@given(images, st.integers(1, 3))
def test_layer_and_group_norm(shape, count):
    assume(shape[-1] > 2)
    last = shape[-count:]
    arrays = noise(*shape), noise(*last, seed=1), noise(*last, seed=2)
    assert_right(lambda x, w, b: F.layer_norm(x, last, w, b), *arrays, tolerance=2e-4)
    channels = shape[1] * count
    arrays = noise(shape[0] + 1, channels, *shape[2:]), noise(channels), noise(channels, seed=1)
    assert_right(lambda x, w, b: F.group_norm(x, count, w, b), *arrays, tolerance=2e-4)


UNARY = {
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": lambda x: F.leaky_relu(x, 0.2),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "exp": lambda x: (x / 8).exp(),
    "log": lambda x: (x.abs() + 0.5).log(),
    "roots": lambda x: (x**2 + 1).sqrt() + (x.square() + 2).rsqrt() + (x * x + 1) ** -2,
    "softmax": lambda x: F.softmax(x, dim=1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "clamp": lambda x: x.clamp(-1, 2),
    "scalars": lambda x: 1 - 2 * (-x + 3) / 4 + 1 / (x * x + 1),
    "mask": lambda x: torch.where(x > 0, x, x * 2) + x * (x < 1).float(),
    "mean": lambda x: x.mean((2, 3)) + x.mean() + x.sum(-1, keepdim=True).sum(dim=(2, 3)),
    "flatten": lambda x: x.flatten(1) + x.reshape(x.size(0), -1) + torch.flatten(x, start_dim=1),
    "unflatten": lambda x: x.flatten(1).view(x.shape) + x.flatten(2).unflatten(2, x.shape[2:]),
    "permute": lambda x: x.permute(0, 2, 3, 1).contiguous().transpose(1, 2).unsqueeze(1).squeeze(1).flip(1),
    "cat": lambda x: torch.cat([x, x.relu(), x[:, :1]], dim=1),
    "stack": lambda x: torch.stack([part.sum(1) for part in x.chunk(2, 1) + x.split(3, dim=1)], -1),
    "index": lambda x: x[0, ..., ::2, None],
    "pad": lambda x: F.pad(x, (1, 2, 0, 3), value=1.5),
    "expand": lambda x: x[:, :1].expand_as(x) * x.detach(),
    "in_place": lambda x: F.relu((x + 1).mul_(2).sub_(x * 3).__iadd__(x * 2), inplace=True),
    "branch": lambda x: x * 2 if x.sum() > 0 else x * 3,
}


@pytest.mark.parametrize("name", UNARY)
@given(images)
def test_function_of_one_tensor(name, shape):
    assert_right(UNARY[name], 4 * noise(*shape))


@pytest.mark.parametrize("function", [F.relu, F.gelu, F.silu, torch.sigmoid, torch.tanh])
def test_activations_at_the_extremes(function):
    x = np.array([np.nan, 0, -0.0, 1e-20, -1e-7, 80, -80, 3e4, -3e4], np.float32)
    np.testing.assert_allclose(portable(function, x)[0], function(torch.from_numpy(x)), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("function", [torch.add, torch.sub, torch.mul, torch.div])
@given(images, st.lists(st.booleans(), min_size=1, max_size=4))
def test_broadcast_arithmetic(function, shape, keeps):
    other = [n if keep else 1 for n, keep in zip(shape[-len(keeps) :], keeps, strict=True)]
    assert_right(function, noise(*shape), 1 + np.abs(noise(*other, seed=1)))


def test_matrix_products():
    assert_right(lambda x, w: x @ w.t(), noise(2, 3, 5), noise(4, 5))


@given(
    st.integers(1, 500),
    st.integers(1, 30),
    st.sampled_from([0.0, 0.1]),
    st.sampled_from(["mean", "sum", "none"]),
)
def test_losses(batch, classes, smoothing, reduction):
    labels, scores = torch.arange(batch) * 7 % classes, 20 * noise(batch, classes)
    assert_right(lambda x: F.cross_entropy(x, labels, label_smoothing=smoothing, reduction=reduction), scores)
    weights = list(range(1, classes + 1))
    for loss in (F.cross_entropy, F.nll_loss):
        assert_right(
            lambda x, f=loss: f(x, labels, torch.tensor(weights, dtype=x.dtype), reduction=reduction), scores
        )
    assert_right(lambda x, y: F.mse_loss(x, y, reduction=reduction), scores, noise(batch, classes, seed=1))


def test_a_loss_whose_own_gradient_comes_from_a_kernel():
    labels = torch.arange(5)

    def loss(x):
        once = F.cross_entropy(x, labels)
        return once.relu() + once

    assert_right(loss, noise(5, 7))


def test_pooled_gradients_through_weights_that_a_kernel_computes():
    assert_right(lambda x, w: F.max_pool2d(F.conv2d(x, w + w), 2), noise(2, 3, 8, 8), noise(4, 3, 3, 3))


def test_dropout_keeps_the_mean_and_masks_the_gradient():
    ones = np.ones((50, 40, 5, 5), np.float32)
    out, gradient = portable(lambda x: F.dropout(x, 0.25), ones)
    assert set(np.unique(out)) == {0, np.float32(1 / 0.75)}
    assert out.mean() == pytest.approx(1, abs=0.01)
    np.testing.assert_array_equal(gradient, out * noise(*ones.shape, seed=99))
    planes = portable(lambda x: F.dropout2d(x, 0.5), ones)[0]
    assert (planes == planes[..., :1, :1]).all()
    assert planes.mean() == pytest.approx(1, abs=0.07)
    assert (portable(lambda x: F.dropout(x, 0.5, training=False) * 1, ones)[0] == 1).all()


def stale_view(x):
    y = x + 1
    y.view(-1).relu_()
    return y * 2


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (torch.sin, "sin"),
        (lambda x: x + torch.rand(2, 3), "rand"),
        (lambda x: x + torch.ones(2, 3).cumsum(0), "cumsum"),
        (lambda x: x * torch.tensor([1, 2, 3]).div(3), "div"),
        (lambda x: x.double(), "double"),
        (lambda x: x.to(torch.float16), "to"),
        (lambda x: x.sum(dtype=torch.float64), "sum with dtype"),
        (lambda x: x**1.5, "pow"),
        (lambda x: x[[0, 1]], "indexing"),
        (lambda x: x.numpy(), "numpy"),
        (stale_view, "in-place change to a view"),
    ],
)
def test_anything_else_is_named(function, named):
    with pytest.raises(NotPortable, match=named):
        portable(function, noise(2, 3))


@given(st.floats(-100, 100), st.floats(1e-40, 1e38), st.floats(-math.pi, math.pi), st.integers(0, 10_000))
def test_elementary_functions(x, positive, angle, n):
    assert elementary.exp(x) == pytest.approx(math.exp(x), rel=1e-13)
    assert elementary.log(positive) == pytest.approx(math.log(positive), rel=1e-13)
    assert elementary.cos(angle) == pytest.approx(math.cos(angle), abs=1e-14)
    assert elementary.erfc(angle) == pytest.approx(math.erfc(angle), abs=1.5e-7)
    assert elementary.power(0.999, n) == pytest.approx(0.999**n, rel=1e-11)


def test_streams_have_their_distributions_and_follow_their_key():
    count = 200_000
    normal, uniform = Stream(0, "a").normal(count), Stream(0, "a").uniform(count)
    assert [normal.mean(), normal.std(), (normal**4).mean()] == pytest.approx([0, 1, 3], rel=0.02, abs=0.01)
    assert [uniform.min(), uniform.mean(), uniform.max()] == pytest.approx([0, 0.5, 1], abs=0.005)
    assert np.bincount(Stream(0, "a").integers(count, 5)) == pytest.approx([count / 5] * 5, rel=0.02)
    orders = [
        Stream(*key).permutation(50).tolist() for key in [(0, "a"), (0, "a"), (1, "a"), (0, "b"), (0, "a", 1)]
    ]
    assert sorted(orders[0]) == list(range(50))
    assert orders[0] == orders[1]
    assert len(set(map(tuple, orders))) == 4

from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from mnistlab.numerics.kernels.convolution import backward
from mnistlab.numerics.kernels.convolution.forward import Forward
from mnistlab.numerics.kernels.convolution.geometry import Geometry
from mnistlab.numerics.kernels.convolution.plans import suits_winograd
from mnistlab.numerics.kernels.reduction import column_sums
from mnistlab.numerics.runtime import buffers
from mnistlab.numerics.runtime.buffers import NOTHING
from tests.numerics.harness import assert_right, assert_same_bits, noise, portable

widths = st.sampled_from([1, 2, 3, 5, 8, 16, 17, 20, 33, 50, 70])


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(st.integers(1, 600), st.integers(1, 130), st.integers(1, 130))
@example(1, 1, 1)
@example(7, 900, 500)  # the batch is packed, not the weights
@example(700, 900, 500)
def test_linear(batch, inputs, outputs):
    assert_right(F.linear, noise(batch, inputs), noise(outputs, inputs, seed=1), noise(outputs))


@settings(max_examples=150)
@given(
    st.integers(1, 9),
    widths,
    widths,
    pairs(1, 19),
    pairs(1, 5),
    pairs(1, 3),
    pairs(0, 3),
    pairs(1, 2),
    st.integers(1, 3),
)
@example(5, 1, 1, (9, 7), (3, 3), (1, 1), (1, 1), (1, 1), 70)  # depthwise
@example(3, 1, 1, (20, 20), (3, 3), (2, 2), (1, 1), (2, 2), 19)
@example(32, 128, 256, (1, 1), (3, 3), (1, 1), (1, 1), (1, 1), 1)  # eight taps of nine are padding
@example(40, 128, 256, (4, 4), (3, 3), (1, 1), (1, 1), (1, 1), 1)  # one running sum of chunks
@example(2, 16, 3, (1, 1), (1, 1), (3, 3), (1, 1), (1, 1), 1)  # no tap meets the image
def test_convolution(batch, depth, each, size, kernel, stride, padding, dilation, groups):
    assume(all(n + 2 * p > d * (k - 1) for n, k, p, d in zip(size, kernel, padding, dilation, strict=True)))
    arrays = (
        noise(batch, depth * groups, *size),
        noise(each * groups, depth, *kernel, seed=1),
        noise(each * groups),
    )
    assert_right(lambda x, w, b: F.conv2d(x, w, b, stride, padding, dilation, groups), *arrays)


@settings(max_examples=100)
@given(
    st.integers(1, 12), widths, widths, pairs(2, 17), pairs(1, 5), pairs(1, 2), pairs(0, 2), st.integers(0, 2)
)
@example(64, 20, 50, (12, 12), (5, 5), (1, 1), (0, 0), 0)
@example(30, 64, 128, (10, 10), (3, 3), (1, 1), (1, 1), 0)
@example(1, 2, 300, (4, 140), (3, 3), (1, 1), (1, 1), 0)  # a row of windows needs several bands
def test_sparse_gradients_after_pooling_equal_dense_ones(
    batch, depth, filters, size, kernel, stride, padding, form
):
    assume(all(n + 2 * p - k >= s for n, k, p, s in zip(size, kernel, padding, stride, strict=True)))

    def block(x, w, b):
        y = F.conv2d(x, w, b, stride, padding)
        return [
            lambda: F.max_pool2d(y.relu(), 2),
            lambda: F.max_pool2d(y, 2).relu(),
            lambda: F.max_pool2d(y, 2),
        ][form]()

    # Small whole numbers make the direct forward pass exact, so ties are common and break as in float64.
    x, w = noise(batch, depth, *size).round(), noise(filters, depth, *kernel, seed=1).round()
    arrays = noise(*x.shape), noise(*w.shape, seed=1), noise(filters)
    for version in (1, 2):
        if version == 1 or not suits_winograd(Geometry(batch, depth, size, filters, kernel, stride, padding)):
            assert_right(block, x, w, noise(filters).round(), version=version)
        run = partial(portable, block, *arrays, version=version)
        assert_same_bits(run(threads=2), run(fuse=False))


def test_a_fused_value_may_have_other_consumers():
    def block(x, w):
        y = F.conv2d(x, w)
        active = y.relu()
        return F.max_pool2d(active, 2) * active.mean() + F.avg_pool2d(y, 2) + F.max_pool2d(y, 2)

    assert_right(block, noise(3, 2, 8, 8), noise(5, 2, 3, 3))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kernel", [(3, 3), (2, 5)])
def test_same_padding(kernel):
    assert_right(lambda x, w: F.conv2d(x, w, padding="same"), noise(2, 3, 6, 7), noise(4, 3, *kernel))


def rounded(exact):
    """The float32 nearest to a fraction, without rounding twice."""
    near = np.float32(float(exact))
    candidates = [near, np.nextafter(near, np.float32(np.inf)), np.nextafter(near, np.float32(-np.inf))]
    return min(candidates, key=lambda c: (abs(Fraction(float(c)) - exact), c.view(np.uint32) & 1))


def chain(factors):
    total = np.float32(0)
    for a, b in factors:
        total = rounded(Fraction(float(a)) * Fraction(float(b)) + Fraction(float(total)))
    return total


def in_order(values):
    return sum(values, np.float32(0))


@pytest.mark.parametrize(("depth", "kernel", "stride"), [(32, 4, 2), (128, 2, 1), (512, 1, 1)])
def test_packing_the_filters_changes_no_bit(depth, kernel, stride, monkeypatch):
    shape = Geometry(5, depth, (32, 32), 7, (kernel, kernel), (stride, stride), (1, 1), (1, 1), 1)
    gradient, weight = noise(shape.images * shape.area * 7), noise(7 * shape.patch)
    kinds = backward.InputGradient, backward.ChainedInputGradient
    packed = [kind(shape) for kind in kinds]
    monkeypatch.setattr(backward, "WORTH_PACKING", 1 << 30)
    for plan, plain in zip(packed, (kind(shape) for kind in kinds), strict=True):
        assert plain._pack(weight) is weight is not plan._pack(weight)
        assert plan(gradient, weight).tobytes() == plain(gradient, weight).tobytes()


def test_convolution_follows_the_documented_order_bit_for_bit():
    """A scalar loop with exact multiply-adds, written from docs/numerics.md."""
    x, w, b = noise(12, 2, 5, 5), noise(3, 2, 3, 3, seed=1), noise(3)
    g = noise(12, 3, 5, 5, seed=99)
    out, dx, dw, db = map(np.zeros_like, (g, x, w, b))
    taps = list(np.ndindex(3, 3))

    def inside(y, x_):
        return 0 <= y < 5 and 0 <= x_ < 5

    for n, f, y, x_ in np.ndindex(out.shape):
        terms = [(i, j, c) for i, j in taps if inside(y + i - 1, x_ + j - 1) for c in range(2)]
        out[n, f, y, x_] = chain((x[n, c, y + i - 1, x_ + j - 1], w[f, c, i, j]) for i, j, c in terms) + b[f]
    for n, c, y, x_ in np.ndindex(x.shape):
        dx[n, c, y, x_] = in_order(
            chain((g[n, f, y - i + 1, x_ - j + 1], w[f, c, i, j]) for f in range(3))
            for i, j in reversed(taps)
            if inside(y - i + 1, x_ - j + 1)
        )
    order = [(n, 2 * wy + dy, 2 * wx + dx_) for n, wy, wx, dy, dx_ in np.ndindex(12, 2, 2, 2, 2)]
    order += [(n, y, x_) for n, y, x_ in np.ndindex(12, 5, 5) if 4 in (y, x_)]
    chunks = [order[:256], order[256:]]
    for f, c, i, j in np.ndindex(w.shape):
        dw[f, c, i, j] = in_order(
            chain(
                (g[n, f, y, x_], x[n, c, y + i - 1, x_ + j - 1])
                for n, y, x_ in part
                if inside(y + i - 1, x_ + j - 1)
            )
            for part in chunks
        )
        db[f] = in_order(in_order(g[n, f, y, x_] for n, y, x_ in part) for part in chunks)
    assert_same_bits(portable(lambda *a: F.conv2d(*a, padding=1), x, w, b, threads=2), [out, dx, dw, db])


def test_nan_reaches_the_output_through_fused_layers():
    x = noise(2, 1, 6, 6)
    x[0, 0, 0, 0] = np.nan
    out = portable(lambda x, w: F.max_pool2d(F.conv2d(x, w).relu(), 2), x, noise(3, 1, 3, 3))[0]
    expected = F.max_pool2d(F.conv2d(torch.from_numpy(x), torch.from_numpy(noise(3, 1, 3, 3))).relu(), 2)
    np.testing.assert_allclose(out, expected, atol=1e-5)
    assert np.isnan(out).sum() == 3


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(2, 5), (3, 4)]),
        (F.linear, [(2, 5), (3, 5), (2,)]),
        (F.conv2d, [(1, 2, 4, 4), (3, 2, 5, 5)]),
        (F.conv2d, [(1, 2, 8, 8), (3, 1, 5, 5)]),
        (lambda x: F.max_pool2d(x, 3), [(1, 1, 2, 2)]),
        (lambda x, w: F.batch_norm(x, None, None, w, training=True), [(4, 3), (2,)]),
        (lambda x: F.cross_entropy(x, torch.tensor([0, 3])), [(2, 3)]),
        (lambda x: F.cross_entropy(x, torch.tensor([0, -1])), [(2, 3)]),
    ],
)
def test_shapes_that_do_not_fit_are_refused(function, shapes):
    with pytest.raises(ValueError):
        portable(function, *(noise(*shape) for shape in shapes))


def test_kernels_refuse_short_memory_other_types_and_strides():
    forward = Forward(Geometry(2, 3, (1, 1), 4))
    with pytest.raises(ValueError, match="sizes do not fit"):
        forward(buffers.zeros(5), buffers.zeros(12), NOTHING, 0)
    with pytest.raises(ValueError, match="sizes do not fit"):
        forward(buffers.zeros(6), buffers.zeros(11), NOTHING, 0)
    for array in (np.zeros(64, np.float64), buffers.zeros(64)[::2]):
        with pytest.raises(TypeError):
            column_sums(array, buffers.zeros(4))


@settings(max_examples=40)
@given(st.integers(1, 40), st.integers(16, 110), st.integers(16, 110), pairs(3, 21), pairs(1, 2))
@example(16, 256, 256, (14, 14), (1, 1))  # one share of several chains
@example(2, 16, 16, (150, 120), (1, 1))  # shares of several chains
def test_winograd_stays_within_2e_5_of_float64(batch, depth, filters, size, padding):
    assume(suits_winograd(Geometry(batch, depth, size, filters, (3, 3), padding=padding)))
    # Inputs that are all positive, as after a ReLU, leave most to cancel.
    arrays = np.abs(noise(batch, depth, *size)), noise(filters, depth, 3, 3, seed=1), noise(filters)
    assert_right(lambda x, w, b: F.conv2d(x, w, b, padding=padding), *arrays)


@pytest.mark.parametrize(
    "activation", [F.relu, F.relu6, lambda y: F.relu6(F.relu(y)), lambda y: F.relu(y) * y]
)
def test_an_activation_that_joins_batch_norm(activation):
    def block(x, weight, bias):
        return activation(F.batch_norm(x, None, None, 5 * weight, bias, training=True))

    assert_right(block, noise(7, 19, 9, 5), noise(19), noise(19, seed=1))

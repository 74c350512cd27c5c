"""Copies, formulas, sums and products over any layout, and the arena that holds them."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mnistlab.numerics.kernels import formulas, strided
from mnistlab.numerics.kernels.matmul import matmul
from mnistlab.numerics.kernels.reduction import summed
from mnistlab.numerics.runtime import buffers
from mnistlab.numerics.runtime.blocks import Arena, in_block
from mnistlab.numerics.runtime.threads import thread_pool
from tests.numerics.harness import assert_same_bits, noise

shapes = st.lists(st.sampled_from([1, 2, 3, 7, 17, 40, 150]), max_size=5).filter(
    lambda s: np.prod(s) < 200_000
)


def stored_anyhow(values, random):
    """The values, with axes in any order, step and direction, in our memory or NumPy's; and that memory."""
    order = random.sample(range(values.ndim), values.ndim)
    steps = [random.choice([1, 1, 1, 2, -1]) for _ in order]
    sizes = [
        values.shape[axis] * abs(step) + random.choice([0, 0, 3])
        for axis, step in zip(order, steps, strict=True)
    ]
    whole = random.choice([buffers.zeros, lambda n: np.zeros(n, np.float32)])(int(np.prod(sizes)))
    view = whole.reshape(sizes)[(*(slice(None, None, step) for step in steps), ...)]
    view = view.transpose(np.argsort(order).tolist())[(*map(slice, values.shape), ...)]
    view[...] = values
    return view, whole


def values_of(shape, seed=0):
    return np.asarray(noise(*shape, seed=seed))


@settings(max_examples=200)
@given(shapes, st.randoms())
def test_copies_and_formulas_write_their_target_and_nothing_else(shape, random):
    a, _ = stored_anyhow(values_of(shape), random)
    b, _ = stored_anyhow(values_of([random.choice([1, n]) for n in shape[random.randint(0, 2) :]], 1), random)
    for write, expected in (
        (lambda out: strided.copy(a, out), a),
        (lambda out: strided.copy(b, out), np.broadcast_to(b, shape)),
        (lambda out: strided.apply(formulas.divide, b, a, out), b / a),
    ):
        out, whole = stored_anyhow(np.zeros(shape, np.float32), random)
        with thread_pool(2):
            write(out)
        np.testing.assert_array_equal(out, expected)
        assert np.count_nonzero(whole) == out.size


def test_operands_that_do_not_fit_are_refused():
    with pytest.raises(ValueError):
        strided.apply(formulas.add, buffers.zeros(9), buffers.zeros(9), buffers.zeros(1))
    with pytest.raises(ValueError):
        strided.copy(np.zeros(9), buffers.zeros(9))


@settings(max_examples=150)
@given(shapes, st.randoms())
def test_a_sum_has_the_documented_order_in_any_layout(shape, random):
    values, axes = values_of(shape), [axis for axis in range(len(shape)) if random.random() < 0.5]
    with thread_pool(2):
        ours = summed(stored_anyhow(values, random)[0], axes)
    rows = np.moveaxis(values, axes, range(len(axes))).reshape(-1, ours.size)
    chunks = [np.add.accumulate(rows[first : first + 256])[-1] for first in range(0, len(rows), 256)]
    assert_same_bits(
        [ours], [np.add.accumulate(chunks)[-1].reshape(np.sum(values, tuple(axes), keepdims=True).shape)]
    )


sides = st.sampled_from([1, 5, 17, 49, 130, 300])


@settings(max_examples=60)
@given(st.integers(1, 3), sides, st.sampled_from([1, 9, 256, 300, 1700]), sides, st.booleans(), st.randoms())
def test_a_product_is_right_and_the_same_in_any_layout(count, height, depth, width, biased, random):
    a, b = noise(count, height, depth), noise(count, depth, width, seed=1)
    bias = strided.in_rows(noise(width)) if biased else buffers.NOTHING
    ours = matmul(a, b, bias)
    expected = a.astype(np.float64) @ b + (bias if biased else 0)
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5 * max(1, np.abs(expected).max()))
    with thread_pool(3):
        assert_same_bits([ours], [matmul(stored_anyhow(a, random)[0], stored_anyhow(b, random)[0], bias)])


@given(st.lists(st.integers(1, 100_000) | st.none(), max_size=60), st.randoms())
@example([90_000, 10, None, None], None)
def test_the_arena_never_lends_memory_twice_and_takes_it_all_back(requests, random):
    arena, held = Arena(), []
    first = arena.take(300_000).ctypes.data
    for number, floats in enumerate(requests):
        if floats:
            held.append(arena.take(floats)[::-1])  # a view is enough to hold it
            held[-1].fill(number)
        elif held:
            held.pop(random.randrange(len(held)) if random else 0)
    assert all(in_block(each) and each.min() == each.max() for each in held)
    assert len({each[0] for each in held}) == len(held)
    held.clear()
    assert arena.take(9_000_000).ctypes.data == first

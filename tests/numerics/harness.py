"""Run a function of torch tensors on portable operations, and hold it against torch in float64."""

import numpy as np
import torch

from mnistlab.numerics import VERSION
from mnistlab.numerics.fast import tape
from mnistlab.numerics.fast.routing import Router, standin
from mnistlab.numerics.runtime.threads import queueing, thread_pool
from mnistlab.numerics.streams import Stream


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def portable(function, *arrays, fuse=True, threads=1, noise=noise, version=VERSION):
    """The result, then its gradient by each array for a fixed upstream gradient."""
    leaves = [tape.Node(array.copy()) for array in arrays]
    for leaf in leaves:
        leaf.learns = True
    inputs = [standin(leaf) for leaf in leaves]
    with thread_pool(threads), queueing(), np.errstate(all="ignore"):
        with Router({}, Stream(0, "test"), version, fuse):
            result = function(*inputs).node
        upstream = np.asarray(noise(*result.shape, seed=99))
        value = result.value.copy()
        gradients = tape.differentiate(tape.Node(np.zeros((), np.float32), (result,), lambda _: (upstream,)))
    return [value, *(np.array(gradients[leaf.birth]) for leaf in leaves)]


def reference(function, *arrays):
    leaves = [torch.from_numpy(array).double().requires_grad_() for array in arrays]
    result = function(*leaves)
    result.backward(torch.from_numpy(np.asarray(noise(*result.shape, seed=99))).double())
    return [result.detach().numpy(), *(leaf.grad.numpy() for leaf in leaves)]


def assert_same_bits(left, right):
    for a, b in zip(left, right, strict=True):
        np.testing.assert_array_equal(a.view(np.uint32), b.view(np.uint32))


def assert_right(function, *arrays, tolerance=2e-5, version=VERSION):
    """Close to torch, and the same bits fused or not, on one thread or three."""
    ours = portable(function, *arrays, version=version)
    for actual, expected in zip(ours, reference(function, *arrays), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, np.float32)
        scale = max(1, np.abs(expected[np.isfinite(expected)]).max(initial=0))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
    if all(np.isfinite(array).all() for array in ours):
        assert_same_bits(ours, portable(function, *arrays, fuse=False, threads=3, version=version))

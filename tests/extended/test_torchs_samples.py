"""Every operation that torch has samples for either agrees with torch in float64, or is named as an obstacle.

`python -m tests.extended.test_torchs_samples` prints a digest of each, to compare between machines.
"""

import hashlib
import re
import warnings
from contextlib import suppress
from functools import cache
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from mnistlab.numerics.general import PortableMode
from mnistlab.numerics.runtime.threads import thread_pool

pytestmark = pytest.mark.extended

MOST_SAMPLES = 8
FAMILIES_LEFT_OUT = ("linalg.", "fft.", "special.", "sparse", "masked.", "signal.", "empty", "jiterator")
RANDOM = re.compile("bernoulli|cauchy|dropout|exponential|geometric|nomial|normal$|^rand|rrelu|uniform|fract")
# What may run native. Nothing else that torch.nn offers does.
NATIVE_IN_NN = {"pdist", "linear_cross_entropy", "embedding_bag"}


@cache
def operations():
    with patch("torch.backends.disable_global_flags"):  # which would bar later tests from setting any
        from torch.testing._internal.common_methods_invocations import op_db

    return [
        op
        for op in op_db
        if torch.float32 in op.supported_dtypes("cpu") and torch.float64 in op.supported_dtypes("cpu")
        if op.name in ("linalg.qr", "linalg.vector_norm")
        or not any(part in op.name for part in FAMILIES_LEFT_OUT)
        if not RANDOM.search(op.name)
    ]


def samples_of(op):
    torch.manual_seed(0)
    with PortableMode().active():  # so that they are the same on any CPU
        samples = list(op.sample_inputs("cpu", torch.float32, requires_grad=op.supports_autograd))
    samples = [each for each in samples if not each.kwargs.get("dropout_p") and not draws_dropout(op, each)]
    return samples[:: max(1, len(samples) // MOST_SAMPLES)]


def draws_dropout(op, sample):
    return op.name == "nn.functional.multi_head_attention_forward" and sample.args[9] > 0


def results(op, sample, dtype=torch.float32):
    """Its outputs, then the gradients of its inputs."""

    def converted(x):
        is_float = isinstance(x, torch.Tensor) and x.dtype == torch.float32
        return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad) if is_float else x

    args, kwargs = given = tree_map(converted, ([sample.input, *sample.args], sample.kwargs))
    outputs = [y for y in tree_leaves(op(*args, **kwargs)) if isinstance(y, torch.Tensor)]
    inputs = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor) and x.requires_grad]
    ends = [y for y in outputs if y.requires_grad]
    upstream = [((torch.arange(y.numel()) * 7 % 11 - 4) / 4).view(y.shape).to(y.dtype) for y in ends]
    gradients = torch.autograd.grad(ends, inputs, upstream, materialize_grads=True) if ends and inputs else ()
    return [x.detach() for x in (*outputs, *gradients)]


def portably(op, sample, threads=1):
    with thread_pool(threads), PortableMode().active() as mode:
        found = results(op, sample)
    return None if mode.obstacle else found


def distance(x, exact):
    x, exact = x.double(), exact.double()
    gaps = torch.where((x == exact) | (x.isnan() & exact.isnan()), 0, (x - exact).abs().nan_to_num(torch.inf))
    return gaps.max().item() / max(1, exact.nan_to_num(0, 0, 0).abs().max().item()) if x.numel() else 0


def as_bytes(found):
    return b"".join(torch.where(x != x, 0, x).double().numpy().tobytes() for x in found)


def complaint(op, sample):
    """Rounding may be magnified, so torch's own error in float32 sets the scale."""
    try:
        theirs, exact = results(op, sample), results(op, sample, torch.float64)
    except RuntimeError, TypeError:  # it needs float32, or has no gradient
        return None
    if (ours := portably(op, sample)) is None:
        is_of_nn = op.name.startswith("nn.functional.") and op.name.split(".")[-1] not in NATIVE_IN_NN
        return "is native" if is_of_nn else None
    for x, single, double in zip(ours, theirs, exact, strict=True):
        if (x.shape, x.dtype) != (single.shape, single.dtype):
            return f"gives {x.dtype} {list(x.shape)}"
        if x.shape == double.shape and distance(x, double) > max(2e-5, 4 * distance(single, double)):
            return f"is off by {distance(x, double):.1e}"
    return None


@pytest.mark.filterwarnings("ignore")
def test_values_and_gradients_agree_with_torch():
    checked = [(op, sample) for op in operations() for sample in samples_of(op)]
    assert len(checked) > 2500
    assert {(op.name, text) for op, sample in checked if (text := complaint(op, sample))} == set()


@pytest.mark.filterwarnings("ignore")
def test_layers_give_the_same_bits_for_other_strides_and_threads():
    differing = set()
    for op in (
        op for op in operations() if op.name.startswith("nn.functional.") or op.name in ("sum", "matmul")
    ):
        for sample in samples_of(op)[:3]:
            first, second = portably(op, sample), portably(op, sample.noncontiguous(), threads=3)
            if first and as_bytes(first) != as_bytes(second):
                differing.add(op.name)
    assert differing == set()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for op in operations():
        digest = hashlib.sha256()
        for sample in samples_of(op):
            with suppress(RuntimeError, TypeError):
                digest.update(as_bytes(portably(op, sample) or []))
        print(op.name, op.variant_test_name, digest.hexdigest()[:16])

"""The arithmetic that scripts get: it is torch's to rounding, and has the general engine's bits."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn, optim
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import mnistlab
from mnistlab.numerics.general import PortableMode
from mnistlab.numerics.general.primitives import PRIMITIVES

OPTIMIZERS = [
    *[(kind, {}) for kind in (optim.Adadelta, optim.Adagrad, optim.Adamax, optim.ASGD, optim.Adafactor)],
    *[(kind, {}) for kind in (optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop)],
    (optim.LBFGS, {"max_iter": 2}),
    *[(optim.AdamW, {way: True, "amsgrad": True}) for way in ("foreach", "fused", "maximize")],
    *[
        (optim.SGD, {way: True, "momentum": 0.9, "weight_decay": 0.1})
        for way in ("foreach", "fused", "nesterov")
    ],
    *[(kind, {"foreach": True}) for kind in (optim.Adadelta, optim.NAdam, optim.RAdam, optim.RMSprop)],
    (optim.Adam, {"fused": True, "weight_decay": 0.1, "betas": (0.5, 0.9)}),
]


def trained(model, kind, options, x, y):
    optimizer = kind(model.parameters(), lr=0.01, **options)

    def closure():
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(x), y)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 100 if kind is optim.LBFGS else 0.3)
        return loss

    for _ in range(4):
        optimizer.step(closure)
    return nn.utils.parameters_to_vector(model.parameters())


@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_torchs_optimizers(kind, options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))
    job = kind, options, torch.randn(20, 6), torch.randint(3, (20,))
    with mnistlab.portable() as block:
        ours = trained(copy.deepcopy(model), *job)
    assert block.guarantee == "portable"
    torch.testing.assert_close(ours, trained(model, *job), atol=2e-5, rtol=1e-4)


@given(st.integers(1, 40_000), st.floats(-2, 2), st.booleans())
def test_the_quick_forms_have_the_primitives_bits(size, p, in_place):
    x, a, b = torch.randn(3, size, generator=torch.Generator().manual_seed(size))
    calls = {"add": ((a,), {"alpha": p}), "sub": ((a,), {"alpha": p}), "lerp": ((a, p), {}), "sqrt": ((), {})}
    calls |= {name: ((a, b), {"value": p}) for name in ("addcmul", "addcdiv")}
    for name, (args, options) in calls.items():
        with PortableMode().active():
            quick = getattr(x.abs(), name + "_" * in_place)(*args, **options)
            assert torch.equal(quick, PRIMITIVES[name](x.abs(), *args, **options)), name


def test_a_block_has_the_general_engines_bits_and_leaves_torch_as_it_was():
    def work():
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Flatten(2), nn.TransformerEncoderLayer(36, 2, 8)
        (loss := nn.Sequential(*layers)(torch.randn(4, 3, 8, 8)).logsumexp(1).sum()).backward()
        return loss, layers[0].weight.grad

    before = work(), torch.get_num_threads(), torch.backends.mkldnn.enabled
    with mnistlab.portable(threads=3):
        ours = work()
    with PortableMode().active():
        torch.testing.assert_close(ours, work(), atol=0, rtol=0)
    torch.testing.assert_close((work(), torch.get_num_threads(), torch.backends.mkldnn.enabled), before)


def test_a_block_warns_of_what_is_not_portable():
    with pytest.warns(UserWarning, match="lgamma in test_arithmetic.py"), mnistlab.portable() as block:
        torch.ones(2).lgamma()
    assert block.guarantee == "same-setup"


def test_a_script_cannot_tell_that_images_are_channels_last_or_that_adam_takes_one_pass(cli):
    file = Path(__file__).with_name("own") / "layouts.py"
    *ours, was_moved = cli("run", "--no-track", file).stdout.split()
    *plain, _ = subprocess.run(
        [sys.executable, file, "in a block"], capture_output=True, text=True
    ).stdout.split()
    assert (was_moved, len(ours)) == ("True", 22)
    assert ours == plain


@pytest.mark.parametrize("shapes", [(0.2, 0.2), (1.0, 5.0)])
def test_beta_has_its_distribution(shapes):
    with mnistlab.portable() as block:
        torch.manual_seed(0)
        sample = torch.distributions.Beta(*shapes).sample([5000])
    assert block.guarantee == "portable"
    assert stats.kstest(sample.double().numpy(), stats.beta(*shapes).cdf).statistic < 0.03


@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
def test_a_trace_holds_the_convolution():
    layer, (x, y) = nn.Conv2d(2, 3, 3), torch.randn(2, 1, 2, 5, 5)
    with mnistlab.portable() as block:
        traced = torch.jit._trace.trace(layer, x)  # public until torch 2.16
        assert torch.equal(traced(y), layer(y))
    assert block.guarantee == "portable"
    torch.testing.assert_close(traced(y), layer(y))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.sparse_coo_tensor([[0]], [1.0], (3,)),
        lambda: torch.sparse_csr_tensor([0, 1], [0], [1.0]),
        lambda: nn.Embedding(3, 2, sparse=True)(torch.tensor([1])).sum().backward(),
        lambda: torch.kaiser_window(9),
    ],
)
def test_what_passes_the_dense_kernels_by_is_noticed(make):
    with pytest.warns(UserWarning, match="no portable form"), mnistlab.portable():
        make()


def test_workers_that_start_in_the_block_are_portable():
    def batch(**options):
        return next(iter(torch.utils.data.DataLoader([x], None, collate_fn=torch.sigmoid, **options)))

    x = torch.linspace(-5, 5, 1000)
    with mnistlab.portable():
        here, there = batch(), batch(num_workers=1, multiprocessing_context="forkserver")
    assert torch.equal(here, there) and not torch.equal(here, batch())


def test_export_modes_and_subclasses_still_work():
    layer, x = nn.Linear(3, 2), torch.randn(4, 3)
    with mnistlab.portable() as block:
        with FlopCounterMode(display=False) as counter:
            counted = layer(x)
        assert torch.equal(torch.export.export(layer, (x,)).module()(x), counted)
        assert torch.equal(TwoTensor(x, x).sin().b, x.sin())
    assert (block.guarantee, counter.get_total_flops()) == ("portable", 48)

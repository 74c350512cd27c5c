import numpy as np
import pytest
import torch

import mnistlab
from mnistlab.config.compose import compose, options
from mnistlab.config.flags import Request
from mnistlab.errors import InputError
from mnistlab.models.alexnet import AlexNet
from mnistlab.models.cnn import CNN
from mnistlab.models.mlp import MLP
from mnistlab.models.resnet import ResNet
from mnistlab.models.simpleconv3 import SimpleConv3
from mnistlab.models.xception import Xception
from mnistlab.training.components import Code, build
from tests.runs import receipt_in


@pytest.mark.parametrize(
    ("make", "count"),
    [
        (lambda: MLP(1, 10, (28, 28)), 785 * 100 + 101 * 10),
        (lambda: CNN(1, 10, (28, 28)), 431_080),
        (
            lambda: SimpleConv3(3, 2, (60, 60)),
            28 * 12 + 109 * 24 + 217 * 48 + 2 * 84 + 1729 * 1200 + 1201 * 128 + 258,
        ),
        (lambda: AlexNet(3, 1000, (224, 224)), 61_100_840),
        (lambda: ResNet(3, 1000, 18), 11_689_512),
        (lambda: ResNet(3, 1000, 34), 21_797_672),
        (lambda: ResNet(3, 1000, 50), 25_557_032),
        (lambda: Xception(3, 1000), 22_855_952),
    ],
)
def test_parameter_counts_are_the_published_ones(make, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in make().parameters()) == count


@pytest.fixture
def odd_images(tmp_path):
    """Small, not square, in colour, and one more than a batch."""
    images = np.random.default_rng(0).integers(0, 256, (12, 11, 19, 3), np.uint8)
    labels = np.arange(12) % 3
    np.savez(
        tmp_path / "odd.npz", x_train=images[:9], y_train=labels[:9], x_test=images[9:], y_test=labels[9:]
    )
    return "odd.npz"


@pytest.mark.parametrize("model", sorted(set(options("model")) - {"resnet", "resnet34"}))
def test_every_model_is_portable_and_agrees_with_torch(train, odd_images, model):
    dropout = ["model.dropout=0"] if model == "alexnet" else []
    portable, native = (
        train(
            model,
            f"numerics={numerics}",
            *dropout,
            dataset=odd_images,
            max_epoch=1,
            batch_size=8,
            learning_rate=1e-6,
        )
        for numerics in ("portable", "native")
    )
    assert (portable.guarantee, native.guarantee) == ("portable", "same-setup")
    for key in ("train_loss", "test_loss"):
        assert portable.epochs[0][key] == pytest.approx(native.epochs[0][key], rel=2e-3)


def test_resnet_is_resnet50_and_input_size_resizes(train, odd_images):
    assert compose(Request("resnet", "mnist")).config.model.model_extra["depth"] == 50
    run = train("cnn", "model.input_size=40", dataset=odd_images, max_epoch=1)
    assert mnistlab.load_model(run.run_id).hidden.in_features == 50 * 7 * 7
    with pytest.raises(InputError, match="alexnet needs at least 63"):
        train("alexnet", "model.input_size=32")


def test_initial_weights_follow_the_seed_and_the_asked_distribution():
    def weights(*overrides):
        return build(
            compose(Request("mlp", "mnist", overrides)).config, (28, 28, 1), 10, Code()
        ).model.hidden.weight.detach()

    assert torch.equal(weights(), weights())
    assert not torch.equal(weights(), weights("seed=1"))
    assert weights().std() == pytest.approx((2 / 784) ** 0.5, rel=0.01)
    assert weights("model.init=singa").std() == pytest.approx((2 / 884) ** 0.5, rel=0.01)


def test_the_worked_example(cli, example):
    run = cli.json(
        "train", "gated", "mnist-mini", "--config-dir", "conf", "loss=focal", "-m", "1", "run.track=false"
    )
    assert run["guarantee"] == "portable"
    assert run["epochs"][0]["test_accuracy"] > 0.8
    folder = cli.folder / "runs" / run["run_id"]
    assert set(receipt_in(folder)["sources"]) == {"gated.py", "blocks.py"}
    assert (folder / "source" / "blocks.py").read_bytes() == (cli.folder / "blocks.py").read_bytes()
    assert cli.json("verify-repro")["verdict"] == "reproduced"


def test_an_edited_model_is_imported_afresh_in_one_process(own_model):
    first, second = own_model("return self.head(x * 1)"), own_model("return self.head(x * 2)")
    assert first.fingerprint != second.fingerprint
    assert first.fingerprint == own_model("return self.head(x * 1)").fingerprint


def test_forward_really_runs_at_every_step(own_model):
    branching = own_model("return self.head(x * 2 if self.calls == 7 else x)")
    assert branching.guarantee == "portable"
    assert branching.fingerprint != own_model("return self.head(x)").fingerprint


def test_unused_and_frozen_parameters_stay_as_they_are(own_model):
    init = "self.spare = nn.Parameter(torch.ones(3)); self.norm.weight.requires_grad_(False)"
    for numerics in ("portable", "native"):
        run = own_model(
            "return self.head(x)", f"numerics={numerics}", "optimizer.weight_decay=0.5", init=init
        )
        model = mnistlab.load_model(run.run_id)
        assert (model.spare == 1).all()
        assert (model.norm.weight == 1).all()
        assert model.norm.bias.any()


def test_shared_weights_and_no_grad_match_torch(own_model):
    forward = "with torch.no_grad(): y = self.head(x)\n        "
    forward += "return self.head(x) + self.head(x * self.gain.to(x.device)) - y"
    init = "self.gain = nn.Parameter(0.1 * torch.randn(196))"
    portable, native = (own_model(forward, f"numerics={n}", init=init) for n in ("portable", "native"))
    assert portable.epochs[0]["test_loss"] == pytest.approx(native.epochs[0]["test_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("forward", "init"),
    [
        ("return self.head(x.sin())", "pass"),
        ("return self.head(x.sin() if self.calls >= 5 else x)", "pass"),
        ("return self.head(x if self.training else x.sin())", "pass"),
        ("self.seen = x.detach().mean(); return self.head(x)", "self.seen = nn.Buffer(torch.zeros(()))"),
    ],
)
def test_what_the_fast_engine_declines_is_portable_all_the_same(own_model, forward, init):
    run, native = (own_model(forward, f"numerics={n}", init=init) for n in ("portable", "native"))
    assert (run.guarantee, engine_of(run)) == ("portable", "general")
    assert run.epochs[0]["test_loss"] == pytest.approx(native.epochs[0]["test_loss"], rel=1e-4)
    assert mnistlab.load_model(run.run_id).norm.num_batches_tracked == 12


def engine_of(run):
    return receipt_in(run.run_dir)["engine"]


def test_a_constructor_may_compute_and_read_weights_on_the_fast_engine(own_model):
    torch.save(torch.linspace(-1, 1, 10), "bias.pt")
    init = "nn.init.orthogonal_(self.head.weight); self.head.bias.data.copy_(torch.load('bias.pt'))"
    assert engine_of(own_model("return self.head(x)", init=init)) == "fast"


@pytest.mark.parametrize(
    ("forward", "init", "named"),
    [
        ("return self.head(x.exp().lgamma())", "pass", "lgamma in mine.py, line 14"),
        (
            "return self.head(x.exp().lgamma() if self.calls >= 5 else x)",
            "pass",
            "lgamma in mine.py, line 14",
        ),
        ("return self.head(x if self.training else x.i0())", "pass", "i0 in mine.py, line 14"),
        ("return self.head(x)", "self.table = torch.ones(3).digamma()", "digamma in mine.py, line 9"),
    ],
)
def test_another_operation_means_native_under_auto_and_refusal_under_portable(
    own_model, caplog, forward, init, named
):
    auto = own_model(forward, "optimizer.lr=1e-4", init=init)
    assert (auto.guarantee, auto.native_because, named in caplog.text) == ("same-setup", named, True)
    assert mnistlab.load_model(auto.run_id).norm.num_batches_tracked == 12
    native = own_model(forward, "optimizer.lr=1e-4", "numerics=native", init=init)
    assert auto.epochs[0]["test_loss"] == pytest.approx(native.epochs[0]["test_loss"], rel=1e-4)
    with pytest.raises(InputError, match=f"numerics=portable cannot run this model: {named}"):
        own_model(forward, "optimizer.lr=1e-4", "numerics=portable", init=init)


def test_flush_to_zero_ends_the_guarantee(own_model):
    try:
        run = own_model("return self.head(x)", init="torch.set_flush_denormal(True)")
    finally:
        torch.set_flush_denormal(False)
    assert "flush-to-zero" in run.native_because


@pytest.mark.parametrize(
    ("forward", "init", "message"),
    [
        (
            "return self.head(x[:, :5])",
            "pass",
            r"mine\.py, line 14: weights for 196 input features were given 5",
        ),
        ("return self.head(x), x", "pass", "returned a tuple"),
        ("return self.head(x)[:, :3]", "pass", "outside the model's 3 outputs"),
        ("return x", "self.lazy = nn.LazyLinear(3)", "lazy"),
        ("return x", "import missing_module", "missing_module"),
        ("return x +", "pass", r"mine\.py cannot be imported"),
    ],
)
def test_a_broken_model_gets_a_clear_error(own_model, forward, init, message):
    with pytest.raises(InputError, match=message):
        own_model(forward, init=init)

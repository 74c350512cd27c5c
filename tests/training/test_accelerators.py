"""The accelerator's path runs on the CPU here. The tests that need a GPU are skipped without one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mnistlab
from mnistlab.config.schema import Device
from mnistlab.errors import Interrupted
from mnistlab.training import ranks
from mnistlab.training.engines.native import NativeEngine
from tests.runs import receipt_in, stop_at

GPUS = [
    pytest.param(name, marks=pytest.mark.skipif(not module.is_available(), reason=f"needs {name}"))
    for name, module in (("cuda", torch.cuda), ("mps", torch.mps))
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs cuda")
NATIVE = ("numerics=native", "device.threads=1", "trainer.max_steps=110")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(Device, "is_accelerator", True)


def results(run):
    receipt = receipt_in(run.run_dir)
    return receipt["digests"], receipt["epochs"], receipt["fingerprint"]


@pytest.mark.parametrize(
    "words",
    [
        "cnn model.dropout=0.5 model.filters=[4,8] schedule=cosine",
        "simpleconv3 augment.crop=2 model.input_size=16",
        "mlp precision=bfloat16",
        "mlp distributed.world_size=2",
    ],
)
def test_grouped_steps_on_pixels_equal_plain_ones(train, as_on_a_gpu, words, monkeypatch):
    forward = NativeEngine.forward  # in a GPU's layout
    monkeypatch.setattr(NativeEngine, "forward", lambda *args, channels_last=False: forward(*args))
    plain = train(*words.split(), *NATIVE)
    as_on_a_gpu()
    assert results(train(*words.split(), *NATIVE)) == results(plain)


def test_adam_with_clipping_stays_close(train, as_on_a_gpu):
    words = ("mlp", "optimizer=adam", "trainer.clip_norm=0.5", *NATIVE)
    plain = train(*words)
    as_on_a_gpu()
    assert train(*words).epochs[-1]["test_loss"] == pytest.approx(plain.epochs[-1]["test_loss"], rel=1e-3)


def test_an_interrupt_waits_for_the_end_of_the_group(train, as_on_a_gpu):
    as_on_a_gpu()
    with pytest.raises(Interrupted, match="saved at step 50"):
        train("mlp", *NATIVE, "run.checkpoint_seconds=0", observer=stop_at(7))
    assert results(mnistlab.resume()) == results(train("mlp", *NATIVE))


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize(
    "words", ["cnn model.dropout=0.2", "cnn precision=float16", "resnet18 augment.crop=2"]
)
def test_gpu_runs_learn_repeat_and_resume(train, device, words):
    words = (*words.split(), f"device={device}")
    whole = train(*words)
    assert (whole.guarantee, whole.epochs[-1]["test_accuracy"] > 0.85) == ("same-setup", True)
    assert mnistlab.verify().verdict == "reproduced"
    assert train(*words, disable_graph=True).fingerprint == whole.fingerprint
    with pytest.raises(Interrupted):
        train(*words, observer=stop_at(7))
    assert results(mnistlab.resume()) == results(whole)
    assert (
        train(words[0], f"run.init_from={whole.run_id}", "trainer.max_steps=1").epochs[0]["test_accuracy"]
        > 0.8
    )


@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_gpu_computes_what_the_cpu_does(train, device, optimizer):
    """Closer than TF32's 10 bits would come."""
    start = train("cnn", "trainer.max_steps=1").run_id
    words = ("cnn", f"run.init_from={start}", f"optimizer={optimizer}", "trainer.max_steps=3")
    there, here = (train(*words, f"device={name}").epochs[0] for name in (device, "cpu"))
    for name in ("train_loss", "test_loss"):
        assert there[name] == pytest.approx(here[name], rel=1e-5)


@needs_cuda
def test_adaptive_pooling_on_cuda_has_a_way_on(train):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(36, 10))
    with pytest.raises(mnistlab.InputError, match=r"adaptive_avg_pool2d.*\n.*numerics=unrepeatable"):
        train(model, "device=cuda")
    assert train(model, "device=cuda", "numerics=unrepeatable").guarantee == "none"


ON_CUDA = """
import sys, torch
torch.use_deterministic_algorithms(sys.argv[1] == "deterministic")
features, head = torch.nn.Conv2d(3, 4, 3).cuda(), torch.nn.Linear(144, 2).to(sys.argv[2])
optimizer = torch.optim.AdamW(head.parameters())
for _ in range(5):
    found = features(torch.randn(9, 3, 8, 8, device="cuda")).flatten(1)
    head(found.to(sys.argv[2])).square().mean().backward()
    optimizer.step()
"""


@needs_cuda
@pytest.mark.parametrize("trained_on", ["cuda", "cpu"])
def test_a_script_that_uses_cuda_has_the_guarantee_that_it_asks_torch_for(cli, trained_on):
    (cli.folder / "s.py").write_text(ON_CUDA)
    assert cli.run_json("--no-track", "s.py", "quick", trained_on)["guarantee"] == "none"
    assert cli.run_json("--no-track", "s.py", "deterministic", trained_on)["guarantee"] == "same-setup"
    assert mnistlab.verify().verdict == "reproduced"


@needs_cuda
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(5, device="cuda"),
        lambda: torch.rand(5, device="cuda", generator=torch.Generator("cuda").manual_seed(1)),
        lambda: torch.randint(9, (5,), device="cuda"),
        lambda: torch.randperm(5, device="cuda"),
        lambda: torch.linspace(0, 1, 7, device="cuda"),
        lambda: torch.arange(0, 1, 0.3, device="cuda"),
        lambda: torch.randn_like(torch.ones(5), device="cuda"),
        lambda: torch.empty(5, device="cuda").uniform_(),
        lambda: F.dropout(torch.ones(1 << 19).cuda() * 3 + 1),
    ],
)
def test_portable_leaves_a_gpus_work_to_torch(make):
    torch.manual_seed(0)
    plain = make()
    torch.manual_seed(0)
    with pytest.warns(UserWarning, match="on a GPU"), mnistlab.portable():
        assert torch.equal(make(), plain)


def test_float32_is_not_tf32_while_it_trains(train, monkeypatch):
    def switches():
        cudnn = torch.backends.cudnn
        return cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32, cudnn.benchmark

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before, seen = switches(), set()
    train("mlp", "numerics=native", "trainer.max_steps=2", observer=lambda _: seen.add(switches()))
    assert (before, seen, switches()) == ((True, False, True), {(False, False, False)}, before)


class Unpooling(nn.Linear):
    """On the CPU, this is among the few operations that torch has no deterministic form of."""

    def forward(self, x):
        return super().forward(F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2).flatten(1))


def test_an_operation_without_a_deterministic_form_has_a_way_on(train):
    with pytest.raises(mnistlab.InputError, match=r"max_unpooling2d.*\n.*numerics=unrepeatable"):
        train(Unpooling(784, 10), "numerics=native")
    result = train(Unpooling(784, 10), "numerics=unrepeatable", "trainer.max_steps=3")
    assert result.guarantee == "none"
    train("mlp", "numerics=unrepeatable", "trainer.max_steps=1")
    assert train("mlp", "run.init_from=latest", "trainer.max_steps=1").guarantee == "none"


def test_a_cpu_job_under_torchrun_does_not_ask_for_nccl(monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.distributed, "init_process_group", asked.append)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with ranks.joined():
        assert asked == ["gloo"]

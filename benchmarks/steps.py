"""One training step of many models against torch, in whichever memory layout is faster for it."""

import copy
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import nn

from benchmarks.measuring import medians, timed
from benchmarks.peers.tuned import optimizer
from benchmarks.tables import Options, Rows, against
from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.data.dataset import Dataset, Split
from mnistlab.training.components import Code
from mnistlab.training.trainer import Trainer, open_trainer

GREY, RGB, CIFAR, IMAGENET = (28, 28, 1), (28, 28, 3), (32, 32, 3), (224, 224, 3)
DENSE = "model.stages=[[64,64,64],[128,128,128]]"
AUGMENTED = ("augment.crop=2", "augment.flip=true", "augment.cutout=8")
CASES = {
    "cnn": ("cnn", GREY, 64),
    "mlp": ("mlp", GREY, 128),
    "cnn, batch 7": ("cnn", GREY, 7),
    "cnn, batch 32": ("cnn", GREY, 32),
    "cnn, batch 500": ("cnn", GREY, 500),
    "cnn, 3x32x32": ("cnn", CIFAR, 64),
    "cnn, 6 and 16 filters": ("cnn model.filters=[6,16] model.hidden_size=120", GREY, 64),
    "cnn, 32 and 64 3x3 filters": ("cnn model.filters=[32,64] model.kernel_size=3", GREY, 64),
    "dense 3x3 stack": (f"vgg {DENSE}", CIFAR, 32),
    "vgg": ("vgg", CIFAR, 64),
    "simpleconv3": ("simpleconv3", (60, 60, 3), 64),
    "vit": ("vit", GREY, 64),
    "alexnet": ("alexnet", CIFAR, 64),
    "resnet18": ("resnet18", RGB, 32),
    "resnet34": ("resnet34", CIFAR, 64),
    "resnet50": ("resnet50", CIFAR, 64),
    "xceptionnet": ("xceptionnet", CIFAR, 64),
    "resnet18, 224 px": ("resnet18", IMAGENET, 16),
    "resnet18, 224 px, batch 32": ("resnet18", IMAGENET, 32),
}
LAYOUTS = (torch.channels_last, torch.contiguous_format)
ROUNDS = 7
ROUND_SECONDS = 0.3
Step = Callable[[], object]


def synthetic(shape: tuple[int, int, int], count: int) -> Dataset:
    """Noise that cannot be learnt in time, so that gradients stay as dense as they ever are."""
    random = np.random.default_rng(0)
    split = Split(random.integers(0, 256, (count, *shape), np.uint8), random.integers(0, 10, count))
    return Dataset(
        "noise", split, split, None, tuple("0123456789"), "", (0.5,) * shape[2], (0.29,) * shape[2], {}
    )


def torch_step(
    model: nn.Module,
    images: np.ndarray,
    layout: torch.memory_format,
    bfloat16: bool = False,
    compiled: bool = False,
) -> Step:
    model = copy.deepcopy(model)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.clone(memory_format=layout if tensor.ndim == 4 else torch.contiguous_format)
    x, sgd = torch.from_numpy(images).clone(memory_format=layout), optimizer(model)
    forward = torch.compile(model) if compiled else model
    precision = partial(torch.autocast, "cpu") if bfloat16 else nullcontext

    def step() -> None:
        sgd.zero_grad()
        with precision():
            loss = nn.functional.cross_entropy(forward(x), torch.randint(10, (len(x),)))
        loss.backward()
        sgd.step()

    return step


def milliseconds(step: Step) -> float:
    time.sleep(0.1)  # lets the other side's threads stop spinning
    step()
    times, end = [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 2 or time.perf_counter() < end:
        times.append(timed(step))
    return 1000 * statistics.median(times)


@contextmanager
def torchs_defaults(count: int) -> Iterator[None]:
    """An open trainer has changed these."""
    threads, mode = torch.get_num_threads(), torch.get_deterministic_debug_mode()
    torch.set_num_threads(count), torch.set_deterministic_debug_mode("default")
    yield
    torch.set_num_threads(threads), torch.set_deterministic_debug_mode(mode)


def side_by_side(trainer: Trainer, rounds: int, *variants: dict[str, bool]) -> list[float]:
    """Our step, torch's in its faster layout, and any variants of that.

    Ours includes making the batch and the digest; torch is handed a batch that is ready.
    """
    batches = itertools.chain.from_iterable(map(trainer.batches.training, itertools.repeat(0)))
    peer = partial(torch_step, trainer.built.model, next(batches).images)
    peers = [*map(peer, LAYOUTS), *(peer(LAYOUTS[0], **variant) for variant in variants)]
    trials = [partial(torchs_defaults(trainer.engine.threads)(milliseconds), step) for step in peers]
    ours, *theirs = medians(rounds, partial(milliseconds, lambda: trainer.step(next(batches), 0)()), *trials)
    return [ours, min(theirs[:2]), *theirs[2:]]


def built_in(words: str, shape: tuple[int, int, int], batch: int) -> AbstractContextManager[Trainer]:
    model, *overrides = words.split()
    config = compose(Request(model, "mnist", overrides, {"batch_size": batch})).config
    return open_trainer(config, synthetic(shape, 40 * batch), Code())


def batch_milliseconds(*overrides: str) -> float:
    """Of making a whole epoch's batches, for each batch."""
    with open_trainer(
        compose(Request("cnn", "mnist", overrides)).config, synthetic(GREY, 200 * 64), Code()
    ) as trainer:
        return milliseconds(lambda: sum(1 for _ in trainer.batches.training(0))) / 200


def against_torch(options: Options) -> Rows:
    yield ["step", "input", "batch", "mnistlab", "torch", "ratio"]
    for name, (words, shape, batch) in CASES.items():
        if any(word in name for word in options.cases or [""]):
            with built_in(words, shape, batch) as trainer:
                times = side_by_side(trainer, ROUNDS)
            yield [name, "x".join(map(str, reversed(shape))), batch, *against(*times, "ms")]
    extra = batch_milliseconds(*AUGMENTED) - batch_milliseconds()
    yield ["what crop, flip and cutout add", "1x28x28", 64, f"{extra:.3f} ms", None, None]

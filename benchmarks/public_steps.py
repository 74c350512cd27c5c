"""One training step of public models against torch. It needs torchvision and timm."""

import logging
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from statistics import geometric_mean

from benchmarks import steps
from benchmarks.public_models import trainer_of
from benchmarks.tables import Options, Rows, against, cell

# Side and batch. These were chosen before any kernel was tuned.
TUNED_ON = {
    "torchvision/mobilenet_v2": (224, 16),
    "torchvision/mobilenet_v3_small": (224, 32),
    "torchvision/efficientnet_b0": (128, 32),
    "torchvision/shufflenet_v2_x1_0": (224, 16),
    "torchvision/regnet_y_400mf": (224, 16),
    "torchvision/densenet121": (128, 16),
    "torchvision/resnext50_32x4d": (128, 16),
    "torchvision/squeezenet1_1": (224, 16),
    "torchvision/convnext_tiny": (128, 16),
    "torchvision/swin_t": (224, 4),
    "timm/seresnet18": (128, 32),
    "timm/deit_tiny_patch16_224": (224, 16),
    "timm/mixer_s32_224": (224, 16),
    "timm/mobilevit_xxs": (128, 32),
    "timm/poolformer_s12": (128, 16),
}
# These were measured once, when the tuning was over.
KEPT_ASIDE = {
    "torchvision/mnasnet0_5": (160, 24),
    "torchvision/vit_b_32": (224, 6),
    "timm/ghostnet_100": (192, 12),
    "timm/resnet26d": (96, 48),
    "timm/pvt_v2_b0": (160, 20),
}
ON_TORCHS_KERNELS = (
    "torchvision/efficientnet_b0",
    "torchvision/mobilenet_v3_small",
    "timm/deit_tiny_patch16_224",
)
WITH_VARIANTS = ("timm/seresnet18", "torchvision/mobilenet_v2", "timm/deit_tiny_patch16_224")


def apart[T](job: Callable[..., T], *arguments: object) -> T:
    """In a fresh process, as what the allocator has seen before changes torch's speed."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def measure(
    name: str, rounds: int, overrides: list[str], *variants: dict[str, bool]
) -> tuple[str, list[float]]:
    logging.getLogger("mnistlab").setLevel(logging.ERROR)
    side, batch = (TUNED_ON | KEPT_ASIDE)[name]
    with trainer_of(name, batch, *overrides, side=side) as trainer:
        times = steps.side_by_side(trainer, rounds, *variants)
    return trainer.engine.name, times


def _table(names: list[str], options: Options, *overrides: str) -> Rows:
    yield ["step", "side", "batch", "engine", "mnistlab", "torch", "ratio"]
    ratios = []
    for name in names:
        if any(word in name for word in options.cases or [""]):
            engine, (ours, theirs) = apart(measure, name, options.rounds, overrides)
            ratios.append(theirs / ours)
            yield [f"`{name}`", *(TUNED_ON | KEPT_ASIDE)[name], engine, *against(ours, theirs, "ms")]
    yield ["geometric mean", *[None] * 5, f"{geometric_mean(ratios):.2f}"]


def tuned_on(options: Options) -> Rows:
    return _table(list(TUNED_ON), options)


def kept_aside(options: Options) -> Rows:
    return _table(list(KEPT_ASIDE), options)


def native(options: Options) -> Rows:
    return _table(list(ON_TORCHS_KERNELS), options, "numerics=native")


def other_peers(options: Options) -> Rows:
    """`torch.compile` needs a C++ compiler, and minutes."""
    yield ["step", "mnistlab", "torch in float32", "with bfloat16 autocast", "with `torch.compile`"]
    for name in WITH_VARIANTS:
        _, (ours, *theirs) = apart(measure, name, options.rounds, [], {"bfloat16": True}, {"compiled": True})
        yield [f"`{name}`", f"{cell(ours)} ms", *(f"{cell(each)} ms, {each / ours:.2f}" for each in theirs)]

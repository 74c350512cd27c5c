"""What is pinned: each case gives a digest. `python -m tests.golden.cases` records those not recorded yet."""

import hashlib
import json
import math
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import mnistlab
from mnistlab.numerics.fast.construction import Construction
from tests.golden import general
from tests.numerics.harness import portable
from tests.runs import receipt_in

RECORD = Path(__file__).with_name("digests.json")

# Past 256 rows and with odd sizes, so that each sum has several chunks and a remainder.
IMAGES, ROWS, WIDE = (5, 6, 11, 9), (300, 7), (3, 5, 301)
CHANNELS, LABELS = (6,), torch.arange(300) * 5 % 7


def values(*shape, seed=0):
    """Between -4 and 4, from raw bits: NumPy does not promise that its samplers stay the same."""
    bits = np.random.Philox(key=seed).random_raw(math.prod(shape))
    return ((bits >> 11) / 2.0**50 - 4).astype(np.float32).reshape(shape)


def digest(arrays):
    return hashlib.sha256(b"".join(np.asarray(array, order="C").tobytes() for array in arrays)).hexdigest()[
        :16
    ]


def class_weights():
    return torch.tensor([0.3, 1.7, 1.0, 0.9, 2.3, 0.1, 1.1])


def batch_norm(x, weight, bias, training):
    mean, variance = torch.full(CHANNELS, 0.3), torch.full(CHANNELS, 1.7)
    normalised = F.batch_norm(x, mean, variance, weight, bias, training)
    return torch.cat([normalised.flatten(), mean, variance])


def loss(function, **options):
    return lambda x: function(x, LABELS, **options), ROWS


def weighted_loss(function, reduction):
    return lambda x: function(x, LABELS, class_weights(), reduction=reduction), ROWS


# A function of tensors, and their shapes.
OPERATIONS = {
    "linear": (F.linear, (300, 270), (19, 270), (19,)),
    "linear on few rows": (F.linear, (2, 270), (19, 270), (19,)),
    "linear on three axes": (F.linear, WIDE, (4, 301)),
    "matmul": (torch.matmul, ROWS, (7, 5)),
    "conv2d": (F.conv2d, IMAGES, (19, 6, 3, 3), (19,)),
    "conv2d strided": (partial(F.conv2d, stride=(2, 1), padding=2, dilation=(1, 2)), IMAGES, (5, 6, 3, 2)),
    "conv2d same": (partial(F.conv2d, padding="same"), IMAGES, (5, 6, 2, 4)),
    "conv2d grouped": (partial(F.conv2d, padding=1, groups=2), IMAGES, (8, 3, 3, 3), (8,)),
    "conv2d depthwise": (partial(F.conv2d, padding=1, groups=6), IMAGES, (6, 1, 3, 3), CHANNELS),
    "conv2d pooled": (lambda *a: F.max_pool2d(F.conv2d(*a).relu(), 2), IMAGES, (19, 6, 3, 3), (19,)),
    "max_pool2d": (lambda x: F.max_pool2d(x, 3, 1, 1, ceil_mode=True), IMAGES),
    "avg_pool2d": (lambda x: F.avg_pool2d(x, 3, 2, 1), IMAGES),
    "avg_pool2d of real cells": (lambda x: F.avg_pool2d(x, 3, 1, 1, True, False), IMAGES),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x, (4, 2)), IMAGES),
    "adaptive_max_pool2d": (lambda x: F.adaptive_max_pool2d(x, (7, 5)), IMAGES),
    "batch_norm": (partial(batch_norm, training=True), IMAGES, CHANNELS, CHANNELS),
    "batch_norm in evaluation": (partial(batch_norm, training=False), IMAGES, CHANNELS, CHANNELS),
    "batch_norm on rows": (partial(batch_norm, training=True), (300, 6), CHANNELS, CHANNELS),
    "batch_norm on three axes": (lambda x: F.batch_norm(x, None, None, training=True), WIDE),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (301,), w, b), WIDE, (301,), (301,)),
    "layer_norm on images": (lambda x: F.layer_norm(x, IMAGES[1:]), IMAGES),
    "group_norm": (lambda x, w, b: F.group_norm(x, 2, w, b), IMAGES, CHANNELS, CHANNELS),
    "relu": (F.relu, IMAGES),
    "relu6": (lambda x: F.relu6(2 * x), IMAGES),
    "hardtanh": (F.hardtanh, IMAGES),
    "leaky_relu": (lambda x: F.leaky_relu(x, 0.1), IMAGES),
    "gelu": (F.gelu, IMAGES),
    "gelu by tanh": (partial(F.gelu, approximate="tanh"), IMAGES),
    "silu": (F.silu, IMAGES),
    "sigmoid": (torch.sigmoid, IMAGES),
    "tanh": (torch.tanh, IMAGES),
    "exp": (lambda x: (9 * x).exp(), IMAGES),
    "log": (lambda x: x.abs().log(), IMAGES),
    "softmax": (lambda x: x.softmax(-1), WIDE),
    "softmax over channels": (lambda x: F.softmax(x, 1), IMAGES),
    "log_softmax": (lambda x: x.log_softmax(-1), WIDE),
    "dropout": (lambda x: F.dropout(x, 0.3), IMAGES),
    "dropout2d": (lambda x: F.dropout2d(x, 0.3), IMAGES),
    "cross_entropy": loss(F.cross_entropy),
    "cross_entropy smoothed": loss(F.cross_entropy, label_smoothing=0.1),
    "cross_entropy of each": loss(F.cross_entropy, reduction="none"),
    "cross_entropy summed": loss(F.cross_entropy, reduction="sum"),
    "cross_entropy weighted": weighted_loss(F.cross_entropy, "mean"),
    "nll_loss": loss(F.nll_loss),
    "nll_loss weighted": weighted_loss(F.nll_loss, "sum"),
    "mse_loss": (F.mse_loss, ROWS, ROWS),
    "add": (torch.add, IMAGES, IMAGES),
    "add scaled": (partial(torch.add, alpha=0.3), IMAGES, (6, 1, 1)),
    "sub": (lambda x, y: (0.3 - x) - y, IMAGES, (9,)),
    "mul": (torch.mul, IMAGES, (6, 1, 1)),
    "div": (lambda x, y: x / y / 0.7 + 0.3 / x, IMAGES, (6, 1, 9)),
    "neg": (torch.neg, ROWS),
    "roots": (lambda x: torch.stack([x.abs().sqrt(), x.abs().rsqrt(), x.abs() ** 0.5]), ROWS),
    "powers": (lambda x: torch.stack([x.square(), x**2, x**7, x**-3]), ROWS),
    "clamp": (lambda x: x.clamp(-1.1, 2.3), ROWS),
    "where": (lambda x, y: torch.where(x > y, x, y) * (x >= 1) * (y < 3) * (x <= 3).float(), ROWS, (7,)),
    "item": (lambda x: x * x[0, 0].item(), ROWS),
    "sum": (lambda x: torch.cat([x.sum().view(1), x.sum((0, 2, 3)), x.sum(1).flatten()]), IMAGES),
    "mean": (lambda x: torch.cat([x.mean().view(1), x.mean((0, 2, 3)), x.mean((2, 3)).flatten()]), IMAGES),
    "expand": (lambda x, y: x.expand(300, -1) * y + x.expand_as(y), (1, 7), ROWS),
    "reshape": (lambda x: x.flatten(1).view_as(x).flatten(2).unflatten(2, (9, 11)).reshape(6, -1), IMAGES),
    "axes": (lambda x: x.permute(0, 2, 3, 1).contiguous().transpose(1, 3).unsqueeze(1).squeeze(1), IMAGES),
    "parts": (lambda x: torch.cat([*x.split(4, 1), *x.chunk(2, 1), x[:, 1::2]], 1).flip(2), IMAGES),
    "pad": (lambda x: F.pad(x, (1, 2, 0, 3), value=0.3), IMAGES),
    "clone and detach": (lambda x: x.clone().float() * x.detach(), ROWS),
    "in place": (lambda x: (x + 1).mul_(x).sub_(0.3).div_(1.7).relu_(), ROWS),
    "several consumers": (lambda x: x.tanh() + 0.3 * x + x.sigmoid() + x.exp(), ROWS),
}

# Version 2 has another order for these, and for those among the above that are named next.
WIDE_IMAGES = (9, 19, 14, 11)
SECOND_ONLY = {
    "conv2d by Winograd": (partial(F.conv2d, padding=1), WIDE_IMAGES, (21, 19, 3, 3), (21,)),
    "conv2d by Winograd, pooled": (
        lambda *a: F.max_pool2d(F.conv2d(*a, padding=1), 2),
        WIDE_IMAGES,
        (17, 19, 3, 3),
    ),
}
REORDERED = (
    *(
        "conv2d strided",
        "conv2d grouped",
        "conv2d depthwise",
        "layer_norm",
        "layer_norm on images",
        "group_norm",
    ),
    *("gelu", "gelu by tanh", "silu", "sigmoid", "softmax", "softmax over channels", "several consumers"),
)

INITIALISERS = {
    "linear": lambda: nn.Linear(30, 7).parameters(),
    "conv2d": lambda: nn.Conv2d(3, 5, 3).parameters(),
    "uniform": lambda: [
        nn.init.uniform_(torch.empty(99), -0.3, 0.7),
        torch.empty(9).uniform_(),
        torch.rand(9),
    ],
    "normal": lambda: [nn.init.normal_(torch.empty(999), 0.3, 0.7), torch.empty(9).normal_(), torch.randn(9)],
    "like": lambda: [torch.rand_like(torch.empty(9)), torch.randn_like(torch.empty(9))],
    "kaiming": lambda: [f(torch.empty(5, 3, 3)) for f in (nn.init.kaiming_uniform_, nn.init.kaiming_normal_)],
    "xavier": lambda: [f(torch.empty(5, 3, 3)) for f in (nn.init.xavier_uniform_, nn.init.xavier_normal_)],
}

OPTIMIZERS = (
    "sgd",
    "momentum",
    "nesterov",
    "adagrad",
    "adadelta",
    "rmsprop",
    "rmsprop_graves",
    "adam",
    "adamw",
)
# Overrides for a small run.
RUNS = {
    **{f"optimizer {name}": f"optimizer={name} optimizer.weight_decay=0.03" for name in OPTIMIZERS},
    "clipping": "trainer.clip_norm=0.3",
    "schedule constant": "schedule=constant schedule.warmup=0.3",
    "schedule step": "schedule=step schedule.every=1 schedule.factor=0.3",
    "schedule cosine": "schedule=cosine schedule.warmup=0.1",
    "schedule one_cycle": "schedule=one_cycle",
    "transform crop": "augment.crop=2",
    "transform flip": "augment.flip=true",
    "transform cutout": "augment.cutout=4",
    "transform rotate": "augment.rotate=40",
    "transform area": "augment.area=[0.3,1.5]",
    "transform aspect": "augment.area=[0.5,0.5] augment.aspect=1.6",
    "transform mixup": "augment.mixup=0.4",
    "transform cutmix": "augment.cutmix=1",
    "transform fit": "dataset.size=[7,4] dataset.fit=crop",
    "folds": "dataset.folds=3 dataset.fold=1 trainer.select=auc",
    "balanced": "trainer.sampling=balanced loss.weight=balanced dataset.validation=0.1",
    "average": "trainer.ema=0.7",
    "groups": "parameters.decay_vectors=false parameters.groups=[{match:head,lr_scale:0.3,weight_decay:0.1}]",
    "transform size": "dataset.size=[7,13]",
    "transform input size": "model.input_size=[14,6]",
    "transform grey": "dataset.channels=1",
    "transform mean and std": "dataset.mean=[0.3,0.5,0.4] dataset.std=0.3",
    "transform validation": "dataset.validation=0.2 dataset.split_seed=3",
    **{
        f"exchange {name}": f"distributed.world_size=3 distributed.exchange={name}"
        for name in ("plain", "half", "partial")
    },
}


def operation(function, *shapes, version=1):
    """Its value and its gradients."""
    arrays = [values(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    return digest(portable(function, *arrays, noise=values, version=version))


def initialiser(make):
    with Construction(seed=3):
        tensors = list(make())
    return digest(tensor.detach() for tensor in tensors)


def run(overrides):
    """Its state after every step, and its metrics."""
    images, labels = (32 * values(130, 10, 9, 3) + 128).astype(np.uint8), np.arange(130) % 3
    with TemporaryDirectory() as folder, chdir(folder):
        np.savez(
            "data.npz", x_train=images[:100], y_train=labels[:100], x_test=images[100:], y_test=labels[100:]
        )
        result = mnistlab.train(
            "mlp",
            "data.npz",
            "run.track=false",
            *overrides.split(),
            max_epoch=3,
            batch_size=11,
            hidden_size=9,
        )
        receipt = receipt_in(result.run_dir)
    return digest(
        [json.dumps([receipt[key] for key in ("start", "digests", "epochs", "fingerprint")]).encode()]
    )


def general_operation(name):
    found, obstacle = general.portably(name, values)
    assert not obstacle
    return digest(found)


CASES = {
    **{name: partial(general_operation, name) for name in general.CASES},
    **{f"operation {name}": partial(operation, *case) for name, case in OPERATIONS.items()},
    **{
        f"version 2 {name}": partial(operation, *case, version=2)
        for name, case in (SECOND_ONLY | {name: OPERATIONS[name] for name in REORDERED}).items()
    },
    **{f"initialiser {name}": partial(initialiser, make) for name, make in INITIALISERS.items()},
    **{name: partial(run, overrides) for name, overrides in RUNS.items()},
}

if __name__ == "__main__":
    recorded = json.loads(RECORD.read_bytes())
    recorded |= {name: case() for name, case in CASES.items() if name not in recorded}
    RECORD.write_text(json.dumps(recorded, indent=2) + "\n")

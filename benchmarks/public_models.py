"""Which public models are portable, and whether their gradients are torch's. It needs torchvision and timm.

python -m benchmarks.public_models [common | torchvision | timm | hub | LIBRARY/NAME]...

`hub` needs transformers too.
"""

import copy
import logging
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from importlib import import_module
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from benchmarks.steps import synthetic
from mnistlab.config.compose import compose
from mnistlab.config.flags import Request
from mnistlab.config.schema import Model
from mnistlab.errors import MnistlabError
from mnistlab.training.components import Code
from mnistlab.training.trainer import Trainer, open_trainer

COMMON = {
    "torchvision": """alexnet densenet121 mnasnet0_5 mobilenet_v2 resnet18 resnext50_32x4d shufflenet_v2_x0_5
        squeezenet1_1 vgg11_bn convnext_tiny efficientnet_b0 efficientnet_v2_s googlenet maxvit_t
        mobilenet_v3_small regnet_y_400mf swin_t swin_v2_t vit_b_32""",
    "timm": """res2net50_26w_4s resnest14d resnet18 resnet26d seresnet18 coatnet_pico_rw_224 convnext_atto
        convnextv2_atto deit_tiny_patch16_224 ecaresnet26t edgenext_xx_small efficientformerv2_s0
        efficientnet_b0 eva02_tiny_patch14_224 fastvit_t8 ghostnet_100 hrnet_w18_small levit_128s
        mixer_s32_224 mobilenetv3_small_100 mobilenetv4_conv_small mobilevit_xxs nf_resnet26 poolformer_s12
        pvt_v2_b0 regnety_002 repvgg_a0 swin_tiny_patch4_window7_224 tf_efficientnet_b0 tiny_vit_5m_224
        vit_tiny_patch16_224 xcit_nano_12_p16_224""",
}
HUB = ("google/vit-base-patch16-224", "facebook/dinov2-small")
TOO_LARGE = re.compile("regnet_y_128gf|vit_h_14|deepseek_vit")  # for 24 GB
BATCH, CLASSES, SMALL = 3, 10, 96
CHANCES = ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout", "head_drop_rate")


class Finding(NamedTuple):
    engine: str
    native_because: str | None
    # The distance of the gradient from torch's in float64, over its length.
    error: float
    error_of_torch: float

    @property
    def agrees(self) -> bool:
        """Deep stacks of batch norm magnify rounding, so float32 torch sets the scale."""
        return self.error < max(1e-4, 10 * self.error_of_torch)


class FromHub(nn.Module):
    def __init__(self, repository: str, num_classes: int) -> None:
        from transformers import AutoModelForImageClassification

        super().__init__()
        options = {"num_labels": num_classes, "ignore_mismatched_sizes": True}
        self.model = AutoModelForImageClassification.from_pretrained(repository, **options)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x).logits


def settings(library: str, name: str) -> tuple[dict[str, Any], int]:
    """The model's config, and the side of its images: a small one where it takes any."""
    if library == "hub":
        return {"_target_": "benchmarks.public_models.FromHub", "repository": name}, 224
    if library == "torchvision":
        plain = {"aux_logits": False, "init_weights": True} if name in ("googlenet", "inception_v3") else {}
        side = 224 if name.startswith(("vit", "maxvit")) else SMALL
        return {"_target_": f"torchvision.models.{name}", "num_classes": CLASSES, **plain}, side
    import timm

    with torch.device("meta"):
        usual = timm.create_model(name).pretrained_cfg
    side = (
        usual["input_size"][-1]
        if usual.get("fixed_input_size")
        else max(SMALL, *usual.get("min_input_size", [0]))
    )
    return {"_target_": "timm.create_model", "model_name": name, "num_classes": CLASSES}, side


def relus(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if type(module) is nn.ReLU]


def masks_of_relus(model: nn.Module) -> list[torch.Tensor]:
    """Torch is given ours, as one value that rounds to the other side of 0 moves the whole gradient."""
    masks: list[torch.Tensor] = []
    for relu in relus(model):
        relu.register_forward_pre_hook(lambda _, inputs: masks.append(inputs[0] > 0))
    return masks


def torchs_gradient(
    model: nn.Module, masks: list[torch.Tensor], images: np.ndarray, labels: np.ndarray, dtype: torch.dtype
) -> np.ndarray:
    model, upcoming = model.to(dtype), iter(masks)
    for relu in relus(model):
        relu.forward = lambda x: x * next(upcoming)
    scores = model(torch.tensor(images, dtype=dtype).contiguous())
    parameters = list(model.parameters())
    loss = nn.functional.cross_entropy(scores, torch.tensor(labels))
    learning = [each for each in parameters if each.requires_grad]
    gradients = iter(torch.autograd.grad(loss, learning, materialize_grads=True))
    return np.concatenate(
        [(next(gradients) if p.requires_grad else 0 * p).numpy().ravel() for p in parameters]
    )


def trainer_of(
    full_name: str, batch: int, *overrides: str, side: int | None = None
) -> AbstractContextManager[Trainer]:
    library, name = full_name.split("/", 1)
    model, usual_side = settings(library, name)
    config = compose(Request("mlp", "mnist", ["optimizer.lr=1e-6", *overrides], {"batch_size": batch})).config
    config = config.model_copy(update={"model": Model(name=name, input_size=None, **model)})
    code = Code(installed=frozenset(["transformers" if library == "hub" else library]))
    side = side or usual_side
    return open_trainer(
        config, synthetic((side, side, 3), max(4 * CLASSES, 4 * batch) // batch * batch), code
    )


def survey(full_name: str) -> Finding:
    """One step as it is. Then one more without dropout, as torch would draw other masks."""
    with trainer_of(full_name, BATCH) as trainer:
        first, second, *_ = trainer.batches.training(0)
        trainer.step(first, 0)()
        for module in trainer.built.model.modules():
            vars(module).update({key: 0.0 for key in CHANCES if type(vars(module).get(key)) is float})
        twin, images = copy.deepcopy(trainer.built.model), second.images.copy()
        masks = masks_of_relus(trainer.built.model)
        trainer.step(second, 1)()
        ours = np.concatenate([each.ravel() for each in trainer.state.gradients().values()])
        trainer.evaluate(trainer.batches.splits["test"]._replace(rows=np.arange(BATCH)))
    engine, native_because = trainer.engine.name, trainer.engine.native_because
    del trainer  # the largest models need the memory
    single = torchs_gradient(twin, masks, images, second.labels, torch.float32)
    double = torchs_gradient(twin, masks, images, second.labels, torch.float64)
    errors = (float(np.linalg.norm(each - double) / np.linalg.norm(double)) for each in (ours, single))
    return Finding(engine, native_because, *errors)


def smallest_of_each_family() -> list[str]:
    import timm

    def parameters(name: str) -> float:
        try:
            with torch.device("meta"):
                return sum(each.numel() for each in timm.create_model(name).parameters())
        except Exception:  # some cannot be built without memory
            return float("inf")

    families = filter(None, (timm.list_models(module=module) for module in timm.list_modules()))
    large = re.compile("large|huge|giant|gigantic|enormous|so400m|^test_")
    return [min([n for n in names if not large.search(n)] or names, key=parameters) for names in families]


def names_in(group: str) -> list[str]:
    if group == "common":
        return [f"{library}/{name}" for library, names in COMMON.items() for name in names.split()]
    if group == "torchvision":
        from torchvision import models

        return [f"torchvision/{name}" for name in models.list_models(models) if not TOO_LARGE.match(name)]
    if group == "timm":
        return [f"timm/{name}" for name in smallest_of_each_family() if not TOO_LARGE.match(name)]
    return [f"hub/{name}" for name in HUB] if group == "hub" else [group]


def main() -> None:
    warnings.simplefilter("ignore")
    logging.getLogger("mnistlab").setLevel(logging.ERROR)
    import_module("timm")  # once, and not in each model's process
    tally = Counter[str]()
    for name in (name for group in sys.argv[1:] or ["common"] for name in names_in(group)):
        try:
            with ProcessPoolExecutor(1, get_context("fork")) as apart:  # which gives the memory back
                found = apart.submit(survey, name).result()
        except (MnistlabError, RuntimeError) as error:
            outcome, detail = "failed", str(error).splitlines()[0]
        else:
            outcome = found.engine if found.agrees else "disagrees"
            detail = f"{found.error:.1e} (torch {found.error_of_torch:.1e}) {found.native_because or ''}"
        tally[outcome] += 1
        print(f"{name:48}{outcome:10}{detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in tally.most_common()))


if __name__ == "__main__":
    main()

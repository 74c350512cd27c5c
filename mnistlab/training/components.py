"""Building the model and the loss that a config names."""

import inspect
import random
import sys
from annotationlib import Format
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from itertools import permutations
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from hydra.utils import get_object, instantiate
from torch import Tensor, nn

from mnistlab import numerics
from mnistlab.config.schema import Component, Config
from mnistlab.config.tree import targets
from mnistlab.errors import InputError
from mnistlab.numerics.fast.construction import Construction
from mnistlab.numerics.fast.watching import Exactness
from mnistlab.numerics.origins import distrust, distrusted
from mnistlab.numerics.streams import Stream
from mnistlab.training.parameters import freeze
from mnistlab.training.tensors import Tensors

if TYPE_CHECKING:
    from mnistlab.numerics.general import PortableMode

IGNORED_SEED = "its initial weights ignore the manual_seed in its constructor"
LOSS = "criterion/"  # starts the names of the loss's tensors
STEP = "training_step"
OF_STEP = f"{LOSS}.{STEP}."  # only checkpoints hold these


class Code(NamedTuple):
    """The top-level packages that a model and its loss import."""

    own: frozenset[str] = frozenset()
    installed: frozenset[str] = frozenset()
    # For a run with a receipt of format 1. docs/formats.md lists the rules that it keeps.
    legacy: bool = False

    @property
    def numerics_version(self) -> int:
        return numerics.version_for(self.legacy)

    def is_own_frame(self, frame: FrameType) -> bool:
        return str(frame.f_globals.get("__name__")).partition(".")[0] in self.own


class Alias(NamedTuple):
    """A tensor in a parameter's memory. Training moves the parameter, and leaves the tensor behind."""

    name: str
    owner: nn.Module
    attribute: str
    tensor: Tensor


class Built(NamedTuple):
    model: nn.Module
    loss: nn.Module
    input_size: tuple[int, int]
    classes: int
    code: Code
    is_builtin: bool  # such a model keeps nothing but its state, and does nothing unusual
    watcher: PortableMode | Exactness | None  # under which its own code runs outside the passes
    obstacle: str | None  # what a legacy run's constructors did that makes it native
    inexact: str | None  # the origin of a parameter or buffer that may depend on the CPU
    aliases: list[Alias]
    caveats: list[str]  # what a legacy run goes on with
    step: nn.Module | None = None  # it is a child of the loss, so that it is saved and restored with that
    balances_classes: bool = False  # whether the loss's `weight` is still to be filled in from the split

    @property
    def has_batch_norm(self) -> bool:
        return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.model.modules())

    @property
    def overrides_train(self) -> bool:
        return any(
            type(each).train is not nn.Module.train
            for part in (self.model, self.loss)
            for each in part.modules()
        )

    def load_weights(self, weights: Tensors) -> None:
        """All of the model's state dict must be there. The loss, which may be another, takes what fits it."""
        loss = [*self.loss.named_parameters(LOSS), *self.loss.named_buffers(LOSS)]
        targets = self.model.state_dict() | {
            name: tensor.detach()
            for name, tensor in [*self.model.named_buffers(), *loss]
            if name in weights and weights[name].shape == tensor.shape
        }
        copy_into(
            targets, {name: array for name, array in weights.items() if name in targets or LOSS not in name}
        )

    def seed_pass(self, seed: int, draw: int, learn: bool) -> int:
        return self.seed(seed, "torch", 2 * draw + learn)

    def seed(self, seed: int, purpose: str, step: int) -> int:
        return seed_generators(seed, purpose, step, torch_only=self.is_builtin or self.code.legacy)


def build(config: Config, image_shape: tuple[int, ...], classes: int, code: Code) -> Built:
    is_builtin = _is_builtin(config)
    watcher = None if is_builtin else Exactness() if code.legacy else portable_mode()
    seed_generators(config.seed, "import", torch_only=code.legacy)
    with watcher.active() if watcher else nullcontext():
        factory, loss_factory = _locate(config.model), _locate(config.loss)
        step_factory = _locate(config.step) if config.step else None
    _distrust_constants_of(code.installed)

    height, width, channels = image_shape
    least = getattr(factory, "smallest_input", 1)
    size = config.model.input_size or (max(height, least), max(width, least))
    if min(size) < least:
        raise InputError(
            f"model.input_size={min(size)} is too small: {config.model.name} needs at least {least}"
        )
    facts = {"in_channels": channels, "num_classes": classes, "image_size": size}
    seed_generators(config.seed, "construction", torch_only=code.legacy)
    weighted = _with_class_weights(config.loss, classes)
    construction = Construction(config.seed, ignores_seeding=code.legacy)
    with watcher.active() if watcher else nullcontext(), construction:
        model, loss = _make(config.model, factory, facts), _make(weighted, loss_factory, facts)
        step = _make(config.step, step_factory, facts) if config.step else None
    if step is not None:
        loss.add_module(STEP, step)
    freeze(model, config)

    parts = nn.ModuleDict({"model": model, "loss": loss})
    return Built(
        model,
        loss,
        size,
        classes,
        code,
        is_builtin,
        watcher,
        obstacle=construction.obstacle if code.legacy or is_builtin else None,
        inexact=distrusted([*parts.parameters(), *parts.buffers()]),
        aliases=list(_aliases(parts)),
        caveats=[IGNORED_SEED] * (construction.seeded and code.legacy),
        step=step,
        balances_classes=weighted is not config.loss and getattr(config.loss, "weight", None) == "balanced",
    )


def _with_class_weights(loss: Component, classes: int) -> Component:
    """torch's losses take them as a tensor. The trainer fills in `balanced` ones, once it has the split."""
    given = getattr(loss, "weight", None)
    if given is None or not loss.target.startswith("torch.nn.") or targets(given):
        return loss
    values = [1] * classes if given == "balanced" else given
    if not (
        isinstance(values, list) and all(type(each) in (int, float) and 0 < each < 1e30 for each in values)
    ):
        raise InputError(f"loss.weight is {given!r:.60}\nGive a list of numbers above 0, or balanced")
    if len(values) != classes:
        raise InputError(f"loss.weight has {len(values)} values, and the data has {classes} classes")
    return loss.model_copy(update={"weight": torch.tensor(values, dtype=torch.float32)})


def portable_mode() -> PortableMode:
    from mnistlab.numerics.general import PortableMode  # most built-in models never need it

    return PortableMode()


def seed_generators(seed: int, purpose: str, step: int = 0, torch_only: bool = False) -> int:
    """Anew for each purpose and step, so that there is no generator state to save. Returns torch's seed."""
    for_torch, for_python, for_numpy = Stream(seed, purpose, step).bits(3).tolist()
    torch.default_generator.manual_seed(for_torch)
    if not torch_only:
        random.seed(for_python)
        np.random.seed(for_numpy)
    return for_torch


@contextmanager
def generators_restored() -> Iterator[None]:
    """The caller's random numbers go on as if nothing had happened."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def copy_into(targets: Mapping[str, Tensor], sources: Tensors) -> None:
    for name in [*targets, *sources]:
        wanted, stored = (list(side[name].shape) if name in side else "absent" for side in (targets, sources))
        if wanted != stored:
            raise InputError(
                f"the stored weights do not fit this model: {name} is {stored} there and {wanted} here"
            )
    for name, target in targets.items():
        target.copy_(torch.from_numpy(np.array(sources[name])))


def _is_builtin(config: Config) -> bool:
    known = config.model.target.startswith("mnistlab.models.") and config.loss.target.startswith("torch.nn.")
    return known and not config.step and not targets([config.model.model_extra, config.loss.model_extra])


def _distrust_constants_of(libraries: frozenset[str]) -> None:
    """A library may have been imported before, unwatched. The same must then hold in a fresh process."""
    for name, module in list(sys.modules.items()) if libraries else ():
        if name.partition(".")[0] in libraries:
            values = list(getattr(module, "__dict__", {}).values())
            values += [item for value in values if type(value) is type for item in vars(value).values()]
            values += [list(value.values()) for value in values if type(value) is dict]
            plain = [value for value in values if type(value) in (Tensor, nn.Parameter, list, tuple)]
            distrust(plain, f"a tensor that {name} makes at import")


def _aliases(parts: nn.Module) -> Iterator[Alias]:
    by_memory = defaultdict(list)
    for name, module in parts.named_modules():
        for attribute, tensor in (vars(module) | module._buffers | module._parameters).items():
            if (
                isinstance(tensor, Tensor)
                and tensor.dtype == torch.float32
                and tensor.layout == torch.strided
            ):
                alias = Alias(f"{name}.{attribute}", module, attribute, tensor)
                by_memory[tensor.untyped_storage().data_ptr()].append(alias)
    for neighbours in by_memory.values():
        for learned, other in permutations(neighbours, 2):
            a, b = learned.tensor, other.tensor
            learns = isinstance(a, nn.Parameter) and a.requires_grad and a is not b
            if learns and np.shares_memory(a.numpy(force=True), b.numpy(force=True)):
                yield other


def _locate(component: Component) -> Any:
    try:
        return get_object(component.target)
    except Exception as error:
        raise InputError(
            f"_target_ {component.target} cannot be imported: {error.__cause__ or error}\n"
            "Your own modules are looked for in the working folder and in --config-dir"
        ) from error


def _make(component: Component, factory: Any, facts: dict[str, Any]) -> nn.Module:
    """Facts about the data go to the constructors that ask for them by name."""
    try:
        # Its annotations may name what only a type checker imports.
        taken = inspect.signature(factory, annotation_format=Format.STRING).parameters
        wanted = {name: fact for name, fact in facts.items() if name in taken}
        arguments = wanted | (component.model_extra or {})
        if targets(arguments):
            module = instantiate({"_target_": component.target, **arguments}, _convert_="all")
        else:
            module = factory(**arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{component.target} cannot be built: {error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{component.target} gave a {type(module).__name__}, not a torch.nn.Module")
    for name, parameter in module.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise InputError(
                f"{name} of {component.target} is lazy: take image_size and give the layer its size"
            )
        if parameter.dtype != torch.float32 or parameter.numel() == 0:
            kind = f"{parameter.dtype} of shape {list(parameter.shape)}"
            raise InputError(
                f"{name} of {component.target} is {kind}; parameters must be float32 and not empty"
            )
    return module

"""What a config may hold. Defaults live in conf/; keys added after a release need one here too."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from mnistlab.errors import InputError

DEFAULT_EPOCHS = 2


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int | float | str) else value


def _square(value: Any) -> Any:
    return [value, value] if isinstance(value, int) else value


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


Count = Annotated[int, Field(ge=1)]
Whole = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=1, le=4096)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_square)]
Text = Annotated[str, BeforeValidator(_text)]
Patterns = Annotated[tuple[Text, ...], BeforeValidator(_listed), Field(max_length=1000)]
Area = Annotated[float, Field(ge=0.001, le=100)]
Concentration = Annotated[float, Field(ge=0, le=4)]  # of a beta distribution


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Component(Section):
    """An object to build. Keys that are not declared here go to its constructor."""

    model_config = ConfigDict(extra="allow")
    target: str = Field(alias="_target_")


class Model(Component):
    name: Text
    input_size: Size | None

    @model_validator(mode="after")
    def _has_units(self) -> Self:
        if isinstance(size := getattr(self, "hidden_size", None), int) and size < 1:
            raise ValueError(f"model.hidden_size (-H) must be at least 1, not {size}")
        return self


class Data(Section):
    source: Text
    size: Size | None
    channels: Literal[1, 3] | None
    image_root: Text | None
    mean: Annotated[tuple[float, ...], BeforeValidator(_listed)] | None
    std: Annotated[tuple[Positive, ...], BeforeValidator(_listed)] | None
    validation: Share
    split_seed: Whole
    test: Share | None = None
    labels: Literal["folders", "names", "tables"] | None = None
    image_column: Text | None = None
    label_column: Text | None = None
    encoding: Text | None = None
    channel_order: Literal["first", "last"] | None = None
    transposed: bool | None = None
    pixel_range: tuple[float, float] | None = None
    fit: Literal["stretch", "crop", "shrink"] | None = None
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    fold: Whole = 0
    rules: Count = 1  # configs from before this key replay by the first

    @property
    def crops(self) -> bool:
        return self.fit in ("crop", "shrink")

    @model_validator(mode="after")
    def _has_that_fold(self) -> Self:
        if self.fold >= (self.folds or 1):
            raise ValueError(f"dataset.fold counts from 0, so {self.fold} needs dataset.folds above that")
        if self.folds and self.validation:
            raise ValueError("dataset.folds makes the validation split, so leave dataset.validation at 0")
        return self


class Augment(Section):
    crop: Annotated[int, Field(ge=0, le=4096)]
    flip: bool
    cutout: Annotated[int, Field(ge=0, le=4096)]
    rotate: Annotated[float, Field(ge=0, le=180)] = 0.0
    area: tuple[Area, Area] = (1.0, 1.0)
    aspect: Annotated[float, Field(ge=1, le=16)] = 1.0
    mixup: Concentration = 0.0
    cutmix: Concentration = 0.0


class ParameterGroup(Section):
    match: Text
    lr_scale: Positive | None = None
    weight_decay: Annotated[float, Field(ge=0)] | None = None


class Parameters(Section):
    freeze: Patterns = ()
    thaw: Patterns = ()
    groups: Annotated[tuple[ParameterGroup, ...], Field(max_length=1000)] = ()
    decay_vectors: bool = True


class _Optimizer(Section):
    slots: ClassVar[int] = 1  # values of state for each weight
    lr: Positive
    weight_decay: Annotated[float, Field(ge=0)]


class Sgd(_Optimizer):
    name: Literal["sgd", "momentum", "nesterov"]
    momentum: Share


class Adagrad(_Optimizer):
    name: Literal["adagrad"]
    eps: Positive


class Adadelta(_Optimizer):
    slots = 2
    name: Literal["adadelta"]
    rho: Share
    eps: Positive


class RmsProp(_Optimizer):
    name: Literal["rmsprop"]
    alpha: Share
    eps: Positive


class RmsPropGraves(_Optimizer):
    slots = 3
    name: Literal["rmsprop_graves"]
    alpha: Share
    momentum: Share
    eps: Positive


class Adam(_Optimizer):
    slots = 2
    name: Literal["adam", "adamw"]
    betas: tuple[Share, Share]
    eps: Positive


OptimizerConfig = Sgd | Adagrad | Adadelta | RmsProp | RmsPropGraves | Adam


class Schedule(Section):
    name: Literal["constant", "step", "cosine", "one_cycle"]
    warmup: Share
    every: Count = 1
    factor: Positive = 1.0


class Device(Section):
    name: Literal["cpu", "cuda", "mps"]
    id: Whole
    threads: Annotated[int, Field(ge=1, le=256)] | None

    @property
    def is_accelerator(self) -> bool:
        return self.name != "cpu"


class Distributed(Section):
    world_size: Annotated[int, Field(ge=1, le=1024)]
    exchange: Literal["plain", "half", "partial"]


class TrainerConfig(Section):
    max_epochs: Count | None
    max_steps: Count | None
    batch_size: Count
    eval_batch_size: Count
    clip_norm: Positive | None
    patience: Count | None
    graph: bool
    accumulate: Annotated[int, Field(ge=1, le=1024)] | None = None
    ema: Annotated[float, Field(gt=0, lt=1)] | None = None
    sampling: Literal["shuffle", "balanced"] = "shuffle"
    select: Literal["accuracy", "loss", "balanced_accuracy", "macro_f1", "auc", "top_5_accuracy"] = "accuracy"

    def total_steps(self, steps_per_epoch: int) -> int:
        if self.max_epochs is None:
            return self.max_steps or DEFAULT_EPOCHS * steps_per_epoch
        steps = self.max_epochs * steps_per_epoch
        return min(steps, self.max_steps or steps)


class Run(Section):
    """How a run is recorded, and where it starts."""

    name: Annotated[Text, Field(max_length=250)] | None
    tags: dict[Annotated[Text, Field(pattern=r"^\w[\w .-]{0,199}$")], Annotated[Text, Field(max_length=5000)]]
    track: bool
    init_from: Text | None
    log_every: Count
    verbosity: Whole
    checkpoint_seconds: Annotated[float, Field(ge=0)]
    keep_checkpoints: Annotated[int, Field(ge=2)]


class Config(Section):
    seed: Whole
    numerics: Literal["auto", "portable", "general", "native", "unrepeatable"]
    precision: Literal["float32", "float16", "bfloat16"]
    model: Model
    dataset: Data
    augment: Augment
    loss: Component
    optimizer: OptimizerConfig = Field(discriminator="name")
    schedule: Schedule
    device: Device
    distributed: Distributed
    trainer: TrainerConfig
    run: Run
    parameters: Parameters = Field(default_factory=Parameters)
    step: Component | None = None

    @property
    def parts(self) -> int:
        """That each batch is taken in, by one process or by several."""
        return self.trainer.accumulate or self.distributed.world_size

    @property
    def native_because(self) -> str | None:
        """The setting, if any, that rules out portable numerics."""
        if self.device.name != "cpu":
            return f"device={self.device.name}"
        if self.precision != "float32":
            return f"precision={self.precision}"
        return f"numerics={self.numerics}" if self.numerics in ("native", "unrepeatable") else None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.numerics in ("portable", "general") and self.native_because:
            raise ValueError(f"numerics={self.numerics} needs float32 on the CPU, not {self.native_because}")
        if self.device.name == "cpu" and self.device.id:
            raise ValueError(f"device.id={self.device.id} (-i) picks a GPU, so it needs device=cuda")
        if self.distributed.exchange == "partial" and self.precision == "float16":
            raise ValueError("distributed.exchange=partial cannot share one float16 loss scale; use bfloat16")
        if self.parts > self.trainer.batch_size:
            raise ValueError(
                "trainer.batch_size is the global batch, and must be at least the number of ranks or parts"
            )
        if self.parts % self.distributed.world_size:
            raise ValueError(
                f"{self.distributed.world_size} processes cannot share trainer.accumulate={self.parts} evenly"
            )
        if self.distributed.world_size > 1 and (self.device.id or self.device.name == "mps"):
            raise ValueError(
                "data-parallel ranks run on the CPU, or each on the CUDA device of its local rank"
            )
        return self


def later_defaults() -> dict[str, Any]:
    """By dotted key, what a config from before that key existed means."""
    sections: dict[str, type[Section]] = {
        "dataset": Data,
        "augment": Augment,
        "trainer": TrainerConfig,
        "parameters": Parameters,
    }
    defaults = {
        f"{name}.{key}": list(field.default) if isinstance(field.default, tuple) else field.default
        for name, section in sections.items()
        for key, field in section.model_fields.items()
        if not field.is_required()
    }
    return defaults | {"loss.weight": None, "step": None}


def parse(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise InputError(describe(error)) from None


def parse_data_keys(values: dict[str, Any]) -> dict[str, Any]:
    """Some keys of `dataset`, checked without the rest of a config."""
    unset = dict.fromkeys(["size", "channels", "image_root", "mean", "std"])
    try:
        data = Data.model_validate({"source": "", "validation": 0, "split_seed": 0} | unset | values)
    except ValidationError as error:
        raise InputError(f"dataset.{describe(error)}") from None
    return data.model_dump(include=set(values))


def describe(error: ValidationError) -> str:
    lines = []
    for problem in error.errors()[:5]:
        place = [str(part) for part in problem["loc"]]
        if place[:1] == ["optimizer"] and len(place) > 2:
            del place[1]  # pydantic names the member of the union here
        key, message = ".".join(place), problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if problem["type"] in ("missing", "extra_forbidden"):
            lines.append(f"{key} is {'missing' if problem['type'] == 'missing' else 'not a known key'}")
        elif place[:2] == ["run", "tags"] and place[-1] == "[key]":
            lines.append(
                f"the tag {place[2]!r:.60} needs another key: up to 200 letters, digits, spaces and _.-"
            )
        elif problem["type"] == "value_error" and isinstance(problem["input"], dict):  # about a whole section
            lines.append(message)
        else:
            lines.append(f"{key}={problem['input']!r:.60}: {message}" if key else message)
    return "\n".join(lines)

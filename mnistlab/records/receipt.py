"""The receipt: one small file from which anyone can replay a run."""

import hashlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, ValidationError

from mnistlab.config.schema import describe
from mnistlab.config.tree import flatten
from mnistlab.errors import InputError
from mnistlab.files import patiently, require_format, write_text
from mnistlab.pretrained import TARGET
from mnistlab.records.script import Script
from mnistlab.records.verdicts import last_accuracy
from mnistlab.training.events import History, Metrics

FORMAT = 3
MOST_BYTES = 64 << 20
MOST_STEPS = 3_000_000  # whose digests fit in that
PER_LINE = 6
RUNTIME = ("mnistlab", "python", "torch", "numpy", "numba", "llvmlite")  # in every receipt
SCRIPT_FIELDS = {"inputs", "outputs", "evaluations", "tensor_files", "context"}
TIMINGS = ("elapsed_s", "images_per_s")  # measured with each epoch, and no part of the result


def _to_lines(digests: list[int]) -> list[str]:
    return [
        " ".join(f"{d:016x}" for d in digests[i : i + PER_LINE]) for i in range(0, len(digests), PER_LINE)
    ]


def _from_lines(lines: Any) -> Any:
    if not (isinstance(lines, list) and all(isinstance(line, str) for line in lines)):
        return lines
    return [int(word, 16) for line in lines for word in line.split()]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A reader would see the first of two entries, and a check the last."""
    if len(entries := dict(pairs)) < len(pairs):
        raise ValueError("an entry is given twice")
    return entries


PLAIN = r"[^\x00-\x1f/\\:]"  # a character that leads to no other folder on any system
ModulePath = Annotated[str, Field(pattern=rf"^(\.?[^\x00-\x1f/\\:. ]{PLAIN}*/)*{PLAIN}+\.(py|pt)$")]
Guarantee = Literal["portable", "same-setup", "none"]
Relation = Literal["continued", "weights"]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class DataFacts(Record):
    digest: Sha256
    classes: list[str]
    image_shape: list[int]  # height, width, channels
    sizes: dict[str, int]
    codecs: dict[str, str]
    input_size: list[int]  # with mean and std, how images are prepared for the model
    mean: list[float]
    std: list[float]
    pixel_range: tuple[float, float] | None = None  # what became black and white, if deeper than bytes

    @classmethod
    def of_inputs(cls, inputs: dict[str, str], outputs: Collection[str] = ()) -> Self:
        """A script's data is whatever it reads and does not overwrite, under whichever names."""
        digests = {digest for name, digest in inputs.items() if name not in outputs}
        digest = hashlib.sha256(" ".join(sorted(digests)).encode()).hexdigest()
        return cls(
            digest=digest, classes=[], image_shape=[], sizes={}, codecs={}, input_size=[], mean=[], std=[]
        )


class Environment(Record):
    libraries: dict[str, str]
    hardware: dict[str, str]
    threads: int
    git: dict[str, str | bool] | None
    numpy_setup: str | None = None  # what selects the kernels of NumPy and its BLAS; from format 3

    @property
    def native_setup(self) -> tuple[object, ...]:
        """What a native run's bits depend on. Python is not among it, and mnistlab only by its numerics."""
        return self.threads, self.hardware, self.libraries | {"mnistlab": "", "python": ""}

    def changes_in_model(self, now: Environment, torch_counts: bool) -> list[str]:
        """Other versions of the libraries that the model imports. The general engine also follows torch."""
        runtime = set(RUNTIME) - ({"torch"} if torch_counts else set())
        then, here = (
            {k: v.partition("+")[0] for k, v in each.libraries.items() if k not in runtime}
            for each in (self, now)
        )
        return [
            f"{name} {then.get(name, 'absent')} -> {here.get(name, 'absent')}"
            for name in then | here
            if then.get(name) != here.get(name)
        ]


class Parent(Record):
    """`continued` takes over the whole state and history; `weights` only the weights."""

    relation: Relation
    receipt: Receipt


class Evaluation(Record):
    """What a script's models returned at one line of its code, outside the training steps."""

    call_site: str
    output_count: int  # of distinct outputs
    digest: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]


class ScriptContext(Record):
    """What a replay of a script restores, besides its source and the files in `inputs`."""

    variables: dict[str, str | None] = Field(default_factory=dict)  # None if it was not set
    cpu_counts: dict[str, int] = Field(default_factory=dict)  # by the function that returned it
    working_directory: str | None = None  # only if the script reached project files by absolute paths
    project_root: str | None = None  # relative to the working directory
    import_paths: list[str] = Field(default_factory=list)  # other directories with the user's modules
    source_locations: dict[str, str] = Field(default_factory=dict)  # of modules outside the source's base
    config_files: list[str] = Field(default_factory=list)  # inputs that are saved with the source
    redacted: list[str] = Field(default_factory=list)  # the options, variables and files with credentials
    external_writer: str | None = None  # what may have written files outside Python
    uses_network: bool = False


class Setup(Record):
    """What is known before the first step."""

    format: int = FORMAT
    run_id: str | None
    numerics_version: int
    config: dict[str, Any]
    dataset: DataFacts
    sources: dict[ModulePath, str]  # SHA-256 of each of the user's own modules
    environment: Environment
    start: str  # fingerprint of the state before the first step
    parent: Parent | None

    def text(self) -> str:
        return self.model_dump_json(indent=2, exclude=None if self.script else SCRIPT_FIELDS) + "\n"

    def write(self, path: Path) -> None:
        write_text(path, self.text())

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with patiently(lambda: path.open("rb")) as file:
                content = file.read(MOST_BYTES + 1)
            if len(content) > MOST_BYTES:
                raise InputError(
                    f"{path} is too large for a receipt, which has at most {MOST_BYTES >> 20} MB"
                )
            stored = json.loads(content, object_pairs_hook=_without_repeats)
            require_format(stored, FORMAT, path)
            return cls.model_validate(stored)
        except ValidationError as error:
            raise InputError(f"{path} is not a whole receipt\n{describe(error)}") from None
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"{path} cannot be read as a receipt: {error}") from None

    @property
    def legacy(self) -> bool:
        """Whether it keeps the rules of releases before 0.3 for a model's own code."""
        return self.format < 2

    @property
    def has_script_context(self) -> bool:
        """Whether a script's run follows the rules of format 3, which docs/formats.md lists."""
        return self.format >= 3

    @property
    def script(self) -> Script | None:
        """If `mnistlab run` made it."""
        if not isinstance(section := self.config.get("script"), dict):
            return None
        return Script(str(section.get("file")), tuple(map(str, section.get("args") or ())))

    @property
    def pretrained(self) -> str | None:
        """The name of the published weights that its model starts from."""
        model = self.config.get("model")
        return (
            str(model.get("pretrained"))
            if isinstance(model, dict) and model.get("_target_") == TARGET
            else None
        )

    def lineage(self) -> list[Self | Receipt]:
        """This one, then its parent's receipt, and so on."""
        return [self, *(self.parent.receipt.lineage() if self.parent else [])]


class Receipt(Setup):
    guarantee: Guarantee
    native_because: str | None
    engine: Literal["fast", "general", "native"] | None = None  # the one that it ended on; format 1 lacks it
    epochs: list[dict[str, int | float]]  # for a script, what it gave to `mnistlab.log`
    weights: str | None  # digest of the content of weights.safetensors
    best_weights: str | None
    fingerprint: str
    digests: Annotated[
        list[Annotated[int, Field(ge=0, lt=1 << 64)]],
        BeforeValidator(_from_lines),
        PlainSerializer(_to_lines),
    ]
    inputs: dict[str, Sha256] = Field(default_factory=dict)  # the files that a script read
    outputs: list[str] = Field(default_factory=list)  # and those that it wrote
    evaluations: list[Evaluation] = Field(default_factory=list)
    tensor_files: dict[str, Sha256] = Field(default_factory=dict)  # the digest of the tensors in each output
    context: ScriptContext = Field(default_factory=ScriptContext)

    @property
    def is_native(self) -> bool:
        """Whether it ended on torch's kernels. A run that calls NumPy may be `same-setup` without that."""
        return self.guarantee != "portable" and self.engine in ("native", None)

    @property
    def origin(self) -> Receipt:
        """The run that took step 1: this one, or the first of those that it continues."""
        return self.parent.receipt.origin if self.parent and self.parent.relation == "continued" else self

    @property
    def best_epoch(self) -> Metrics | None:
        return History(epochs=self.epochs, select=flatten(self.config).get("trainer.select", "accuracy")).best

    @property
    def test_accuracy(self) -> float | None:
        return last_accuracy(self.epochs)

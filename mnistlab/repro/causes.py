"""What differs between two runs' circumstances, likeliest cause first."""

import shlex
from collections.abc import Mapping
from typing import Any

from mnistlab.config.schema import later_defaults
from mnistlab.config.tree import flatten
from mnistlab.data.names import some_of
from mnistlab.records.receipt import RUNTIME, Receipt
from mnistlab.records.script import changed_inputs, inputs_beyond
from mnistlab.records.trust import needs_code

# These say where things are and how they are recorded. They cannot change a result but through the data.
INERT = (
    *("run.", "trainer.graph", "device.threads", "model.name"),
    *("dataset.source", "dataset.image_root", "dataset.rules"),
)
HARMLESS = "(should not matter to a portable run)"
SUSPECTS = {
    "parent run": ("parent",),
    "initial weights": ("parent", "config: seed", "config: model", "code"),
    "data": (
        "data",
        "config: dataset",
        "config: augment",
        "config: trainer.batch_size",
        "config: trainer.sampling",
        "config: seed",
    ),
    "forward pass": ("code", "config: model", "config: loss", "config: step", "config: precision"),
    "gradients": (
        "code",
        "config: loss",
        "config: step",
        "config: model",
        "config: parameters.freeze",
        "config: trainer.accumulate",
    ),
    "update": ("config: optimizer", "config: schedule", "config: parameters", "config: trainer.clip_norm"),
    "length": ("config: trainer",),
}


def differences(a: Mapping[str, Any], b: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} {a.get(key, 'absent')} -> {b.get(key, 'absent')}"
        for key in {**a, **b}
        if a.get(key) != b.get(key)
    ]


def settings(receipt: Receipt) -> dict[str, Any]:
    values = ({} if receipt.script else later_defaults()) | flatten(receipt.config)
    return {key: value for key, value in values.items() if not key.startswith(INERT)}


def made_by(receipt: Receipt) -> str:
    return f"mnistlab {receipt.origin.environment.libraries.get('mnistlab')}"


def _libraries(receipt: Receipt, own: bool) -> dict[str, str]:
    """Those that mnistlab itself runs on, or those that the model imports."""
    return {name: v for name, v in receipt.environment.libraries.items() if (name in RUNTIME) == own}


def _setup(a: Receipt, b: Receipt) -> list[str]:
    left, right = a.environment, b.environment
    found = [f"threads: {left.threads} -> {right.threads}"] if left.threads != right.threads else []
    found += [f"hardware: {text}" for text in differences(left.hardware, right.hardware)]
    if needs_code(a) and len({left.numpy_setup, right.numpy_setup} - {None}) > 1:
        found.append(f"hardware: NumPy runs on {left.numpy_setup} -> {right.numpy_setup}")
    found += [f"libraries: {text}" for text in differences(*(_libraries(each, own=True) for each in (a, b)))]
    return found + (_setup(a.parent.receipt, b.parent.receipt) if a.parent and b.parent else [])


def causes(a: Receipt, b: Receipt, stage: str | None) -> list[str]:
    """The stage in which the runs part says which kind of difference is the likeliest cause."""
    config = [f"config: {text}" for text in differences(settings(a), settings(b))]
    if a.script and b.script:
        config = [text for text in config if not text.startswith("config: script.")]
        commands = [shlex.join([each.file, *each.args]) for each in (a.script, b.script)]
        config += ["arguments: {} -> {}".format(*commands)] * (a.script != b.script)
        if a.has_script_context and b.has_script_context:
            shared = [
                {k: v for k, v in x.context.variables.items() if k in y.context.variables}
                for x, y in ((a, b), (b, a))
            ]
            config += [f"variable: {text}" for text in differences(*shared)]
            config += [
                f"CPU count: {text}" for text in differences(a.context.cpu_counts, b.context.cpu_counts)
            ]
    code = [f"code: {name} is not the same" for name in edited_code(a, b)]
    if a.legacy == b.legacy:  # or only one of them names the model's libraries
        code += [
            f"code: library {text}" for text in differences(*(_libraries(each, own=False) for each in (a, b)))
        ]
    found = config + code + _data(a, b) + _start(a, b)
    suspects = SUSPECTS.get(stage or "", ())
    found.sort(
        key=lambda text: next((i for i, s in enumerate(suspects) if text.startswith(s)), len(suspects))
    )
    if a.guarantee != b.guarantee:
        found.append(f"numerics: {a.guarantee} -> {b.guarantee} ({a.native_because or b.native_because})")
    if a.numerics_version != b.numerics_version:
        found.insert(0, f"numerics: version {a.numerics_version} -> {b.numerics_version}")
    setup = list(dict.fromkeys(_setup(a, b)))
    if a.guarantee == b.guarantee == "portable":
        matters: tuple[str, ...] = ("libraries: torch",) if "general" in (a.engine, b.engine) else ()
        matters += ("libraries: numpy", "libraries: python") * bool(a.script)
        setup = [
            text if text.startswith(matters) else f"{text} {HARMLESS}"
            for text in setup
            if not text.startswith("threads")
        ]
    return found + setup


def edited_code(a: Receipt, b: Receipt) -> list[str]:
    return [name for name in a.sources | b.sources if a.sources.get(name) != b.sources.get(name)]


def same_inputs(a: Receipt, b: Receipt) -> bool:
    """Whether nothing but the setup differs."""
    inputs = [[(r.dataset.digest, r.sources, settings(r)) for r in side.lineage()] for side in (a, b)]
    return inputs[0] == inputs[1]


def _data(a: Receipt, b: Receipt) -> list[str]:
    if a.script or b.script:
        return _files(a.inputs, b.inputs)
    left, right, found = a.dataset, b.dataset, []
    if left.digest != right.digest:
        found.append(
            f"data: other pixels, labels, order or split ({left.digest[:12]} -> {right.digest[:12]})"
        )
        then, now = (flatten(each.config).get("dataset.rules", 1) for each in (a, b))
        found += [f"data: read by other rules (dataset.rules {then} -> {now})"] * (then != now)
        found += [f"data: codec {text}" for text in differences(left.codecs, right.codecs)]
    return found + ["data: other class names"] * (left.classes != right.classes)


def _files(a: dict[str, str], b: dict[str, str]) -> list[str]:
    kinds = {
        "has other content": changed_inputs(a, b),
        "is read by the first run only": inputs_beyond(a, b),
        "is read by the second run only": inputs_beyond(b, a),
    }
    return [f"data: {some_of(names, 3)} {text}" for text, names in kinds.items() if names]


def _start(a: Receipt, b: Receipt) -> list[str]:
    if a.parent and b.parent:
        earlier = causes(a.parent.receipt, b.parent.receipt, None)
        return [f"parent: {text}" for text in earlier if not text.endswith(HARMLESS)]
    borrowed = a.origin.parent or b.origin.parent
    return ["parent: only one of the runs starts from another's weights"] if borrowed else []

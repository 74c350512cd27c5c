"""Arguments that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from mnistlab.config.flags import KEYS, Request, is_script
from mnistlab.config.groups import options
from mnistlab.errors import InputError

Run = Annotated[
    str, typer.Argument(metavar="RUN", help="An id or its prefix, a name, 'latest' or a run folder.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Hydra overrides.", show_default=False)
]
Best = Annotated[bool, typer.Option("--best", help="Use the weights of the best validation epoch.")]
Redraw = Annotated[
    Literal["auto", "always", "never"],
    typer.Option(help="Restyle drawings like the training images. auto: those that look unlike them."),
]
TrustCode = Annotated[
    bool,
    typer.Option(
        "--trust-code",
        help="Run the code that another's run brings. It has your rights, and could forge its own verdict.",
    ),
]


def _completer(group: str) -> Callable[[str], list[str]]:
    return lambda incomplete: [name for name in options(group) if name.startswith(incomplete)]


def _flag(name: str, usage: str, text: str, *aliases: str) -> Any:
    short, _, metavar = usage.partition(" ")
    long, text = f"--{name.replace('_', '-')}", f"{text} ({KEYS[name]})"
    return typer.Option(
        *aliases, long, *filter(None, [short]), metavar=metavar or None, help=text, show_default=False
    )


def _job_parameters(
    model: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="Such as cnn, mlp or resnet18.", autocompletion=_completer("model")
        ),
    ] = None,
    dataset: Annotated[
        str | None,
        typer.Argument(
            metavar="DATASET", help="A name such as mnist, or a path.", autocompletion=_completer("dataset")
        ),
    ] = None,
    overrides: Overrides = None,
    max_epoch: Annotated[int | None, _flag("max_epoch", "-m N", "Epochs to train.", "--epochs")] = None,
    batch_size: Annotated[int | None, _flag("batch_size", "-b N", "Images in a step.")] = None,
    learning_rate: Annotated[
        float | None, _flag("learning_rate", "-l RATE", "Learning rate.", "--lr")
    ] = None,
    seed: Annotated[int | None, _flag("seed", " N", "Decides the first weights and the order.")] = None,
    hidden_size: Annotated[int | None, _flag("hidden_size", "-H N", "Width of the hidden layer.")] = None,
    precision: Annotated[str | None, _flag("precision", "-p TYPE", "float32, float16 or bfloat16.")] = None,
    device_id: Annotated[int | None, _flag("device_id", "-i N", "Which GPU, with device=cuda.")] = None,
    disable_graph: Annotated[bool, _flag("disable_graph", "-g", "Fuse nothing; same bits, slower.")] = False,
    log_verbosity: Annotated[int | None, _flag("log_verbosity", "-v N", "At 1, time each operation.")] = None,
    name: Annotated[str | None, _flag("name", "-n TEXT", "A name for the run.")] = None,
    tag: Annotated[
        list[str] | None, typer.Option("--tag", "-t", metavar="KEY=VALUE", help="A tag for the run.")
    ] = None,
    config_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="A folder with config groups of your own.")
    ] = None,
) -> None:
    """Only its signature is used."""


def takes_request(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command MODEL, DATASET, overrides and train's flags, gathered into its first parameter."""
    shared = list(inspect.signature(_job_parameters).parameters.values())
    own = list(inspect.signature(command).parameters.values())[1:]

    @functools.wraps(command)
    def gather(**values: Any) -> None:
        given = {parameter.name: values.pop(parameter.name) for parameter in shared}
        words = [given.pop("model"), given.pop("dataset"), *(given.pop("overrides") or [])]
        names, overrides = (words[:2], words[2:]) if is_script(words[0]) else split_words(words, 2)
        config_dir, given["tags"] = given.pop("config_dir"), parse_tags(given.pop("tag"))
        command(Request(names[0], names[1], overrides, given, config_dir), **values)

    gather.__signature__ = inspect.Signature([*shared, *own])  # type: ignore[attr-defined]
    gather.__annotations__ = {parameter.name: parameter.annotation for parameter in [*shared, *own]}
    return gather


def split_words(words: list[str | None], count: int) -> tuple[list[str | None], list[str]]:
    """Up to `count` names, and the overrides. Names are optional, so an override may stand in their place."""
    names: list[str | None] = []
    overrides: list[str] = []
    for word in filter(None, words):
        is_name = len(names) < count and (Path(word).exists() or not ("=" in word or re.match(r"~\w", word)))
        (names if is_name else overrides).append(word)
    return names + [None] * (count - len(names)), overrides


def parse_tags(texts: list[str] | None) -> dict[str, str]:
    for text in texts or []:
        if "=" not in text:
            raise InputError(f"the tag '{text}' has no value\nWrite it as --tag KEY=VALUE")
    return dict(text.split("=", 1) for text in texts or [])

"""Which of a model's parameters learn, and at what rate and decay."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from torch import nn

from mnistlab.config.schema import Config
from mnistlab.data.names import some_of
from mnistlab.errors import InputError


def matching(patterns: Iterable[str], names: Collection[str], key: str) -> set[str]:
    """A pattern names a parameter or a module, and may have `*` and `?`."""
    found: set[str] = set()
    for pattern in patterns:
        if not (
            own := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        ):
            tops = list(dict.fromkeys(name.partition(".")[0] for name in names))
            raise InputError(
                f"{key} has '{pattern}', which names no parameter\nThe model has: {some_of(tops, 20)}"
            )
        found |= own
    return found


def freeze(model: nn.Module, config: Config) -> None:
    named = dict(model.named_parameters(remove_duplicate=False))
    thawed = matching(config.parameters.thaw, named, "parameters.thaw")
    for name in matching(config.parameters.freeze, named, "parameters.freeze") - thawed:
        named[name].requires_grad_(False)


def rates_and_decays(ranks: dict[str, int], config: Config) -> dict[str, tuple[float, float]]:
    """From each parameter's number of axes, its share of the rate and its decay. Later groups win."""
    usual, settings = config.optimizer.weight_decay, config.parameters
    chosen = {
        name: (1.0, usual if rank > 1 or settings.decay_vectors else 0.0) for name, rank in ranks.items()
    }
    for group in settings.groups:
        for name in matching([group.match], ranks, "parameters.groups"):
            share, decay = chosen[name]
            keeps_decay = group.weight_decay is None or not (ranks[name] > 1 or settings.decay_vectors)
            chosen[name] = (group.lr_scale or share, decay if keeps_decay else group.weight_decay or 0.0)
    return chosen

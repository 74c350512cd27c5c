"""Initial weights for the built-in models."""

import math

from torch import nn


def initialise(model: nn.Module, scheme: str = "he") -> None:
    """`he` is uniform and scaled for ReLU; `singa` is the normal distribution of SINGA's examples."""
    if scheme not in ("he", "singa"):
        raise ValueError(f"init must be 'he' or 'singa', not '{scheme}'")
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            if scheme == "he":
                if name != "head":  # which keeps torch's smaller default: large first scores upset the start
                    nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            else:
                outputs = len(layer.weight)
                nn.init.normal_(layer.weight, std=math.sqrt(2 / (layer.weight.numel() // outputs + outputs)))
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)

"""Whether a model's first scores suit the data and the loss."""

import logging

import numpy as np
from torch import nn

from mnistlab.config.schema import Config
from mnistlab.numerics.runtime.buffers import Array
from mnistlab.probabilities import are_probabilities, log_totals
from mnistlab.training.components import Built

log = logging.getLogger(__name__)


def objection(built: Built, config: Config, scores: Array) -> str | None:
    """Why training on would give a result that means nothing."""
    width, classes, asked = scores.shape[1], built.classes, getattr(config.model, "num_classes", None)
    if width < classes or (width > classes and width != asked):
        to_keep = f"\nTo keep the wider layer, also pass +model.num_classes={width}" * (width > classes)
        return (
            f"the model gives {width} scores for an image, and the data has {classes} classes\n"
            f"Size the last layer by a constructor parameter num_classes, which mnistlab fills in{to_keep}"
        )
    if isinstance(built.loss, nn.NLLLoss) and np.abs(log_totals(scores)).max() > 0.1:
        given = "probabilities" if are_probabilities(scores) else "raw scores"
        advice = "End the model in log_softmax" + ", or use loss=cross_entropy" * (given == "raw scores")
        return f"this loss takes log-probabilities, and the model gives {given}\n{advice}"
    if isinstance(built.loss, nn.CrossEntropyLoss) and width > 1 and are_probabilities(scores):
        log.warning(
            "the model ends in softmax, and cross-entropy applies it again, which slows learning: "
            "return the raw scores"
        )
    for name, owner, attribute, alias in built.aliases:
        if getattr(owner, attribute, None) is alias:  # spectral_norm makes one too, but replaces it at once
            return (
                f"{name} shares memory with a parameter, and would not follow it as it learns\n"
                "Take the view in forward, use the parameter itself, or clone it"
            )
    return None

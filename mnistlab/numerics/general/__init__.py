"""The general engine's arithmetic: real tensors and torch's autograd, over portable aten operations."""

from mnistlab.numerics.general import (  # noqa: F401 - each fills the table of primitives
    elementwise,
    indexing,
    losses,
    normalisation,
    pointwise,
    pooling,
    products,
    reductions,
    resampling,
    samplers,
    updates,
)
from mnistlab.numerics.general.dispatch import PortableMode

__all__ = ["PortableMode"]

"""From bytes to a model's input."""

import numpy as np

from mnistlab.numerics.runtime.blocks import CACHE_LINE
from mnistlab.numerics.runtime.buffers import Array
from mnistlab.numerics.runtime.jit import Bytes, Floats, Ints
from mnistlab.numerics.runtime.lanes import prefetch
from mnistlab.numerics.runtime.threads import Kernel, require

SPAN = 32_768  # elements in a task


@Kernel
def _standardise(
    task: int, each: int, pixels: Bytes, rows: Ints, scale: Floats, shift: Floats, out: Floats
) -> None:
    size = len(scale)
    for i in range(task * each, min((task + 1) * each, len(rows))):
        # Shuffled rows defeat the CPU's own guess.
        for p in range(0, size if i + 2 < len(rows) else 0, CACHE_LINE):
            prefetch(pixels, rows[i + 2] * size + p)
        source, target = pixels[rows[i]], out[i * size : (i + 1) * size]
        for p in range(size):
            target[p] = np.float32(source[p]) * scale[p] + shift[p]


def standardise(pixels: Bytes, rows: Ints, scale: Array, shift: Array, out: Array) -> None:
    """Gather rows of bytes as pixel * scale + shift, with two roundings."""
    size = pixels.shape[1]
    require(
        size == len(scale) == len(shift) == len(out) // len(rows)
        and np.maximum.reduce(rows.view(np.uint64)) < len(pixels),
        "a batch",
    )
    each = max(1, SPAN // size)
    _standardise(-(-len(rows) // each), each, pixels, rows, scale, shift, out)

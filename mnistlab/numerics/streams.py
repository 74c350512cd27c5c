"""Random numbers from counter-based raw bits, keyed by seed, purpose and step.

A stream has no state that outlives its step, so a resumed run draws what the uninterrupted one drew.
"""

import hashlib
import math
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class Stream:
    def __init__(self, seed: int, purpose: str, step: int = 0) -> None:
        self._key = f"{seed}/{purpose}/{step}"

    @cached_property
    def _philox(self) -> np.random.Philox:
        digest = hashlib.sha256(self._key.encode()).digest()
        return np.random.Philox(key=int.from_bytes(digest[:16], "little"))

    @property
    def is_used(self) -> bool:
        return "_philox" in vars(self)

    def bits(self, count: int) -> NDArray[np.uint32]:
        return self._philox.random_raw((count + 1) // 2).view(np.uint32)[:count]

    def integers(self, count: int, bound: int) -> NDArray[np.int64]:
        """Whole numbers in [0, bound)."""
        return (self.bits(count).astype(np.int64) * bound) >> 32

    def permutation(self, count: int) -> NDArray[np.int64]:
        """Sorted by raw bits whose lowest are replaced by the position, so that no two are equal."""
        position = np.uint64((1 << count.bit_length()) - 1)
        lots = self._philox.random_raw(count) & ~position | np.arange(count, dtype=np.uint64)
        return (np.sort(lots) & position).astype(np.int64)

    def chance(self, count: int, probability: float) -> NDArray[np.bool_]:
        return self.bits(count) < int(probability * (1 << 32))

    def uniform(self, count: int) -> NDArray[np.float32]:
        """Multiples of 2^-24 in [0, 1)."""
        return (self.bits(count) >> 8).astype(np.float32) / np.float32(1 << 24)

    def normal(self, count: int) -> NDArray[np.float32]:
        """Box and Muller's transform, one value from each pair of uniform ones."""
        from mnistlab.numerics.kernels.curves import apply, cosine, logarithm

        radius = np.sqrt(-2 * apply(logarithm, 1 - self.uniform(count))[0])
        return radius * apply(cosine, self.uniform(count) * np.float32(math.pi))[0]

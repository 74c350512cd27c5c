"""The sizes of a convolution, and the offsets that follow from them."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mnistlab.numerics.kernels.strided import clear, copy
from mnistlab.numerics.runtime.buffers import Array, allocate
from mnistlab.numerics.runtime.jit import Ints

Pair = tuple[int, int]


def alike(taps: np.ndarray) -> list[Ints]:
    """Places, grouped by their row of a [place, tap] table."""
    rows = np.ascontiguousarray(np.packbits(taps, axis=1))
    _, kinds = np.unique(rows.view(f"V{rows.shape[1]}").ravel(), return_inverse=True)
    return np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds))[:-1])


@dataclass(frozen=True)
class Geometry:
    images: int
    channels: int
    size: Pair
    filters: int
    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    @cached_property
    def out_size(self) -> Pair:
        axes = zip(self.size, self.kernel, self.stride, self.padding, self.dilation, strict=True)
        height, width = ((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)
        return height, width

    @property
    def depthwise(self) -> bool:
        return 1 < self.groups == self.channels == self.filters

    @property
    def depth(self) -> int:
        """Channels that one filter sees."""
        return self.channels // self.groups

    @property
    def taps(self) -> int:
        return self.kernel[0] * self.kernel[1]

    @property
    def patch(self) -> int:
        return self.taps * self.depth

    @property
    def image_floats(self) -> int:
        return self.size[0] * self.size[1] * self.channels

    @property
    def area(self) -> int:
        return self.out_size[0] * self.out_size[1]

    def group_spans(self) -> list[tuple[int, range]]:
        """Each group's first channel and its filters. Depthwise groups run side by side, as one."""
        if self.depthwise:
            return [(0, range(self.filters))]
        each = self.filters // self.groups
        return [(g * self.depth, range(g * each, (g + 1) * each)) for g in range(self.groups)]

    def tap_offsets(self) -> Ints:
        ky, kx = np.divmod(np.arange(self.taps), self.kernel[1])
        return (ky * self.dilation[0] * self.size[1] + kx * self.dilation[1]) * self.channels

    def patch_offsets(self, taps: Ints) -> Ints:
        return (self.tap_offsets()[taps, None] + np.arange(self.depth)).ravel()

    def origins(self, positions: Ints) -> Ints:
        """Where each output's patch starts in the input, which with padding may be outside the image."""
        image, place = np.divmod(positions, self.area)
        y, x = np.divmod(place, self.out_size[1])
        y, x = y * self.stride[0] - self.padding[0], x * self.stride[1] - self.padding[1]
        return image * self.image_floats + (y * self.size[1] + x) * self.channels

    def inside(self) -> np.ndarray:
        """[place, tap]: whether the tap meets the image there, and not its padding."""
        masks = []
        for axis in (0, 1):
            first = np.arange(self.out_size[axis]) * self.stride[axis] - self.padding[axis]
            at = first[:, None] + np.arange(self.kernel[axis]) * self.dilation[axis]
            masks.append((at >= 0) & (at < self.size[axis]))
        return (masks[0][:, None, :, None] & masks[1][None, :, None, :]).reshape(self.area, self.taps)

    def used_taps(self) -> Ints:
        return np.flatnonzero(self.inside().any(axis=0))

    def windows(self) -> Ints:
        """[window, cell]: the output positions of every whole 2x2 window."""
        height, width = self.out_size
        grid = np.arange(self.images * self.area).reshape(self.images, height, width)
        even = grid[:, : height // 2 * 2, : width // 2 * 2].reshape(
            self.images, height // 2, 2, width // 2, 2
        )
        return even.transpose(0, 1, 3, 2, 4).reshape(-1, 4)

    @cached_property
    def order(self) -> Ints:
        """The order in which weight and bias gradients take the positions: windows, then the rest."""
        windows, rest = self.windows().ravel(), np.ones(self.images * self.area, bool)
        rest[windows] = False
        return np.concatenate([windows, np.flatnonzero(rest)])

    @cached_property
    def prepadded(self) -> Geometry:
        """The same convolution on the result of `pad`."""
        height, width = (n + 2 * p for n, p in zip(self.size, self.padding, strict=True))
        return replace(self, size=(height, width), padding=(0, 0))

    def pad(self, x: Array) -> Array:
        if self.padding == (0, 0):
            return x
        (top, left), (height, width) = self.padding, self.size
        padded = allocate(self.images * self.prepadded.image_floats)
        whole = padded.reshape(self.images, *self.prepadded.size, self.channels)
        for border in (
            whole[:, :top],
            whole[:, top + height :],
            whole[:, :, :left],
            whole[:, :, left + width :],
        ):
            clear(border)
        copy(x.reshape(self.images, height, width, self.channels), self.interior(padded))
        return padded

    def interior(self, padded: Array) -> Array:
        (top, left), (height, width) = self.padding, self.size
        whole = padded.reshape(self.images, *self.prepadded.size, self.channels)
        return whole[:, top : top + height, left : left + width]

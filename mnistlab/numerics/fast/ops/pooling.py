"""Max, average and adaptive pooling."""

from collections.abc import Sequence

from mnistlab.numerics import NotPortable
from mnistlab.numerics.fast.tape import Node, Pooled
from mnistlab.numerics.kernels.convolution.plans import pair
from mnistlab.numerics.kernels.pooling import Windows, adaptive_windows, sliding_windows
from mnistlab.numerics.kernels.strided import flat
from mnistlab.numerics.runtime.buffers import Array, Shape, shaped
from mnistlab.numerics.runtime.lanes import LINEAR

Size = int | Sequence[int]


def _images(input: Node) -> Shape:
    if len(input.shape) != 4:
        raise NotPortable("pooling without a batch axis")
    return input.shape


def _pool(input: Node, windows: Windows, maximum: bool) -> Node:
    out, winners = windows.pool(input.memory, maximum)
    return Node(
        shaped(out, windows.shape), (input,), lambda g: (windows.unpool(flat(g), winners),), queues=True
    )


def max_pool2d(
    input: Node,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Node:
    sizes = (pair(kernel_size), pair(stride or kernel_size), pair(padding), pair(dilation))
    windows = sliding_windows(_images(input), sizes, (ceil_mode, False), None)
    fusable = sizes == ((2, 2), (2, 2), (0, 0), (1, 1)) and not ceil_mode
    if not (fusable and input.recipe and input.recipe.pooled):
        return _pool(input, windows, maximum=True)
    out, winners = input.recipe.pooled(LINEAR)

    def backward(gradient: Array) -> tuple[Pooled]:
        return (Pooled(flat(gradient), winners, out, windows),)

    return Node(shaped(out, windows.shape), (input,), backward, queues=True)


def avg_pool2d(
    input: Node,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Node:
    sizes = (pair(kernel_size), pair(stride or kernel_size), pair(padding), (1, 1))
    windows = sliding_windows(_images(input), sizes, (ceil_mode, count_include_pad), divisor_override)
    return _pool(input, windows, maximum=False)


def adaptive_avg_pool2d(input: Node, output_size: Size) -> Node:
    return _adaptive_pool(input, output_size, maximum=False)


def adaptive_max_pool2d(input: Node, output_size: Size, return_indices: bool = False) -> Node:
    return _adaptive_pool(input, output_size, maximum=True)


def _adaptive_pool(input: Node, size: Size, maximum: bool) -> Node:
    return _pool(input, adaptive_windows(_images(input), pair(size)), maximum)

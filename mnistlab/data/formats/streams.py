"""Reading files that may be compressed, damaged or larger than memory."""

import gzip
import math
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mnistlab.data import limits
from mnistlab.data.cache import cache_root
from mnistlab.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
DAMAGE = (EOFError, zlib.error, gzip.BadGzipFile, zipfile.BadZipFile, tarfile.TarError)


@contextmanager
def gzip_layers(path: Path) -> Iterator[list[IO[bytes]]]:
    """The file, then what each layer of gzip holds. Copies in the wild are often gzipped twice."""
    with ExitStack() as stack:
        try:
            layers: list[Any] = [stack.enter_context(path.open("rb"))]
            while (start := layers[-1].peek(64)).startswith(GZIP_MAGIC) and len(layers) <= limits.GZIP_LAYERS:
                layers.append(stack.enter_context(gzip.GzipFile(fileobj=layers[-1], mode="rb")))
            if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
                raise InputError(f"{path} is an HTML page\nDownload the file itself, not a page about it.")
            yield layers
        except DAMAGE as error:
            raise InputError(
                f"{path} is damaged or cut short ({error})\nCopy or download it again."
            ) from error


def bounded(path: Path, layer: IO[bytes]) -> IO[bytes]:
    """`layer` at its start, once it is known to end. For readers that have no header to check."""
    allowed = limits.largest_expansion(path)
    layer.seek(allowed)
    if layer.read(1):
        limits.check_expansion(path, allowed + 1)
    layer.seek(0)
    return layer


def spool(pieces: Iterable[bytes], dtype: DTypeLike = np.uint8) -> NDArray:
    """A flat array of the pieces, kept in a nameless file in the cache folder instead of in memory."""
    with tempfile.TemporaryFile(dir=cache_root()) as file:
        file.writelines(pieces)
        file.flush()
        return np.asarray(np.memmap(file, dtype, mode="r")) if file.tell() else np.empty(0, dtype)


def read_array(path: Path, stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> NDArray:
    """The rest of `stream`, which must be just the array that a header in `path` promised."""
    length = math.prod(shape) * dtype.itemsize
    limits.check_expansion(path, length)
    if not length or min(shape, default=1) < 0 or max(shape, default=1) > limits.IMAGES:
        raise InputError(
            f"{path} declares an array of shape {shape}\nA split holds from 1 to {limits.IMAGES:,} images."
        )

    def pieces() -> Iterator[bytes]:
        left = length
        while left and (piece := stream.read(min(left, limits.MIB))):
            left -= len(piece)
            yield piece
        if left or stream.read(1):
            raise EOFError(f"it holds {'less' if left else 'more'} than the {length:,} bytes in its header")

    return spool(pieces(), dtype).reshape(shape)

"""What `predict` is given, as one image after another."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from mnistlab.data import depth
from mnistlab.data.contents import Part
from mnistlab.data.dataset import Images, PixelRange
from mnistlab.data.formats.arrays import shaped
from mnistlab.data.images.decode import UnreadableImage, decode_image
from mnistlab.data.images.walk import IMAGE_SUFFIXES, scan
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

Given = str | os.PathLike[str] | ArrayLike


@dataclass(frozen=True)
class Failure:
    path: str
    cause: str


def find_images(
    given: Sequence[Given], model_shape: Sequence[int], reading: Reading, failures: list[Failure]
) -> list[Part]:
    parts: list[Part] = []
    for place, each in enumerate(given, 1):
        if not isinstance(each, str | os.PathLike):
            name = f"array {place}" if len(given) > 1 else "array"
            parts += shaped([Part(name, _stacked(np.asarray(each), model_shape), None)], reading)[0]
            continue
        path = os.fspath(each)
        try:
            parts += _in_path(path, reading)
        except OSError as error:
            failures.append(Failure(path, f"{error.filename}: {error.strerror}"))
        except InputError as error:
            cause = str(error).removeprefix(path).removeprefix(" cannot be read:")
            failures.append(
                Failure(path, f"it{cause}" if cause.startswith((" is", " h")) else cause.lstrip(",: "))
            )
    return parts


def decoded(parts: Sequence[Part], pixel_range: PixelRange | None) -> Iterator[tuple[str, Images] | Failure]:
    """Each image as bytes, with its name: its path, or its file's and `#` and its number from 1."""
    for source, images, _, _ in parts:
        if isinstance(images, np.ndarray):
            scale = depth.array_range(source, images, pixel_range)
            yield from (
                (f"{source}#{row}", depth.as_bytes(image, scale)) for row, image in enumerate(images, 1)
            )
            continue
        for file in images:
            try:
                yield str(file), decode_image(file, pixel_range)
            except UnreadableImage as error:
                yield Failure(str(file), error.cause)


def _in_path(path: str, reading: Reading) -> list[Part]:
    tree = scan(Path(path)) if Path(path).is_dir() else None
    if tree and tree.root.has_images:
        return [Part(path, [*tree.root.all_images()], None)]
    if not tree and path.lower().endswith(IMAGE_SUFFIXES):
        return [Part(path, [path], None)]
    from mnistlab.data.formats.detect import holds_many_images, read_images  # image files need no reader

    if tree:
        files = [file for file in tree.others if holds_many_images(Path(file))]
        raise InputError("it holds no images" + (f"; give a file in it, such as {files[0]}" if files else ""))
    return read_images(Path(path), reading) if holds_many_images(Path(path)) else [Part(path, [path], None)]


def _stacked(array: np.ndarray, model_shape: Sequence[int]) -> np.ndarray:
    """One image becomes a stack of one. Rows are flat images if they have the model's number of pixels."""
    pixels = model_shape[0] * model_shape[1]
    match array.shape:
        case (_, values) if values in (pixels, 3 * pixels):
            return array
        case (_,) | (_, _) | (_, _, 1 | 3):
            return array[None]
        case (3, _, _) if model_shape[2] == 3:
            return array[None]
    return array

"""Turning arrays as people save them into [N, H, W, C] and one label an image."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mnistlab.data import depth
from mnistlab.data.contents import NO_LABEL, Contents, Label, Part, labelled
from mnistlab.data.dataset import CHUNK_VALUES, ImageShape, Note
from mnistlab.data.names import words_in
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

PLACEHOLDERS = ({NO_LABEL}, {"?"}, {"unknown"})
ROUGHER = 1.25  # how much the wrong order of colours must add to the steps between rows, to be ruled out


def square_shape(values: int) -> ImageShape | None:
    """The square grey or RGB image that has this many values. No count fits both."""
    for channels in (1, 3):
        side = math.isqrt(values // channels)
        if side and side * side * channels == values:
            return side, side, channels
    return None


def from_arrays(
    source: Path,
    parts: Sequence[Part],
    reading: Reading,
    files: Iterable[Path],
    classes: Sequence[str] | None = None,
) -> Contents:
    """`files` are those that were read, and the folders that listed them."""
    parts, notes = shaped(sorted(parts, key=lambda part: part.split != "train"), reading)
    if not reading.first_rules:
        parts = without_placeholders(parts)
    contents = labelled(source, parts, reading, classes)
    return replace(contents, sources=sorted({*map(str, files)}), notes=[*notes, *contents.notes])


def without_placeholders(parts: Sequence[Part]) -> list[Part]:
    """A split in which every label is -1 or the like, which training does not use, has none."""
    trained = {label for part in parts if part.split == "train" for label in part.labels or ()}
    return [
        part._replace(labels=None)
        if (own := {*(part.labels or ())}) in PLACEHOLDERS and own - trained
        else part
        for part in parts
    ]


def shaped(parts: Iterable[Part], reading: Reading) -> tuple[list[Part], list[Note]]:
    """Each part's images as [N, H, W, C], upright. The first decides the order of colours for all."""
    order, done, notes = reading.channel_order or ("last" if reading.first_rules else None), [], {}
    for part in parts:
        array = np.asarray(part.images)
        if array.dtype.kind not in "biuf":
            raise InputError(f"{part.source} holds pixels of type {array.dtype}\n{depth.ADVICE}")
        match array.shape:
            case (count, values) if shape := square_shape(values):
                side, _, channels = shape
                if channels == 3 and (order := order or _colour_order(part.source, array, side)) == "first":
                    notes["the rows hold one colour plane after another"] = True
                    array = array.reshape(count, 3, side, side).transpose(0, 2, 3, 1)
                else:
                    array = array.reshape(count, *shape)
            case (_, _, _):
                array = array[..., None]
            case (_, _, _, 1 | 3):
                pass
            case (_, 1 | 3, _, _):
                array = array.transpose(0, 2, 3, 1)
            case _:
                raise InputError(
                    f"{part.source} holds an array of shape {array.shape}, which is not a stack of images\n"
                    "Save it as [N, H, W], or as [N, H, W, C] or [N, C, H, W] with 1 or 3 channels."
                )
        if reading.transposed is None and _is_emnist(part.source) and not reading.first_rules:
            notes["EMNIST is turned upright; dataset.transposed=false takes it as it is"] = True
            array = array.transpose(0, 2, 1, 3)
        elif reading.transposed:
            array = array.transpose(0, 2, 1, 3)
        done.append(part._replace(images=array))
    return done, [*map(Note, notes)]


def _is_emnist(source: str) -> bool:
    """Its IDX files, and the tables made from them, hold each image column by column."""
    words = words_in(Path(source).name)
    return "emnist" in words and ("ubyte" in words or words[-1] == "csv")


def _colour_order(source: str, rows: NDArray, side: int) -> Literal["first", "last"]:
    """A picture's neighbouring rows are alike, and in the wrong order they are not neighbours."""
    sample = rows[: max(1, CHUNK_VALUES // rows.shape[1])].astype(np.float64)
    with np.errstate(invalid="ignore"):
        first = np.abs(np.diff(sample.reshape(-1, 3, side, side), axis=2)).sum()
        last = np.abs(np.diff(sample.reshape(-1, side, side, 3), axis=1)).sum()
    if max(first, last) > ROUGHER * min(first, last):
        return "first" if first < last else "last"
    raise InputError(
        f"{source} holds flat rows of {side}x{side} colour pixels, and their order cannot be told\n"
        "Set dataset.channel_order=first for one colour plane after another, "
        "or =last for each pixel's three values together."
    )


def as_labels(source: object, array: NDArray) -> list[Label]:
    """Whole numbers or names, from [N], [N, 1] or one-hot [N, classes]."""
    numeric = array.dtype.kind in "biuf"
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and numeric and ((array != 0).sum(axis=1) == 1).all() and array.max() == 1:
        array = array.argmax(axis=1)
    if array.ndim == 1 and array.dtype.kind in "SU":
        return (np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array).tolist()
    if array.ndim == 1 and numeric and (np.abs(array) < 2.0**53).all() and (array % 1 == 0).all():
        return array.astype(np.int64).tolist()
    raise InputError(
        f"{source} holds labels of shape {array.shape} and type {array.dtype} that are not classes\n"
        "Give each image one whole number, one name or a one-hot row."
    )

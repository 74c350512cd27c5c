"""NumPy's files, with Keras's or MedMNIST's names for the arrays. Nothing is ever unpickled."""

import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

from numpy.lib import format as npy
from numpy.typing import NDArray

from mnistlab.data.contents import Contents, Part
from mnistlab.data.formats.arrays import as_labels, from_arrays
from mnistlab.data.formats.streams import bounded, gzip_layers, read_array
from mnistlab.data.names import some_of, split_named_in
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

ROLES = {
    **dict.fromkeys(["x", "image", "images", "data"], "images"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "labels"),
}
ADVICE = "Save it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."

Arrays = dict[str, Callable[[], NDArray]]  # by key; each is read when it is called


def read(path: Path, reading: Reading) -> Contents:
    """An archive, or a folder of .npy files that are named as an archive's keys would be."""
    with _opened(path) as arrays:
        found = _roles(path, arrays)
        if len(found.get("train", ())) < 2 or any("images" not in keys for keys in found.values()):
            raise _unpaired(path, arrays, "does not pair images with labels")
        parts = [
            Part(
                f"{path}[{keys['images']}]",
                arrays[keys["images"]](),
                as_labels(path, arrays[keys["labels"]]()) if "labels" in keys else None,
                split,
            )
            for split, keys in found.items()
        ]
    return from_arrays(path, parts, reading, [path, *path.glob("*.npy")])


def images(path: Path, reading: Reading) -> list[Part]:
    """The arrays of images that have no labels, or else all of them."""
    with _opened(path) as arrays:
        if len(arrays) == 1:
            return [Part(str(path), array(), None) for array in arrays.values()]
        found = [keys for keys in _roles(path, arrays).values() if "images" in keys]
        if not found:
            raise _unpaired(path, arrays, "has no key that names images")
        wanted = [keys["images"] for keys in [keys for keys in found if "labels" not in keys] or found]
        return [Part(f"{path}[{key}]", arrays[key](), None) for key in wanted]


@contextmanager
def _opened(path: Path) -> Iterator[Arrays]:
    try:
        if path.is_dir() or path.suffix.lower() == ".npy":
            files = sorted(path.glob("[!.]*.npy")) if path.is_dir() else [path]
            yield {file.stem: partial(_from_file, file) for file in files}
            return
        with gzip_layers(path) as layers, zipfile.ZipFile(bounded(path, layers[-1])) as archive:
            yield {
                name.removesuffix(".npy"): partial(_from_member, path, archive, name)
                for name in archive.namelist()
            }
    except (ValueError, RuntimeError, SyntaxError, TokenError) as error:  # from zip and npy headers
        raise InputError(f"{path} is not a readable NumPy archive ({error})\n{ADVICE}") from error


def _roles(path: Path, arrays: Arrays) -> dict[str, dict[str, str]]:
    """The keys of each split's images and labels."""
    found: dict[str, dict[str, str]] = {}
    for key in arrays:
        split = split_named_in(key)
        words = re.split(r"[\W_]+", key.lower())
        roles = [ROLES[word] for word in words if word in ROLES]
        if len(roles) == 1 and len(words) == (2 if split else 1):
            other = found.setdefault(split or "train", {}).setdefault(roles[0], key)
            if other != key:
                raise InputError(f"{path} holds both {other} and {key} as the same {roles[0]}\n{ADVICE}")
    return found


def _unpaired(path: Path, arrays: Arrays, cause: str) -> InputError:
    return InputError(f"{path} {cause}; its keys are: {some_of([*arrays], 12) or 'none'}\n{ADVICE}")


def _from_file(path: Path) -> NDArray:
    with gzip_layers(path) as layers:
        return _array(path, layers[-1])


def _from_member(path: Path, archive: zipfile.ZipFile, name: str) -> NDArray:
    with archive.open(name) as member:
        return _array(path, member)


def _array(path: Path, stream: IO[bytes]) -> NDArray:
    """Stream it to disk: `numpy.load` would hold it in memory, and believe any header."""
    first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
    shape, column_major, dtype = read_header(stream)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds pickled Python objects, which could run code\n"
            "Save plain arrays: numpy.stack(images), and labels.astype(int) or labels.astype(str)."
        )
    if column_major:
        return read_array(path, stream, shape[::-1], dtype).T
    return read_array(path, stream, shape, dtype)

"""A folder of IDX files, as MNIST and its relatives are published."""

import re
import struct
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mnistlab.data.contents import Contents, Part
from mnistlab.data.formats.arrays import as_labels, from_arrays
from mnistlab.data.formats.streams import gzip_layers, read_array
from mnistlab.data.names import SPLIT_SPELLINGS
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

MNIST_FILES = [
    f"{split}-{role}-ubyte.gz" for split in ("train", "t10k") for role in ("images-idx3", "labels-idx1")
]
NAME = re.compile(
    rf"(?P<set>[^.].*?|)(?P<split>{'|'.join(SPLIT_SPELLINGS)})[-_.](?P<role>images|labels)"
    r"[-_.]idx\d[-_.]ubyte(\.gz)*",
    re.IGNORECASE,
)
TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
PLACES = (".", "raw", "*/raw")  # torchvision keeps the files in ROOT/MNIST/raw


def files_in(folder: Path) -> list[Path]:
    for place in PLACES:
        found = folder.glob(f"{place}/*[uU][bB][yY][tT][eE]*")
        if files := sorted(path for path in found if NAME.fullmatch(path.name) and path.is_file()):
            return files
    return []


def is_images(path: Path) -> bool:
    return bool(re.search(r"idx[34][-_.]ubyte(\.gz)*$", path.name, re.IGNORECASE))


def same_set(file: Path) -> list[Path]:
    """The files beside `file` that have its prefix, as each of EMNIST's sets has one."""
    return [path for path in files_in(file.parent) if _prefix(path) == _prefix(file)]


def read(folder: Path, files: list[Path], reading: Reading) -> Contents:
    if len(sets := sorted({str(path.parent / f"{_prefix(path)}*") for path in files})) > 1:
        raise InputError(
            f"{folder} holds several IDX datasets: {', '.join(sets)}\nGive the file of one's training images."
        )
    found: dict[str, dict[str, Path]] = {}
    for path in files:
        if name := NAME.fullmatch(path.name.lower()):
            # Where a file is there both plain and gzipped, the plain one sorts first.
            found.setdefault(SPLIT_SPELLINGS[name["split"]], {}).setdefault(name["role"], path)
    parts = [_part(split, pair) for split, pair in found.items()]
    return from_arrays(folder, parts, reading, [folder, *files, *(path.parent for path in files)])


def images(path: Path, reading: Reading) -> list[Part]:
    return [Part(str(path), _array(path), None)]


def _prefix(path: Path) -> str | None:
    return name["set"] if (name := NAME.fullmatch(path.name.lower())) else None


def _part(split: str, files: Mapping[str, Path]) -> Part:
    for role in ("images", "labels") if split == "train" else ("images",):
        if role not in files:
            (present,) = files.values()
            raise InputError(f"{present} has no file of {split} {role} beside it\nAdd that file.")
    labels = as_labels(files["labels"], _array(files["labels"])) if "labels" in files else None
    return Part(str(files["images"]), _array(files["images"]), labels, split)


def _array(path: Path) -> NDArray:
    with gzip_layers(path) as layers:
        stream = layers[-1]
        try:
            zero, kind, rank = struct.unpack(">HBB", stream.read(4))
            if zero or kind not in TYPES or not 1 <= rank <= 4:
                raise InputError(f"{path} does not start with an IDX header\nCopy or download it again.")
            shape = struct.unpack(f">{rank}I", stream.read(4 * rank))
        except struct.error as error:
            raise EOFError("its header is incomplete") from error
        return read_array(path, stream, shape, np.dtype(TYPES[kind]))

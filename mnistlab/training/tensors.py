"""Named arrays: their fingerprint, and their file."""

import hashlib
import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from mnistlab.errors import InputError, advice_on_memory
from mnistlab.files import replacing

Tensors = dict[str, np.ndarray]

# safetensors' names for NumPy's types, in the order in which its files hold them.
TYPES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "complex64": "C64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


def fingerprint(tensors: Tensors) -> str:
    """SHA-256 of each array's type, shape and row-major values, in order. Renaming a layer keeps it."""
    digest = hashlib.sha256()
    for array in tensors.values():
        digest.update(f"{array.dtype.str}{list(array.shape)}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def content_digest(tensors: Tensors) -> str:
    """Covers names as well, and not the order, which a file does not keep."""
    names = sorted(tensors)
    return hashlib.sha256(
        repr((names, fingerprint({name: tensors[name] for name in names}))).encode()
    ).hexdigest()


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    """One array at a time. safetensors' own writers need a row-major copy of them all at once."""
    names = sorted(tensors, key=lambda name: (list(TYPES).index(tensors[name].dtype.name), name))
    header: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in names:
        array = tensors[name]
        start, end = end, end + array.nbytes
        header[name] = {"dtype": TYPES[array.dtype.name], "shape": array.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(np.ascontiguousarray(tensors[name]).data)


def read_tensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    try:
        with advice_on_memory(), safe_open(path, "numpy") as file:  # or the file would count as damaged
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None

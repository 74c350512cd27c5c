"""Digesting the tensors in a file of torch.save, safetensors or NumPy, without running any of its code.

The digest covers each tensor's key, type, shape and values. It leaves out what else the file holds, such as
dates, paths and tensors whose keys name a timing, so it is the same for every honest run.
"""

import hashlib
import json
import mmap
import pickle
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from mnistlab.records.script import is_timing

MAX_SAMPLED_SIZE = 4096  # elements of a tensor that may hold timings
FLOAT_TYPES = {"FloatStorage": "f4", "DoubleStorage": "f8", "F32": "f4", "F64": "f8"}


class StoredTensor(NamedTuple):
    key: str
    type_name: str
    values: np.ndarray


class TensorSummary(NamedTuple):
    digest: str
    large_digest: str  # of the tensors that are not in `small_values`
    small_values: list[float]  # of the floating-point tensors with at most MAX_SAMPLED_SIZE elements


class _Placeholder:
    """Stands for any class or function that a pickle names, and keeps the arguments and the state."""

    def __new__(cls, *args: Any, **_: Any) -> Any:
        instance = super().__new__(cls)
        vars(instance).update(args=args, state=None, entries={})
        return instance

    def __call__(self, *args: Any) -> _Placeholder:
        return _Placeholder(*args)

    def __setstate__(self, state: Any) -> None:
        vars(self)["state"] = state

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self)["entries"][key] = value

    def append(self, value: Any) -> None:
        self[len(vars(self)["entries"])] = value


@cache
def _create_placeholder_class(name: str) -> type:
    return type(name, (_Placeholder,), {})


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _create_placeholder_class(name)

    def persistent_load(self, identifier: Any) -> Any:
        return identifier  # "storage", the storage's class, its member's name, its device and its length


def _walk_pickle(
    value: Any, key: str, archive: zipfile.ZipFile, root: str, visited: set[int]
) -> Iterator[StoredTensor]:
    name = type(value).__name__
    if not isinstance(value, _Placeholder | dict | list | tuple) or id(value) in visited:
        return
    fields = vars(value) if isinstance(value, _Placeholder) else {}
    if name.startswith("_rebuild_tensor"):
        (_, storage_class, member, _, length), offset, shape, strides, *_ = fields["args"]
        content, type_name = archive.read(f"{root}/data/{member}"), storage_class.__name__
        item_size = len(content) // length if length else 1
        dtype = FLOAT_TYPES.get(type_name, f"V{item_size}")
        layout = offset * item_size, [stride * item_size for stride in strides]
        yield StoredTensor(
            key, type_name, np.ndarray(shape, dtype, content, *layout) if content else np.empty(0)
        )
    elif name == "_reconstruct":  # a NumPy array, whose bytes protocol 2 stores as Latin-1 text
        _, shape, dtype, _, content = fields["state"]
        content = vars(content)["args"][0].encode("latin-1") if isinstance(content, _Placeholder) else content
        if isinstance(content, bytes) and (type_name := vars(dtype)["args"][0])[0] in "biufc":
            yield StoredTensor(key, type_name, np.frombuffer(content, type_name).reshape(shape))
    elif isinstance(value, _Placeholder):
        for part in fields.values():
            yield from _walk_pickle(part, key, archive, root, visited | {id(value)})
    else:
        for index, (label, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
            # Lightning keys its best scores by their paths.
            is_name = isinstance(label, str) and "/" not in label and "\\" not in label
            item_key = f"{key}/{label if is_name else index}"
            yield from _walk_pickle(item, item_key, archive, root, visited | {id(value)})


def _read_zip(file: IO[bytes]) -> Iterator[StoredTensor]:
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            root, _, base_name = name.partition("/")
            if base_name == "data.pkl":
                yield from _walk_pickle(_InertUnpickler(archive.open(name)).load(), "", archive, root, set())
            elif name.endswith(".npy"):
                yield from _to_stored(name.removesuffix(".npy"), np.lib.format.read_array(archive.open(name)))


def _to_stored(key: str, array: np.ndarray) -> Iterator[StoredTensor]:
    if array.dtype.kind in "biufc":
        yield StoredTensor(key, array.dtype.str, array)


def _read_safetensors(file: IO[bytes]) -> Iterator[StoredTensor]:
    content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    start = 8 + int.from_bytes(content[:8], "little")
    for key, entry in sorted(json.loads(bytes(content[8:start])).items()):
        if key != "__metadata__":
            values = content[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]]
            array = np.frombuffer(values, FLOAT_TYPES.get(entry["dtype"], "u1"))
            yield StoredTensor(key, f"{entry['dtype']}{entry['shape']}", array)


def _read_tensors(path: str) -> Iterator[StoredTensor]:
    with Path(path).open("rb") as file:
        header = file.read(10)
        if header.startswith(b"PK\3\4"):
            yield from _read_zip(file)
        elif header.startswith(b"\x93NUMPY"):
            yield from _to_stored("", np.load(path, mmap_mode="r"))
        elif header[4:] == b'\0\0\0\0{"':
            yield from _read_safetensors(file)


def summarize_tensor_file(path: str) -> TensorSummary | None:
    """Return None if `path` cannot be read, or holds no tensor in a known format."""
    digests, large_digests, small_values = list[bytes](), list[bytes](), list[float]()
    try:
        for key, type_name, values in _read_tensors(path):
            is_small = values.size <= MAX_SAMPLED_SIZE and values.dtype.kind == "f"
            label = key.rstrip("0123456789/").rpartition("/")[2]
            if is_small and "." not in label and is_timing(label):  # a state dict's keys have dots
                continue
            digest = hashlib.sha256(f"{key} {type_name} {values.shape}".encode())
            digest.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
            digests.append(digest.digest())
            if is_small:
                small_values += values.reshape(-1).tolist()
            else:
                large_digests.append(digests[-1])
    except Exception:  # a malformed file can raise any error
        return None
    hexdigests = (hashlib.sha256(b"".join(parts)).hexdigest() for parts in (digests, large_digests))
    return TensorSummary(next(hexdigests), next(hexdigests), small_values) if digests else None

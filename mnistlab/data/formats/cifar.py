"""CIFAR-10 and CIFAR-100, read straight from their archives."""

import hashlib
import pickle
import re
import tarfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from mnistlab.data import limits
from mnistlab.data.catalog import BUILTINS
from mnistlab.data.contents import Contents
from mnistlab.data.dataset import Split
from mnistlab.data.formats.streams import bounded, gzip_layers
from mnistlab.errors import InputError

PIXELS = 3 * 32 * 32
BATCH = re.compile(r"(data_batch_\d|test_batch|train|test)(\.bin)?")
BINARY_NAMES = ("batches.meta.txt", "fine_label_names.txt")
PICKLED_NAMES = ("batches.meta", "meta")
MEMBERS = 100
ADVICE = (
    "Give cifar-10-binary.tar.gz or cifar-100-binary.tar.gz, or unpack other archives and give the folder."
)


def archive_hash(path: Path) -> str:
    """SHA-256 of the .tar.gz, under any further gzip that a server added."""
    with gzip_layers(path) as layers:
        archive = bounded(path, layers[max(0, len(layers) - 2)])
        return hashlib.file_digest(archive, "sha256").hexdigest()  # type: ignore[call-overload]


def read(path: Path) -> Contents:
    members = dict(_members(path))
    if binary := [name for name in BINARY_NAMES if name in members]:
        classes = members[binary[0]].decode(errors="replace").split()
        batches = {
            name: _records(path, name, data) for name, data in members.items() if name.endswith(".bin")
        }
    elif any(name in members for name in PICKLED_NAMES):
        classes, batches = _unpickled(path, members)
    else:
        raise InputError(f"{path} is not a CIFAR archive\n{ADVICE}")

    splits = {}
    for split in ("train", "test"):
        ours = [batches[name] for name in sorted(batches) if name.startswith("test") == (split == "test")]
        if not ours:
            raise InputError(f"{path} holds no {split} batch\n{ADVICE}")
        planes, labels = (np.concatenate(arrays) for arrays in zip(*ours, strict=True))
        if labels.max() >= len(classes):
            raise InputError(
                f"{path} has the label {labels.max()} but names {len(classes)} classes\n{ADVICE}"
            )
        splits[split] = Split(planes.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels.astype(np.int64))
    return replace(Contents.of(splits, classes), sources=[str(path)])


def _members(path: Path) -> Iterator[tuple[str, bytes]]:
    with (
        gzip_layers(path) as layers,
        tarfile.open(fileobj=layers[-1], mode="r|", bufsize=limits.MIB) as archive,
    ):
        for count, member in enumerate(archive):
            if count > MEMBERS or member.offset_data + member.size > limits.CIFAR_BYTES:
                raise InputError(f"{path} holds far more than a CIFAR archive does\n{ADVICE}")
            name = PurePosixPath(member.name).name
            wanted = BATCH.fullmatch(name) or name in BINARY_NAMES + PICKLED_NAMES
            if wanted and member.isfile() and (file := archive.extractfile(member)):
                yield name, file.read()


def _records(path: Path, name: str, data: bytes) -> tuple[NDArray, NDArray]:
    label_bytes = 1 if "batch" in name else 2  # CIFAR-100 has a coarse label before the fine one
    if not data or len(data) % (label_bytes + PIXELS):
        raise InputError(f"{name} in {path} is not a whole number of CIFAR records\nDownload it again.")
    records = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + PIXELS)
    return records[:, label_bytes:], records[:, label_bytes - 1]


def _unpickled(path: Path, members: dict[str, bytes]) -> tuple[list[str], dict[str, tuple[NDArray, NDArray]]]:
    if not any(archive_hash(path) in builtin.archives for builtin in BUILTINS.values() if builtin.archives):
        raise InputError(
            f"{path} holds pickles, which could run code, and is not an official archive\n{ADVICE}"
        )
    loaded = {name: pickle.loads(data, encoding="latin1") for name, data in members.items()}
    fine = "fine_" if "meta" in loaded else ""
    batches = {
        name: (batch["data"], np.array(batch[f"{fine}labels"]))
        for name, batch in loaded.items()
        if BATCH.fullmatch(name)
    }
    return loaded["meta" if fine else "batches.meta"][f"{fine}label_names"], batches

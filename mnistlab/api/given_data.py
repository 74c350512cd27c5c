"""Saving data that exists only in memory as a file in ./runs, from which a replay can read it."""

import hashlib
import pickle
import random
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mnistlab.data.dataset import SPLITS
from mnistlab.data.progress import Progress, silent
from mnistlab.errors import InputError, unknown
from mnistlab.files import replacing
from mnistlab.records.folder import root
from mnistlab.training.components import generators_restored
from mnistlab.training.tensors import content_digest

FORMS = "Give (images, labels), a torch Dataset, or a dict of those with the keys train, validation and test"


def write_data(given: object, progress: Progress | None) -> str:
    """Gives the file's path. The same data is saved once."""
    arrays: dict[str, Any] = {}
    for split, part in _splits(given).items():
        arrays[f"x_{split}"], arrays[f"y_{split}"] = images, labels = _arrays(part, progress or silent)
        if not images.ndim or not labels.ndim or len(images) != len(labels):
            raise InputError(
                f"the {split} images have shape {list(images.shape)}, and their labels {list(labels.shape)}\n"
                "Give one label for each image"
            )
    (folder := root() / "data").mkdir(exist_ok=True)
    if not (path := folder / f"given-{content_digest(arrays)[:12]}.npz").is_file():
        with replacing(path) as draft, draft.open("wb") as file:
            np.savez(file, **arrays)
    return path.as_posix()


def _is_split(given: object) -> bool:
    return isinstance(given, Dataset) or (isinstance(given, tuple) and len(given) == 2)


def _splits(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        for name in given.keys() - SPLITS:
            raise unknown("split", str(name), SPLITS)
        return {name: given[name] for name in SPLITS if name in given}
    if isinstance(given, tuple | list) and len(given) == 2 and all(map(_is_split, given)):
        return {"train": given[0], "test": given[1]}  # as Keras loads it
    return {"train": given}


def _array(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        is_list = isinstance(values, list | tuple)
        array = np.stack([*map(_array, values)]) if is_list else np.asarray(values)
    except ValueError:
        raise InputError("the images or labels are missing, or differ in shape\nResize them to one") from None
    if array.dtype.hasobject and not all(isinstance(each, str) for each in array.flat):
        raise InputError(f"a {type(values).__name__} does not hold images or labels\n{FORMS}")
    return array.astype(str) if array.dtype.hasobject else array


def _arrays(part: Any, progress: Progress) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(part, tuple | list) and len(part) == 2:
        return _array(part[0]), _array(part[1])
    if isinstance(part, DataLoader):
        raise InputError("the dataset is a DataLoader\nGive its .dataset, and batch_size=N")
    if not (isinstance(part, Sized) and isinstance(part, Dataset) and not isinstance(part, IterableDataset)):
        raise InputError(f"the dataset is a {type(part).__name__}, without labels or a length\n{FORMS}")
    items = []
    with generators_restored():
        before = _generators()
        for number in range(len(part)):
            if not (isinstance(item := part[number], tuple | list) and len(item) == 2):
                raise InputError(f"the Dataset gives a {type(item).__name__}, not (image, label)\n{FORMS}")
            items.append((_array(item[0]).copy(), _array(item[1])))
            progress("reading the Dataset", number + 1, len(part))
            if number + 1 in (1, len(part)) and _generators() != before:
                raise InputError(
                    "the Dataset draws random numbers, and mnistlab reads each image once\n"
                    "Leave its random transforms out and use augment.crop, augment.flip and the like, "
                    "or keep your own loop with: mnistlab run"
                )
    return _array([image for image, _ in items]), _array([label for _, label in items])


def _generators() -> bytes:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    return hashlib.sha256(pickle.dumps(states)).digest()

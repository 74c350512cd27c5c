"""From a name or a path to a `Dataset`, through the cache.

Readers and the downloader are imported only on a miss, so that a cached dataset loads at once.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import closing
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mnistlab.data import cache, entry
from mnistlab.data.body import Body
from mnistlab.data.cache import stamp
from mnistlab.data.catalog import BUILTINS
from mnistlab.data.contents import Contents
from mnistlab.data.dataset import Dataset
from mnistlab.data.entry import Cached
from mnistlab.data.names import lookalikes
from mnistlab.data.progress import Progress
from mnistlab.data.reading import KEYS, Reading
from mnistlab.errors import InputError

if TYPE_CHECKING:
    from mnistlab.config.schema import Data

log = logging.getLogger(__name__)


def load_dataset(
    source: str, *, reread: bool = False, progress: Progress | None = None, **keys: Any
) -> Dataset:
    """Load a built-in dataset by its name, or a user's by its path.

    `keys` are the `dataset.` keys that say how to read it, such as `size=(32, 32)` or `label_column="dx"`.
    `reread` distrusts the cache: a path is read again, and a built-in is hashed again.
    """
    return load_entry(source, Reading.of(keys, progress), reread).dataset


def load_configured(
    data: Data, progress: Progress | None = None, reread: bool = False, **more: Any
) -> Dataset:
    """The dataset that a config's `dataset` section describes."""
    keys = data.model_dump(include=set(KEYS)) | more
    return load_dataset(data.source, reread=reread, progress=progress, **keys)


def image_names(data: Data, split: str) -> list[str]:
    """Each image's file. One that has none is named by its split and its number from 1."""
    found = load_entry(data.source, Reading.of(data.model_dump(include=set(KEYS))), reread=False)
    sizes = {name: len(each) for name, each in found.dataset.splits.items()}
    if len(found.image_files) != sum(sizes.values()):
        return [f"{split}#{number}" for number in range(1, sizes[split] + 1)]
    first = sum(list(sizes.values())[: list(sizes).index(split)])
    return found.image_files[first : first + sizes[split]]


def load_entry(source: str, reading: Reading, reread: bool) -> Cached:
    if source in BUILTINS:
        return _transformed(_builtin(source, reading.progress, reread), reading, reread)
    found = _from_path(_existing(source), reading, reread)
    if pair := lookalikes(found.dataset.classes):
        log.warning("%r and %r count as two classes in %s; if they are one, spell it one way", *pair, source)
    return found


def _cached(path: Path, usable: Callable[[Cached], bool], build: Callable[[], Cached]) -> Cached:
    if (found := entry.read(path)) and usable(found):
        return found
    del found  # Windows cannot replace a file that is mapped
    with cache.writing(path):
        if (found := entry.read(path)) and usable(found):  # another process built it while this one waited
            return found
        del found
        return build()


def _builtin(name: str, progress: Progress, reread: bool) -> Cached:
    path = cache.entry_path(name)

    def usable(found: Cached) -> bool:
        pinned = BUILTINS[name].digest in (None, found.dataset.digest)
        return pinned and (not reread or found.matches_digest())

    def build() -> Cached:
        from mnistlab.data.download.fetch import fetch

        return entry.write(path, name, fetch(name, path, progress), Reading(), {"source": name})

    return _cached(path, usable, build)


def _transformed(builtin: Cached, reading: Reading, reread: bool) -> Cached:
    original = builtin.dataset
    _, height, width, channels = original.train.images.shape
    changes = (
        reading.size_for([(height, width)]) or (height, width),
        reading.channels or channels,
        reading.test,
        reading.redrawing,
    )
    if changes == ((height, width), channels, None, None):
        return builtin
    path = cache.entry_path(original.name, original.digest, changes, reading.crops)
    contents = Contents.of(original.splits, original.classes)
    return _cached(
        path,
        usable=lambda found: not reread,
        build=lambda: entry.write(path, original.name, contents, reading, {"source": original.name}),
    )


def _from_path(source: Path, reading: Reading, reread: bool) -> Cached:
    name = source.name if source.is_dir() else source.stem
    path = cache.entry_path(name, str(source), reading, os.environ.get("DSDL_LIBRARY_PATH"))

    def usable(found: Cached) -> bool:
        if reread or (recorded := found.origin["stamp"]) is None:
            return False
        return recorded == stamp(found.origin["files"] + found.image_files)

    def build() -> Cached:
        from mnistlab.data.formats.detect import read

        began = time.time_ns()
        contents = read(source, reading)

        def origin(images: list[str]) -> dict[str, Any]:
            state = stamp(contents.sources + images, began)
            return {"source": str(source), "files": contents.sources, "images": images, "stamp": state}

        if isinstance(contents.parts[0].images, np.ndarray):
            return entry.write(path, name, contents, reading, origin([]))
        return _from_files(path, name, contents, reading, origin)

    return _cached(path, usable, build)


def _from_files(
    path: Path, name: str, contents: Contents, reading: Reading, origin: Callable[[list[str]], dict[str, Any]]
) -> Cached:
    from mnistlab.data.images.decode import codec_versions
    from mnistlab.data.images.files import Decoding, Surprise

    chosen = contents.final_splits(name, reading)
    labels = {split: contents.labels[rows] for split, rows in chosen.items()}
    every = [file for part in contents.parts for file in part.images]
    files = {split: [every[row] for row in rows.tolist()] for split, rows in chosen.items()}
    stamped = origin([file for some in files.values() for file in some if isinstance(file, str)])
    decoding = Decoding.plan(files, reading)
    while True:
        redrawn: list[bool] = []
        try:
            with closing(decoding.images(files, reading, redrawn)) as images:
                body = Body(labels, decoding.shape, images, decoding.pixel_range, redrawn, codec_versions())
                return entry.store(path, name, contents, body, stamped)
        except Surprise as surprise:
            decoding = surprise.decoding


def _existing(source: str) -> Path:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 - Path.expanduser raises for an unknown user
    if source and os.path.exists(path):  # noqa: PTH110 - Path.exists raises for an unreadable parent
        return path.resolve()
    nearest = get_close_matches(source.lower(), BUILTINS, n=1)
    advice = f"Did you mean '{nearest[0]}'?" if nearest else f"Check the path, or use: {', '.join(BUILTINS)}"
    raise InputError(f"unknown dataset '{source}': it is not a built-in name, a file or a folder\n{advice}")

"""Seeding every generator, and fixing the orders that a script leaves open. Its own later seed wins."""

import hashlib
import os
import random
import sys
from collections import Counter
from collections.abc import Iterator
from multiprocessing import current_process
from multiprocessing.process import BaseProcess
from operator import attrgetter
from pathlib import PurePath
from types import FrameType, ModuleType
from typing import Any, Self

from mnistlab.scripts.patching import Wrapper, run_after_import, wrap_function


def derive_seed(key: str, bits: int = 63) -> int:
    return int.from_bytes(hashlib.sha256(key.encode()).digest()[:8]) >> (64 - bits)


class Seeder:
    """Seeds the global generators, and those that are created without a seed, in this process."""

    def __init__(self, seed: int) -> None:
        self._seed, self._call_counts = seed, Counter[str]()
        wrap_function(random.Random, "seed", self._seed_python)
        random.seed = random._inst.seed
        wrap_function(BaseProcess, "_bootstrap", self._bootstrap_process)
        run_after_import("numpy.random", self._patch_numpy)
        run_after_import("torch", lambda torch: wrap_function(torch, "seed", self._seed_torch))
        self._seed_global_generators()

    def _seed_global_generators(self) -> None:
        random.seed(self._seed)
        run_after_import("numpy.random", lambda module: module.seed(self._seed))
        run_after_import("torch", lambda torch: torch.manual_seed(self._seed))

    def _draw_entropy(self, frame: FrameType) -> int:
        """Calls are counted for each module, so that what one library draws cannot shift another's."""
        module = str(frame.f_globals.get("__name__")).replace("__mp_main__", "__main__")
        self._call_counts[module] += 1
        get_worker_info = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", lambda: None)
        process = worker.seed if (worker := get_worker_info()) else current_process()._identity
        return derive_seed(f"{self._seed}/{module}/{process}/{self._call_counts[module]}")

    def _seed_python(self, seed: Wrapper, generator: random.Random, a: Any = None, version: int = 2) -> None:
        frame = sys._getframe(2)
        while frame.f_globals is vars(random) and frame.f_back:
            frame = frame.f_back
        names_files = frame.f_globals.get("__name__") == "tempfile"
        seed(generator, self._draw_entropy(frame) if a is None and not names_files else a, version)

    def _patch_numpy(self, module: ModuleType) -> None:
        wrap_function(module.bit_generator, "randbits", lambda *_: self._draw_entropy(sys._getframe(2)))

    def _seed_torch(self, _: Wrapper) -> int:
        return sys.modules["torch"].manual_seed(self._draw_entropy(sys._getframe(2))).initial_seed()

    def _bootstrap_process(self, bootstrap: Wrapper, process: Any, *args: Any, **kwargs: Any) -> Any:
        key = f"{self._seed}/{process._identity}"
        if "loky" in type(process).__module__:  # under `python`, joblib's workers draw independently
            self._seed = derive_seed(key, bits=32)
            self._seed_global_generators()
        random.seed(key)  # Python reseeds this generator in each process
        return bootstrap(process, *args, **kwargs)


def sort_directory_listings() -> None:
    wrap_function(os, "listdir", lambda listdir, *args, **kwargs: sorted(listdir(*args, **kwargs)))
    wrap_function(os, "scandir", lambda scandir, *args, **kwargs: SortedListing(scandir(*args, **kwargs)))


def hash_paths_relative_to(prefix: str) -> None:
    """Make the order of a set of `pathlib` paths that start with `prefix` independent of that prefix."""
    hash_absolute = PurePath.__hash__

    def hash_path(path: PurePath) -> int:
        text = os.path.normcase(str(path))
        return hash(text[len(prefix) :]) if text.startswith(prefix) else hash_absolute(path)

    prefix = os.path.normcase(prefix)
    PurePath.__hash__ = hash_path  # type: ignore[method-assign, assignment]


class SortedListing:
    """The iterator of `os.scandir`, in the order of the names."""

    def __init__(self, entries: Any) -> None:
        self._entries = iter(sorted(entries, key=attrgetter("name")))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())

"""The user's own modules: finding those that a config needs, and importing them afresh."""

import ast
import hashlib
import importlib
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from mnistlab import pretrained
from mnistlab.config.tree import targets
from mnistlab.errors import InputError

ALWAYS_THERE = {"mnistlab", "torch", "numpy", *sys.stdlib_module_names}  # every receipt has their versions
GIVEN = "given_model"  # the module that holds a model from memory. Its values are in GIVEN.NUMBER.pt
NAMED_OTHERWISE = {"PIL": "pillow", "sklearn": "scikit-learn", "yaml": "PyYAML"}


@dataclass(frozen=True)
class Sources:
    files: dict[str, bytes]  # by path below their root
    roots: list[Path]
    libraries: frozenset[str]  # the other top-level packages that they import

    @property
    def packages(self) -> frozenset[str]:
        return frozenset(re.split(r"[/.]", name)[0] for name in self.files)

    def distributions(self) -> dict[str, str]:
        """The version of each installed distribution that provides one of the libraries."""
        names, providers = set[str](), cache(metadata.packages_distributions)  # which reads every one
        for library in self.libraries:
            namesake = next(iter(metadata.distributions(name=NAMED_OTHERWISE.get(library, library))), None)
            names.update([namesake.name] if namesake else providers().get(library, ()))
        return {name: metadata.version(name) for name in sorted(names)}

    @property
    def hashes(self) -> dict[str, str]:
        return {name: checksum(content) for name, content in sorted(self.files.items())}

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    @contextmanager
    def importable(self) -> Iterator[None]:
        """What runs is what was hashed, even if an older version was imported before."""
        packages = self.packages

        def evict() -> dict[str, Any]:
            return {
                name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in packages
            }

        before = list(sys.path), sys.dont_write_bytecode, evict()
        sys.path[:0] = map(str, self.roots)
        sys.dont_write_bytecode |= bool(packages)  # cached bytecode misses an edit within the same second
        importlib.invalidate_caches()
        try:
            yield
        finally:
            evict()
            sys.path[:], sys.dont_write_bytecode = before[:2]
            sys.modules.update(before[2])


def checksum(source: bytes) -> str:
    """Line ends do not count in text. A .pt file is a zip file."""
    return hashlib.sha256(source if source[:4] == b"PK\3\4" else source.replace(b"\r\n", b"\n")).hexdigest()


def find_sources(config: dict[str, Any], roots: Sequence[Path]) -> Sources:
    """The modules of each `_target_` and all that they import, leaving out installed libraries."""
    installed = [Path(prefix) for prefix in (sys.prefix, sys.base_prefix)]
    on_path = [Path(entry).absolute() for entry in sys.path if "-packages" not in entry]
    places = [*roots, *(path for path in on_path if not any(map(path.is_relative_to, installed)))]
    waiting = [str(target) for target in targets(config)]
    waiting += ["timm"] * (pretrained.TARGET in waiting)
    if any(name.startswith("__main__.") for name in waiting):
        raise InputError("a _target_ in __main__ cannot be replayed\nMove it to a module of its own")
    installed_in = cache(_installed_in)
    files: dict[str, bytes] = {}
    used, imported = [], set()
    while waiting:
        parts = waiting.pop().split(".")
        if parts[0] in ALWAYS_THERE or not all(map(str.isidentifier, parts)):
            continue
        imported.add(parts[0])
        stems = ["/".join(parts[: depth + 1]) for depth in range(len(parts))]
        for name in [stem + ending for stem in stems for ending in ("/__init__.py", ".py")]:
            root = next((place for place in places if (place / name).is_file()), None)
            if root and name not in files and (root in roots or name not in installed_in(root)):
                files[name] = (root / name).read_bytes()
                used.append(root)
                waiting += _imports(name, files[name])
                values = root.glob(f"{GIVEN}.*.pt") if name == f"{GIVEN}.py" else ()
                files |= {each.name: each.read_bytes() for each in values}
    own = Sources(files, [place for place in dict.fromkeys(places) if place in used], frozenset())
    return replace(own, libraries=frozenset(imported - own.packages))


def of_script(files: dict[str, bytes], root: Path) -> Sources:
    """From the code that it ran."""
    imported = set()
    for name, content in files.items():
        with suppress(InputError):  # a file that it only read
            imported |= {each.partition(".")[0] for each in _imports(name, content)}
    imported |= {"PIL"} if imported & {"torchvision", "timm"} else set()  # which decodes and resizes for them
    own = {part.removesuffix(".py") for name in files for part in name.split("/")}
    return Sources(files, [root], frozenset((imported & sys.modules.keys()) - own - ALWAYS_THERE))


def _installed_in(folder: Path) -> set[str]:
    """What `pip install --target` has put there. A checkout's egg-info lists files too, but no installer."""
    found = [each for each in metadata.distributions(path=[str(folder)]) if each.read_text("INSTALLER")]
    return {file.as_posix() for each in found for file in each.files or ()}


def _imports(path: str, source: bytes) -> Iterator[str]:
    package = path.rpartition("/")[0].replace("/", ".")
    try:
        for node in ast.walk(ast.parse(source, path)):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module}.{alias.name}".removesuffix(".*") for alias in node.names)
    except (SyntaxError, ImportError, ValueError) as error:
        raise InputError(f"{path} cannot be imported: {error}") from None

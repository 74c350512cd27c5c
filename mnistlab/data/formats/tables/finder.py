"""From the cells of a table to image files.

A cell is only ever looked up among the files that were found in the dataset's folder, and never opened as
a path. So no table can reach outside that folder.
"""

import filecmp
import os
import re
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from mnistlab.data.images.walk import IMAGE_SUFFIXES, Folder
from mnistlab.data.names import normalised

SUFFIXES = {suffix[1:] for suffix in IMAGE_SUFFIXES}
SAMPLE_ROWS = 200
MOST_MATCHES = 10  # that are kept; more say no more than that a name is ambiguous

Matches = tuple[str, ...]


class FileIndex:
    """Finds files by their last names, in any letter case, with or without suffix and leading zeros."""

    def __init__(self, folders: Sequence[Folder]) -> None:
        self._folders = folders
        self._by_depth: dict[int, dict[str, Matches]] = {}

    def matches(self, cell: str, depth: int = 1) -> Matches:
        """The files that agree with `cell` in its last `depth` names, and in more if those are several."""
        if "\\" in cell or "./" in cell or "//" in cell:
            cell = re.sub(r"^(\./)+|/\.?(?=/)", "", cell.replace("\\", "/"))
        depth = min(depth, most := cell.count("/") + 1)
        found = self._index(depth).get(_tail(cell, depth), ())
        while len(found) > 1 and (depth := depth + 1) <= most:
            found = self._index(depth).get(_tail(cell, depth), found)
        if 1 < len(found) < MOST_MATCHES:
            name = cell.rpartition("/")[2]
            return tuple(file for file in found if name in (Path(file).name, Path(file).stem)) or found
        return found

    def count(self, cells: Iterable[str], depth: int = 1) -> int:
        return sum(bool(self.matches(cell, depth)) for cell in cells)

    def _index(self, depth: int) -> dict[str, Matches]:
        if (index := self._by_depth.get(depth)) is None:
            index = self._by_depth[depth] = {}
            for file in chain.from_iterable(folder.all_images() for folder in self._folders):
                tail = _tail(file.replace(os.sep, "/"), depth)
                index[tail] = (*index[tail][: MOST_MATCHES - 1], file) if tail in index else (file,)
        return index


class Finder:
    """Where a table's rows are looked up: near the table, in their split's folders, or anywhere."""

    def __init__(self, root: Folder, by_split: dict[str, list[Folder]]) -> None:
        self.anywhere, self._root = FileIndex([root]), root
        self._by_split = {split: FileIndex(folders) for split, folders in by_split.items()}
        self._training = tuple(f"{folder.path}{os.sep}" for folder in by_split.get("train", ()))

    def matches(self, table: Path, cells: Sequence[str], split: str | None) -> list[Matches]:
        some, own = sample(cells), self._root.folder_at(table.parent)
        nearer = [FileIndex([own])] if own and own is not self._root else []
        nearer += [self._by_split[split]] if split in self._by_split else []
        index = next((each for each in nearer if 2 * each.count(some) > len(some)), self.anywhere)
        has_folders = any("/" in cell or "\\" in cell for cell in some)
        depth = 2 if has_folders and 2 * index.count(some, 2) > index.count(some) else 1
        found = [index.matches(cell, depth) for cell in cells]
        return [self._narrowed(files) if len(files) > 1 else files for files in found]

    def _narrowed(self, files: Matches) -> Matches:
        """Where ids start again in each split, a table that names none means training's. Copies are one."""
        files = tuple(file for file in files if file.startswith(self._training)) or files
        copies = len(files) < MOST_MATCHES and all(filecmp.cmp(files[0], f, shallow=False) for f in files[1:])
        return files[:1] if copies else files


def sample(cells: Sequence[str]) -> list[str]:
    """The first few, since a partial download has those, and more from all over."""
    first = SAMPLE_ROWS // 4
    return [*cells[:first], *cells[first :: max(1, len(cells) // SAMPLE_ROWS)]]


def _tail(path: str, depth: int) -> str:
    folder, _, name = path.rpartition("/")
    stem, _, suffix = name.rpartition(".")
    if stem and (suffix.lower() in SUFFIXES or (suffix == "0" and stem.isdigit())):  # 17 may be saved as 17.0
        name = stem
    if name.isdigit():
        name = name.lstrip("0") or "0"
    if depth > 1:
        name = "/".join([*folder.rsplit("/", depth - 1)[1 - depth :], name])
    return name.lower() if name.isascii() else normalised(name).casefold()

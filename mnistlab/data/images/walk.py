"""Finding the image files under a folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mnistlab.data.images.decode import looks_like_image
from mnistlab.data.names import natural_order
from mnistlab.errors import InputError

# Formats that cannot be read are here too, so that such files are reported instead of skipped.
IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".pgm", ".ppm", ".pbm"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".tga", ".dcm", ".dng", ".cr2", ".nef"),
)
CLUTTER = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "mlruns",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)
CONTACT_SHEET = "-contact-sheet.png"


@dataclass(frozen=True, eq=False)
class Folder:
    """A folder's own images, and those of its subfolders that hold any, in natural order."""

    path: Path
    images: list[str]
    folders: list[Folder]

    @property
    def has_images(self) -> bool:
        return bool(self.images or self.folders)

    @property
    def count(self) -> int:
        return len(self.images) + sum(folder.count for folder in self.folders)

    def folder_at(self, path: Path) -> Folder | None:
        inner = (folder.folder_at(path) for folder in self.folders if path.is_relative_to(folder.path))
        return self if path == self.path else next(inner, None)

    def all_images(self) -> Iterator[str]:
        yield from self.images
        for folder in self.folders:
            yield from folder.all_images()


class Tree(NamedTuple):
    root: Folder
    others: list[str]  # the files that are not images
    visited: list[str]  # every folder that was listed


def scan(path: Path) -> Tree:
    others: list[str] = []
    visited: list[str] = []
    return Tree(_scan(path, others, visited, ()), others, visited)


def _scan(path: Path, others: list[str], visited: list[str], ancestors: tuple[Path, ...]) -> Folder:
    if (real := path.resolve()) in ancestors:
        raise InputError(f"{path} is a link to a folder that contains it\nRemove the link.")
    visited.append(str(path))
    images, folders = [], []
    for item in sorted(os.scandir(path), key=lambda item: natural_order(item.name)):
        if _is_clutter(item):
            continue
        if item.is_dir():
            if (folder := _scan(Path(item), others, visited, (*ancestors, real))).has_images:
                folders.append(folder)
        elif item.name.lower().endswith(IMAGE_SUFFIXES) or (item.is_file() and looks_like_image(item.path)):
            images.append(item.path)
        elif item.is_file():
            others.append(item.path)
    return Folder(path, images, folders)


def _is_clutter(item: os.DirEntry[str]) -> bool:
    """What other programs leave behind, and what mnistlab does."""
    if item.name.startswith(".") or item.name in CLUTTER or item.name.endswith(CONTACT_SHEET):
        return True
    return item.name == "runs" and Path(item, ".gitignore").exists()

"""Which of a dataset's folders are splits, and which lie beside them."""

from dataclasses import replace
from typing import NamedTuple

from mnistlab.data.formats.folders import classes
from mnistlab.data.formats.tables.finder import Finder
from mnistlab.data.images.walk import Folder
from mnistlab.data.names import split_of, words_in
from mnistlab.errors import InputError


class Area(NamedTuple):
    """Images that are labelled in one way. Those of no split are used only if a table lists them."""

    split: str | None
    folder: Folder


def areas_in(root: Folder) -> list[Area]:
    """The training set's come first. Without a folder of its own, it is all that no other split takes."""
    root = classes.unwrapped(root)
    aside = [folder for folder in root.folders if classes.is_unlabelled_folder(folder.path.name)]
    named = [folder for folder in root.folders if split_of(folder.path.name)]
    taken = {*aside, *named}
    if others := [f for f in root.folders if f not in taken and not classes.is_no_class(f.path.name)]:
        named = [folder for folder in named if not _is_class(folder, others, named)]
    areas = [Area(split_of(folder.path.name), folder) for folder in named]
    _refuse_rivals(areas)

    taken = {*aside, *named}
    rest = replace(root, folders=[folder for folder in root.folders if folder not in taken])
    if any(area.split == "train" for area in areas):
        aside += [*rest.folders, replace(rest, folders=[])]
    else:
        areas.append(Area("train", rest))
    areas.sort(key=lambda area: area.split != "train")
    return [area for area in (*areas, *(Area(None, folder) for folder in aside)) if area.folder.has_images]


def finder_for(root: Folder) -> Finder:
    by_split: dict[str, list[Folder]] = {}
    for folder in classes.unwrapped(root).folders:
        if split := split_of(folder.path.name):
            by_split.setdefault(split, []).append(folder)
    return Finder(root, by_split)


def _is_class(folder: Folder, others: list[Folder], named: list[Folder]) -> bool:
    """Whether a folder whose name speaks of a split is one more class beside `others`."""
    name = folder.path.name
    if not folder.images or any(split_of(each.path.name) == "train" and not each.images for each in named):
        return False
    if name.lower() == "train":
        return len(others) > 1 or len(named) == 1
    if not classes.is_split_folder(name) or classes.is_also_a_class(name, [f.path.name for f in others]):
        return True
    return len(others) == len(named) == 1 and bool(others[0].images)  # or else one class would be left


def _refuse_rivals(areas: list[Area]) -> None:
    """Numbered folders are parts of one split. Two with other names and classes of their own are not."""

    def unnumbered(folder: Folder) -> list[str]:
        return [word for word in words_in(folder.path.name) if not word.isdigit()]

    seen: dict[str | None, Folder] = {}
    for split, folder in areas:
        if classes.is_pool(classes.unwrapped(folder)):
            continue
        if unnumbered(first := seen.setdefault(split, folder)) != unnumbered(folder):
            raise InputError(
                f"{first.path} and {folder.path} are both named as the {split} split\n"
                "Move or rename one of them."
            )

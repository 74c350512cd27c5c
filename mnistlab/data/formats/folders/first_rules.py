"""Image folders as mnistlab 0.1 and 0.2 read them, for the runs that those stored. It must not change."""

from mnistlab.data.images.walk import Folder
from mnistlab.data.names import normalised, split_named_in


def read(root: Folder) -> dict[str, dict[str, str]] | None:
    """Each split's files with their classes, or None for a layout that those releases refused."""
    while not root.images and len(root.folders) == 1 and not root.folders[0].images:
        root = root.folders[0]
    named = [folder for folder in root.folders if split_named_in(folder.path.name)]
    has_others = len(named) < len(root.folders)
    if not named or (has_others and all(folder.images for folder in named)):
        splits = {"train": root}
    elif has_others:
        return None
    else:
        splits = {str(split_named_in(folder.path.name)): folder for folder in named}
    labels = {}
    for split, parent in splits.items():
        while _holds_only_its_namesake(parent):
            parent = parent.folders[0]
        if parent.images:
            return None
        labels[split] = {file: normalised(f.path.name) for f in parent.folders for file in f.all_images()}
    return labels


def _holds_only_its_namesake(folder: Folder) -> bool:
    names = [inner.path.name for inner in folder.folders]
    return not folder.images and names == [folder.path.name] and not folder.folders[0].images

"""Classes from the names of folders, or of files."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from mnistlab.data.images.walk import Folder
from mnistlab.data.names import normalised, some_of, split_of, words_in
from mnistlab.errors import InputError

# Words that say what a folder is for, and not what its images show.
CONTAINERS = {"image", "images", "img", "imgs", "jpeg", "data", "dataset", "datasets", "all"}
ASIDES = {"examples", "assets", "figures", "annotations"}
UNLABELLED = {"unlabelled", "unlabeled", "unsupervised", "predict", "pred", "prediction", "predictions"}
SHARDS = {
    "part",
    "shard",
    "batch",
    "chunk",
    "fold",
    "folder",
    "split",
    "set",
    "archive",
    "vol",
    "volume",
    "disk",
    *CONTAINERS,
}
CAMERAS = {"img", "image", "dsc", "dscn", "dscf", "pxl", "photo", "pic", "frame", "screenshot", "scan", "p"}

# Where a label may stand in a file's name: `golden_retriever_12`, `cat.a3f9` or `3_0017`, and `0017_cat`.
NAME_PATTERNS = [
    re.compile(p) for p in (r"(\D+?)[\s._(-]*\d", r"([^\s._-]+)[\s._-]+.", r".*\d[\s._-]+(\D+)$")
]
NAMED_SHARE = 0.9  # of the files that a pattern must label
LEAST_MEAN_CLASS = 3

LAYOUT = (
    "Put each class's images in a folder of its own, start each file's name with its class, "
    "or add a table with the columns file_name and label."
)
INSIST = "If these folders are the classes, set dataset.labels=folders."


def is_split_folder(name: str) -> bool:
    """`test`, `test1` and `val_images` are. `test tube` is not."""
    words = [word for word in words_in(name) if not word.isdigit()]
    return bool(split_of(name)) and all(
        split_of(w) or w in {*CONTAINERS, "set", "public", "private"} for w in words
    )


def is_also_a_class(name: str, siblings: Sequence[str]) -> bool:
    """A train is a vehicle too, and valid the opposite of invalid."""
    return name.lower() == "train" or (name.lower() == "valid" and "invalid" in map(str.lower, siblings))


def is_unlabelled_folder(name: str) -> bool:
    words = {word for word in words_in(name) if not word.isdigit()}
    return bool(words & UNLABELLED) and words <= {*UNLABELLED, *CONTAINERS, "set", "to", "seg"}


def is_no_class(name: str) -> bool:
    """A name such as `images`, `Examples` or `scans_part_2`."""
    words = words_in(name)
    numbered = len(words) > 1 and words[-1].isdigit() and words[-2] in SHARDS
    return numbered or (bool(words) and set(words) <= CONTAINERS | ASIDES)


def unwrapped(folder: Folder, classes: Collection[str] = ()) -> Folder:
    """Below the extra levels that unpacking an archive leaves, or that a loader's layout needs."""
    while not folder.images and len(folder.folders) == 1:
        inner, name = folder.folders[0], folder.folders[0].path.name
        wraps = name in (folder.path.name, "unknown") or is_no_class(name) or is_unlabelled_folder(name)
        if normalised(name) in classes or (inner.images and not wraps and not is_split_folder(name)):
            break
        folder = inner
    return folder


def is_pool(folder: Folder) -> bool:
    """Whether its images lie together, in no folders that could be classes."""
    return all(is_no_class(inner.path.name) and is_pool(inner) for inner in folder.folders)


def objection(parent: Folder, insisted: bool, training: bool) -> InputError | None:
    """Why the folders in `parent` cannot be taken for classes."""
    names = [folder.path.name for folder in parent.folders]
    nested = [folder for folder in parent.folders if _is_parent(unwrapped(folder))]
    deeper = max(nested, key=lambda folder: folder.count, default=None)
    give = f"If the dataset is {unwrapped(deeper).path}, give that path. " if deeper else ""
    if parent.images:
        more = f" and {len(parent.images) - 1:,} more are" if len(parent.images) > 1 else " is"
        advice = give or ("Move such images into a class folder, or away." if names else LAYOUT)
        return InputError(f"{parent.images[0]}{more} in no class folder\n{advice.strip()}")
    if training and len(names) == 1:
        return InputError(
            f"{parent.path} holds only {names[0]}/, and there must be at least two classes\n{LAYOUT}"
        )
    if insisted:
        return None
    odd = [n for n in names if is_no_class(n) or (is_split_folder(n) and not is_also_a_class(n, names))]
    if deeper and (odd or _hold_the_classes(nested, parent)):
        below = some_of([inner.path.name for inner in unwrapped(deeper).folders], 5)
        return InputError(
            f"the folders in {parent.path} ({some_of(names, 5)}) may not be the classes: "
            f"{deeper.path.name} holds {below}\n{give}{INSIST}"
        )
    if odd:
        return InputError(
            f"the folders in {parent.path} do not look like classes: {some_of(odd, 5)}\n{LAYOUT} {INSIST}"
        )
    return None


def _is_parent(folder: Folder) -> bool:
    """Of classes or splits, perhaps: most of its images lie in several folders."""
    return len(folder.folders) > 1 and folder.count > 2 * len(folder.images)


def _hold_the_classes(nested: list[Folder], parent: Folder) -> bool:
    """A class may have subfolders. But not the same as another's, nor splits, nor most of all the images."""
    inside = Counter(inner.path.name for folder in nested for inner in unwrapped(folder).folders)
    share = 0.9 if len(nested) == len(parent.folders) else 0.5
    dominant = max(folder.count for folder in nested) >= share * parent.count
    return dominant or any(count > 1 or is_split_folder(name) for name, count in inside.items())


def by_folder(parent: Folder) -> dict[str, str]:
    """Each file's class."""
    seen: set[str] = set()
    labels: dict[str, str] = {}
    for folder in parent.folders:
        if (name := normalised(folder.path.name)) in seen:
            raise InputError(f"{folder.path} exists in two Unicode spellings\nMerge the two folders.")
        seen.add(name)
        labels |= dict.fromkeys(folder.all_images(), name)
    return labels


def by_name(files: Sequence[str], trained: Collection[str], insisted: bool) -> dict[str, str]:
    """The class in each file's name, if names have one: one of `trained`, or else one that many share."""
    stems = [normalised(Path(file).stem) for file in files]
    for pattern in NAME_PATTERNS:
        labels = [(match := pattern.match(stem)) and match[1] for stem in stems]
        counts = Counter(label for label in labels if label)
        classes = {name for name, count in counts.items() if name in trained or (count > 1 and not trained)}
        labelled = sum(counts[name] for name in classes)
        if labelled >= NAMED_SHARE * len(files) and (
            trained or _look_like_classes(classes, labelled, insisted)
        ):
            return {
                file: label for file, label in zip(files, labels, strict=True) if label and label in classes
            }
    return {}


def _look_like_classes(names: set[str], files: int, insisted: bool) -> bool:
    """Not what cameras call their pictures, nor dates or the numbers of patients."""
    if len(names) < 2 or insisted:
        return len(names) >= 2
    plain = [name.lower() for name in names]
    if any(name[0].isdigit() for name in plain):
        counted = any({*plain} == {*map(str, range(low, low + len(names)))} for low in (0, 1))
        return counted and files >= LEAST_MEAN_CLASS * len(names)
    odd = any(name in CAMERAS or is_no_class(name) or re.search(r"\d", name) for name in plain)
    return not odd and not all(map(split_of, plain)) and files >= LEAST_MEAN_CLASS * len(names)

"""Telling what a path holds when mnistlab cannot read it."""

from collections import Counter
from pathlib import Path

from mnistlab.data.formats.folders.classes import LAYOUT
from mnistlab.data.images.walk import Tree
from mnistlab.errors import InputError

UNREAD = {
    **dict.fromkeys([".mat"], "MATLAB"),
    **dict.fromkeys([".h5", ".hdf5"], "HDF5"),
    **dict.fromkeys([".tfrec", ".tfrecord", ".tfrecords"], "TFRecord"),
    **dict.fromkeys([".p", ".pkl", ".pickle", ".pt", ".pth"], "pickle"),
    **dict.fromkeys([".zip", ".7z", ".rar", ".xz"], "archive"),
    **dict.fromkeys([".xls", ".xlsx", ".ods"], "spreadsheet"),
    **dict.fromkeys([".arrow"], "Arrow"),
    **dict.fromkeys([".nii"], "NIfTI"),
}
ANNOTATIONS = {".xml": "Pascal VOC", ".txt": "YOLO", ".json": "LabelMe"}
CONVERT = "Unpack archives; save tables as CSV, and arrays with numpy.savez(path, x_train=..., y_train=...)."

COCO_KEYS = (b'"annotations"', b'"categories"', b'"licenses"', b'"info"')


def unknown_file(path: Path) -> InputError:
    kind = f" ({UNREAD[path.suffix.lower()]})" if path.suffix.lower() in UNREAD else ""
    return InputError(
        f"{path}{kind} is not in a format that mnistlab reads\n"
        f"Give a folder of images or IDX files, or an .npz, .csv, .parquet or DSDL .yaml file. {CONVERT}"
    )


def with_findings(refusal: InputError, tree: Tree, readable: tuple[str, ...]) -> InputError:
    """`refusal`, with what the folder holds besides images. Files with a `readable` suffix are offered."""
    cause, _, advice = str(refusal).rpartition("\n")
    others = [*map(Path, tree.others)]
    counts = Counter(file.suffix.lower() for file in others)
    if found := _detection_sets(tree, others):
        advice = f"mnistlab classifies whole images, and needs one label for each. {LAYOUT}"
    elif unread := [f"{n:,} {suffix} ({UNREAD[suffix]})" for suffix, n in counts.items() if suffix in UNREAD]:
        found = [f"files that mnistlab does not read: {', '.join(unread)}"]
        advice = f"{advice} {CONVERT}" if tree.root.has_images else CONVERT
    elif not tree.root.has_images and (files := [f for f in tree.others if f.lower().endswith(readable)]):
        advice = f"To read a file in it, give its path: {files[0]}"
    elif others and "\n" not in cause:
        rest = [f"{n:,} {suffix or 'without a suffix'}" for suffix, n in counts.most_common(5)]
        found = [f"other files: {', '.join(rest)}"]
    return InputError(
        "\n".join([cause, *(f"  {tree.root.path.name} holds {text}" for text in found), advice])
    )


def _detection_sets(tree: Tree, others: list[Path]) -> list[str]:
    stems = {Path(file).stem for file in tree.root.all_images()}
    paired = Counter(file.suffix.lower() for file in others if file.stem in stems)
    found = [
        f"a {suffix} file for each image, as a {name} detection set does"
        for suffix, name in ANNOTATIONS.items()
        if 2 * paired[suffix] > len(stems)
    ]
    coco = next((file for file in others if file.suffix.lower() == ".json" and _is_coco(file)), None)
    return found + ([f"{coco.name}, the annotations of a COCO detection set"] if coco else [])


def _is_coco(file: Path) -> bool:
    with file.open("rb") as opened:
        start = opened.read(1 << 16)
    return b'"images"' in start and any(key in start for key in COCO_KEYS)

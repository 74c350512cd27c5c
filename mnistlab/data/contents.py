"""What a reader finds, and the one way from there to classes and splits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mnistlab.data import limits
from mnistlab.data.dataset import SPLITS, Integers, Note, Split, stratified_split
from mnistlab.data.names import natural_order, normalised, some_of
from mnistlab.data.reading import Reading
from mnistlab.errors import InputError

if TYPE_CHECKING:
    from mnistlab.data.images.decode import ImageFile

LARGEST_INDEX_LABEL = 999
TEST_SHARE = 1 / 8
SPLIT_SEED = 0
NO_LABEL = -1  # also how hubs and contests hide the labels of a test split

Label = int | str | None


class Part(NamedTuple):
    """Images that were found together, in their order."""

    source: str
    images: NDArray | Sequence[ImageFile]  # [N, H, W, C] of any numeric type, or files to decode
    labels: Sequence[Label] | None
    split: str | Sequence[str] = "train"  # of all the images, or of each


@dataclass(frozen=True)
class Contents:
    """A source as it was read. Its rows are counted through one part after another."""

    parts: Sequence[Part]
    labels: Integers
    splits: dict[str, Integers]  # the rows of each split that the source has
    classes: tuple[str, ...]
    sources: list[str] = field(default_factory=list)  # files and folders whose change makes it stale
    notes: list[Note] = field(default_factory=list)

    @classmethod
    def of(cls, splits: dict[str, Split], classes: Sequence[str]) -> Self:
        parts = [Part(name, split.images, None, name) for name, split in splits.items()]
        labels = np.concatenate([split.labels for split in splits.values()])
        return cls(parts, labels, _split_rows(parts, labels), tuple(classes))

    def final_splits(self, name: str, reading: Reading) -> dict[str, Integers]:
        """The rows of the splits that a run gets."""
        splits = {"train": np.concatenate(list(self.splits.values()))} if reading.test == 0 else self.splits
        self._check(name, splits, reading)
        if len(splits) > 1 and reading.test:
            raise InputError(f"{name} has a split of its own to test on\nLeave out dataset.test.")
        if "test" in splits or reading.test == 0:
            return splits
        if "validation" in splits:  # as in ImageNet's layout, where `val` is what results are reported on
            return {"train": splits["train"], "test": splits["validation"]}
        rows = splits["train"]
        kept, held = stratified_split(self.labels[rows], reading.test or TEST_SHARE, SPLIT_SEED)
        if not len(held):
            raise InputError(
                f"{name} has one image a class, which leaves none to test on\n"
                "Add more images, or hold none out: dataset.test=0 (--split all for `evaluate`)."
            )
        return {"train": rows[kept], "test": rows[held]}

    def _check(self, name: str, splits: dict[str, Integers], reading: Reading) -> None:
        """Refuse what no model could be trained or scored on."""
        if "train" not in splits:
            raise InputError(
                f"{name} has no training split, only: {', '.join(splits)}\n"
                "Add one with 'train' in its name, or take all as one: "
                "dataset.test=0 (--split all for `evaluate`)."
            )
        present = {
            split: [self.classes[label] for label in np.unique(self.labels[rows])]
            for split, rows in splits.items()
        }
        if len(trained := present["train"]) < 2:
            raise InputError(
                f"every training image of {name} has the class '{trained[0]}'\n"
                "A classifier needs at least two classes: check the labels."
            )
        for split, own in present.items():
            if set(own).isdisjoint(trained) and not reading.first_rules:
                raise InputError(
                    f"no class of the {split} split of {name} is trained on\n"
                    f"  train: {some_of(trained, 10)}\n  {split}: {some_of(own, 10)}\n"
                    "Name each class the same in every split."
                )


def labelled(
    source: object, parts: Sequence[Part], reading: Reading, classes: Sequence[str] | None = None
) -> Contents:
    """One class map for all the parts. If the source names its `classes`, the labels are their indices."""
    notes = [
        Note.left_out(len(part.images), "image", "no label", [Path(part.source).name])
        for part in parts
        if part.labels is None
    ]
    parts = [part for part in parts if part.labels is not None]
    values: list[Label] = []
    for part in parts:
        assert part.labels is not None
        if len(part.images) != len(part.labels):
            raise InputError(
                f"{source} has {len(part.images):,} {part.split} images but {len(part.labels):,} labels\n"
                "Give each image one label."
            )
        values += part.labels
    if not (distinct := set(values) - {None}):
        raise InputError(f"{source} has no labels\nTrain on labelled images. `mnistlab predict` takes these.")
    if classes is None:
        classes = _classes(distinct, reading)
        places = {name: place for place, name in enumerate(classes)}
        index = {label: places[normalised(str(label))] for label in distinct}
        values = [index.get(label) for label in values]
    limits.check_counts(source, len(values), len(classes))
    labels = np.array([NO_LABEL if label is None else label for label in values], np.int64)
    return Contents(parts, labels, _split_rows(parts, labels), tuple(classes), notes=notes)


def _classes(distinct: set[Label], reading: Reading) -> list[str]:
    """Small whole numbers count the classes. Other labels are names, and are sorted."""
    numbers = sorted(label for label in distinct if isinstance(label, int))
    if len(numbers) < len(distinct):
        return sorted({normalised(str(label)) for label in distinct}, key=natural_order)
    if numbers[0] >= 0 and numbers[-1] <= LARGEST_INDEX_LABEL:
        return [*map(str, range(0 if reading.first_rules else numbers[0], numbers[-1] + 1))]
    return [*map(str, numbers)]


def _split_rows(parts: Iterable[Part], labels: Integers) -> dict[str, Integers]:
    places = np.concatenate(
        [
            np.full(len(part.images), SPLITS.index(part.split), np.int8)
            if isinstance(part.split, str)
            else np.fromiter(map(SPLITS.index, part.split), np.int8)
            for part in parts
        ]
    )
    rows = {name: np.flatnonzero((places == n) & (labels != NO_LABEL)) for n, name in enumerate(SPLITS)}
    return {name: some for name, some in rows.items() if len(some)}

"""Everything besides its source that decides how a dataset is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from mnistlab.data import limits
from mnistlab.data.dataset import PixelRange, Size
from mnistlab.data.progress import Progress, silent
from mnistlab.errors import InputError

if TYPE_CHECKING:
    from mnistlab.data.images.drawings import Redrawing

RULES = 2  # raise it when a source that could be read would give other pixels, classes or splits


@dataclass(frozen=True)
class Reading:
    """The `dataset.` keys of the same names. Its repr is part of a cache entry's key."""

    size: Size | None = None
    channels: int | None = None
    image_root: str | None = None
    test: float | None = None
    labels: Literal["folders", "names", "tables"] | None = None
    image_column: str | None = None
    label_column: str | None = None
    encoding: str | None = None
    channel_order: Literal["first", "last"] | None = None
    transposed: bool | None = None
    pixel_range: PixelRange | None = None
    fit: Literal["stretch", "crop", "shrink"] | None = None
    rules: int = RULES
    redrawing: Redrawing | None = None  # for data that a trained model is to be scored on
    progress: Progress = field(default=silent, repr=False)

    @classmethod
    def of(cls, keys: Mapping[str, Any], progress: Progress | None = None) -> Self:
        """In one spelling, so that the same request finds the same cache entry."""
        plain: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in keys.items()
        }
        if root := plain.get("image_root"):
            plain["image_root"] = str(Path(root).expanduser().resolve())
        return cls(**plain, progress=progress or silent)

    def __post_init__(self) -> None:
        if self.channels not in (None, 1, 3):
            raise InputError(f"dataset.channels is {self.channels}\nUse 1 for grey or 3 for RGB.")
        if self.size:
            height, width = self.size
            if min(height, width) < 1:
                raise InputError(f"dataset.size is {height}x{width}\nEach side needs at least 1 pixel.")
            limits.check_training_size(height, width)
        if self.pixel_range and not self.pixel_range[0] < self.pixel_range[1]:
            raise InputError(
                f"dataset.pixel_range is {[*self.pixel_range]}\nGive [BLACK,WHITE], the lower first."
            )
        if self.rules > RULES:
            raise InputError(
                f"dataset.rules is {self.rules}, and this mnistlab knows up to {RULES}\nUpgrade mnistlab."
            )

    @property
    def crops(self) -> bool:
        return self.fit in ("crop", "shrink")

    def size_for(self, shapes: Sequence[Sequence[int]]) -> Size | None:
        """With `shrink`, it is no larger than the largest of those images can fill."""
        if not (self.size and shapes and self.fit == "shrink"):
            return self.size
        height, width = self.size
        share = min(1, max(min(shape[0] / height, shape[1] / width) for shape in shapes))
        return max(1, round(height * share)), max(1, round(width * share))

    @property
    def first_rules(self) -> bool:
        """Runs of 0.1 and 0.2 replay by these, faults included. docs/formats.md lists what differs."""
        return self.rules == 1

    @property
    def text_encoding(self) -> str | None:
        return self.encoding or ("cp1252" if self.first_rules else None)


KEYS = [each.name for each in fields(Reading) if each.name not in ("redrawing", "progress")]

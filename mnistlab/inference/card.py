"""What an exported file says about itself, in its ONNX metadata."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from mnistlab.data import limits
from mnistlab.data.dataset import PixelRange, Size
from mnistlab.data.images.drawings import Style
from mnistlab.errors import InputError
from mnistlab.files import require_format

FORMAT = 3
INPUT, OUTPUT = "images", "logits"
PLAIN_TEXT = ("run_id", "fingerprint", "weights", "precision")  # the other values are JSON
MOST_IN_BATCH = 256
BATCH_PIXELS = 1 << 19  # keeps the activations of large images in bounds


@dataclass(frozen=True)
class Card:
    run_id: str
    fingerprint: str
    weights: str  # final or best
    precision: str  # float32 or int8
    classes: list[str]
    image_shape: list[int]  # height, width and channels of the dataset
    input_size: list[int]  # what the graph takes; images go through image_shape first
    mean: list[float]  # with std, already applied in the graph
    std: list[float]
    drawing_style: Style | None
    pixel_range: PixelRange | None = None  # what deep pixels are scaled by
    crop: bool = False  # whether images are cropped to the proportions of image_shape, and not stretched

    @property
    def size(self) -> Size:
        return self.input_size[0], self.input_size[1]

    @property
    def batch_size(self) -> int:
        return max(1, min(MOST_IN_BATCH, BATCH_PIXELS // (self.size[0] * self.size[1])))

    def metadata(self) -> dict[str, str]:
        # A reader of format 2 would stretch, and is right to unless there is a crop.
        values = {"format": FORMAT if self.crop else 2, **asdict(self)}
        return {key: str(value) if key in PLAIN_TEXT else json.dumps(value) for key, value in values.items()}

    @classmethod
    def read(cls, metadata: dict[str, str], path: object) -> Self:
        try:
            require_format({"format": int(metadata["format"])}, FORMAT, path)
            values: dict[str, Any] = {
                f.name: metadata[f.name] if f.name in PLAIN_TEXT else json.loads(metadata[f.name])
                for f in fields(cls)
                if f.name in metadata
            }
            style = values.pop("drawing_style")
            card = cls(**values, drawing_style=Style(**style) if style else None)
            for size in (card.image_shape[:2], card.input_size):
                limits.check_training_size(*size)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{path} lacks the class names and sizes that `mnistlab export` writes\n"
                "Export it again, or run it with mnistlab.Runner, which takes any ONNX model"
            ) from error
        return card

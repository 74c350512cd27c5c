"""Making a photo of a drawing look like training images that are marks on a plain backdrop."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

from mnistlab.data.dataset import Images, Size
from mnistlab.data.images.ink import cropped, find_marks, rims, stroke_width
from mnistlab.data.pixels import resize, to_channels
from mnistlab.errors import InputError, unknown

Redraw = Literal["auto", "always", "never"]

PLAIN_WITHIN = 24  # grey levels from black or white...
PLAIN_SHARE = 0.99  # ...for the rim of this share of the training images
FOREIGN_BEYOND = 48  # grey levels from the backdrop
FAINTER, SMALLER = 2 / 3, 3 / 4  # than any training image
FURTHER, LEEWAY = 1.5, 0.05  # times as far off centre as any training image, plus this share of the frame


@dataclass(frozen=True)
class Style:
    """How the training images are drawn."""

    backdrop: int  # 0 or 255
    extent: float  # the drawing's longer side, as a share of the frame
    stroke: float  # the width of its lines, as a share of that side
    coverage: float  # the largest share of an image that is not backdrop
    faintest: float = 0  # the least that an image's strongest pixel differs from the backdrop, in grey levels
    smallest: float = 0  # the least extent
    offset: float = 1  # the furthest that a drawing's centre lies from the frame's, as a share of the frame

    @classmethod
    def of(cls, images: Images) -> Style | None:
        """None unless the images are colourless marks on plain black or plain white."""
        if (images != images[..., :1]).any():
            return None
        for backdrop in (0, 255):
            inks = _distances(images[..., 0], backdrop)
            if np.mean(_rim_levels(inks) <= PLAIN_WITHIN) >= PLAIN_SHARE and inks.any():
                inks = inks[inks.any(axis=(1, 2))]
                marks = [cropped(ink / ink.max()) for ink in inks]
                return cls(
                    backdrop,
                    extent=float(np.median([max(np.divide(ink.shape, inks.shape[1:])) for ink in marks])),
                    stroke=float(np.median([stroke_width(ink) / max(ink.shape) for ink in marks])),
                    coverage=float(_coverages(inks).max()),
                    faintest=float(inks.max(axis=(1, 2)).min()),
                    smallest=float(_extents(inks).min()),
                    offset=float(_offsets(inks).max()),
                )
        return None

    def foreign(self, images: Images) -> NDArray[np.bool_]:
        """Which images have another backdrop, or marks that are far too faint, small or off centre."""
        inks = _distances(to_channels(images, 1)[..., 0], self.backdrop)
        return (
            (_rim_levels(inks) > FOREIGN_BEYOND)
            | (_coverages(inks) > (1 + self.coverage) / 2)
            | (inks.max(axis=(1, 2)) < FAINTER * self.faintest)  # as a thin line is, once shrunk
            | (_extents(inks) < SMALLER * self.smallest)
            | (_offsets(inks) > FURTHER * self.offset + LEEWAY)
        )

    def redraw(self, image: Images, size: Size) -> Images | None:
        """The marks in `image` as a grey [H, W, 1] in this style, or None if it is blank."""
        from scipy import ndimage

        if (ink := find_marks(image, widest=3 * self.stroke)) is None:
            return None
        # A pen's line would all but vanish when shrunk.
        missing = (self.stroke * max(ink.shape) - stroke_width(ink)) / (1 - min(self.stroke, 0.5))
        if (radius := round(missing / 2)) > 0:
            ink = np.pad(ink, radius)
            ink = np.maximum(ink, ndimage.distance_transform_edt(ink < 0.5) <= radius)

        scale = max(np.divide(ink.shape, size)) / self.extent
        frame = [max(side, round(wanted * scale)) for side, wanted in zip(ink.shape, size, strict=True)]
        margins = []
        for side, outer, centre in zip(ink.shape, frame, ndimage.center_of_mass(ink), strict=True):
            before = int(np.clip(round(outer / 2 - centre), 0, outer - side))
            margins.append((before, outer - side - before))
        framed = _distances(np.rint(255 * np.pad(ink, margins)).astype(np.uint8), self.backdrop)
        return resize(framed[None, ..., None], size)[0]


@dataclass(frozen=True)
class Redrawing:
    """What `predict` and `evaluate` do to images that a model has not been trained on."""

    style: Style
    always: bool

    @classmethod
    def of(cls, style: Style | None, redraw: Redraw, model: object) -> Self | None:
        if redraw not in (choices := get_args(Redraw)):
            raise unknown("redraw mode", redraw, choices)
        if redraw == "always" and not style:
            raise InputError(f"{model} was not trained on marks on a plain backdrop\nLeave out --redraw")
        return cls(style, redraw == "always") if style and redraw != "never" else None

    def apply(self, originals: Sequence[Images] | Images, fitted: Images) -> tuple[Images, list[bool]]:
        """`fitted`, the originals in the model's shape, with drawings restyled; and which those are."""
        pixels, redrawn = fitted.copy(), [False] * len(fitted)
        _, height, width, _ = fitted.shape
        for place in np.flatnonzero(self.style.foreign(fitted) | self.always).tolist():
            if (drawing := self.style.redraw(originals[place], (height, width))) is not None:
                pixels[place], redrawn[place] = drawing, True
        return pixels, redrawn


def _distances(grey: Images, backdrop: int) -> Images:
    return 255 - grey if backdrop else grey


def _rim_levels(inks: Images) -> NDArray:
    """A low quantile, since a drawing may touch much of the rim."""
    levels = np.sort(rims(inks))
    return levels[:, levels.shape[1] // 5]


def _coverages(inks: Images) -> NDArray:
    return (inks > FOREIGN_BEYOND).mean(axis=(1, 2))


def _extents(inks: Images) -> NDArray:
    """The share of the rows, or of the columns if that is more, that hold a mark."""
    marked = inks > FOREIGN_BEYOND
    return np.maximum(marked.any(axis=1).mean(axis=1), marked.any(axis=2).mean(axis=1))


def _offsets(inks: Images) -> NDArray:
    """How far each centre of mass lies from the middle, along the axis where that is further."""
    offsets = []
    for profiles in (inks.sum(axis=1, dtype=np.uint32), inks.sum(axis=2, dtype=np.uint32)):
        places = (np.arange(profiles.shape[1]) + 0.5) / profiles.shape[1] - 0.5
        offsets.append(np.abs((profiles * places).sum(axis=1)) / np.maximum(profiles.sum(axis=1), 1))
    return np.maximum(*offsets)

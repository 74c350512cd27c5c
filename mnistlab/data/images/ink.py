"""Finding what is drawn in a photo, a scan or a screenshot."""

import numpy as np
from numpy.typing import NDArray

from mnistlab.data.dataset import Images
from mnistlab.data.pixels import conform, resize

Grey = NDArray[np.uint8]  # [H, W]
Ink = NDArray[np.floating]  # [H, W], from 0 for the backdrop to 1 for a full mark

WORKING_SIDE = 384
PEN = 1 / 40  # of the picture's longer side: no shadow is this narrow
ROUNDS = 3  # of sweeps: enough to follow a digit round its bends
SAME_INK = 15  # grey levels
DIM = 110  # a backdrop lighter than this is taken for paper
LEAST_CONTRAST = 0.1  # anything fainter is the paper's own grain
FAINT = 0.3  # of a full mark
SPECK = 0.08  # of the largest mark's ink


def find_marks(image: Images, widest: float) -> Ink | None:
    """Cropped, and freed of shadows, grain and specks. None if the picture is blank.

    Marks are what is too narrow to be lighting: at most `widest`, as a share of the picture's longer side.
    """
    from scipy import ndimage

    shrink = max(1, max(image.shape[:2]) / WORKING_SIDE)
    height, width = (max(1, round(side / shrink)) for side in image.shape[:2])
    grey = conform(image[None], (height, width), 1)[0, ..., 0]
    if _has_light_marks(grey):
        grey = 255 - grey
    ink = _contrast(_paper(grey, widest), grey)
    if ink.max() < LEAST_CONTRAST:
        return None
    ink = np.minimum(ink / np.quantile(ink[ink > ink.max() / 2], 0.75), 1)

    labels, _ = ndimage.label(ink > FAINT, np.ones((3, 3)))
    amounts = np.bincount(labels.ravel(), (ink * (labels > 0)).ravel())
    return cropped(ink * (amounts > SPECK * amounts.max())[labels])


def _contrast(paper: Grey, grey: Grey) -> Ink:
    return (paper - grey) / np.maximum(paper, paper.max() / 2 + 1, dtype=np.float32)


def _paper(grey: Grey, widest: float) -> Grey:
    """The picture as it would be with nothing drawn."""
    from scipy import ndimage

    smooth = _closed(grey, widest)
    if max(grey.shape) * PEN < 3:  # too few pixels to tell a pen's line from a shadow
        return smooth
    # That has also cut the corners off shadows, and filled a title bar between its letters. They grow back.
    without_lettering = 255 - _closed(255 - _grown(smooth, grey), PEN)
    paper = np.maximum(grey, _closed(without_lettering, PEN))  # a pen's line may run out of a shadow
    # A drawing that hangs on a dark edge has grown back too, whole or in part.
    if (left := _contrast(paper, grey)).max() < LEAST_CONTRAST:
        return smooth
    marks = left > left.max() / 2
    as_dark = grey <= np.median(grey[marks]) + SAME_INK
    return np.where(ndimage.binary_dilation(ndimage.binary_propagation(marks, mask=as_dark)), smooth, paper)


def _closed(grey: Grey, share: float) -> Grey:
    """Without the dark shapes that are narrower than this share of the longer side."""
    from scipy import ndimage

    window = max(3, round(share * max(grey.shape)))
    # Continuing the edges keeps a table or a shadow at the side from counting as narrow.
    return ndimage.grey_closing(np.pad(grey, window, "edge"), window)[window:-window, window:-window]


def _grown(seed: Grey, floor: Grey) -> Grey:
    """The dark of `seed`, spread as far as `floor` is as dark, in sweeps down, up, right and left."""
    grown = seed.copy()
    sweeps = [(grown, floor), (grown[::-1], floor[::-1]), (grown.T, floor.T), (grown.T[::-1], floor.T[::-1])]
    for lines, floors in sweeps * ROUNDS:
        for before, line, least in zip(lines[:-1], lines[1:], floors[1:], strict=True):
            np.maximum(np.minimum(before, line), least, out=line)
    return grown


def _has_light_marks(grey: Grey) -> bool:
    """A dim picture may be chalk on a board, or a pen in poor light."""
    from scipy import ndimage

    if max(np.median(rims(grey[None])), np.median(grey)) > DIM:
        return False
    small = resize(grey[None, ..., None], (40, 40))[0, ..., 0].astype(np.float32)
    return bool(((small - ndimage.median_filter(small, 15, mode="nearest")) ** 3).sum() > 0)


def rims(grey: NDArray) -> NDArray:
    return np.concatenate([grey[:, 0], grey[:, -1], grey[:, :, 0], grey[:, :, -1]], axis=1)


def cropped(ink: Ink) -> Ink:
    rows, columns = np.nonzero(ink > FAINT)
    return ink[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def stroke_width(ink: Ink) -> float:
    """A long line's area is its width times half its outline."""
    outline = np.hypot(*np.gradient(np.pad(ink, 2))).sum()
    return float(2 * ink.sum() / outline)

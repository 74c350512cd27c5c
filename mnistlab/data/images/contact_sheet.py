"""A picture of a dataset as the model will see it: one row of training images a class."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import get_font_names

from mnistlab.data.dataset import Dataset
from mnistlab.data.pixels import conform
from mnistlab.errors import InputError
from mnistlab.files import replacing

CLASSES = 40
COLUMNS = 12
CELL, GAP = 64, 4
MARGIN, HEADING = 220, 36  # room for the class names and the title
DPI = 100
# Matplotlib's own, then those that Linux, macOS and Windows have for Chinese, Japanese and Korean.
FONTS = (
    "DejaVu Sans",
    "Noto Sans CJK JP",
    "Noto Sans CJK SC",
    "Arial Unicode MS",
    "Microsoft YaHei",
    "Malgun Gothic",
)


def save_contact_sheet(dataset: Dataset, path: Path) -> None:
    classes = dataset.classes[:CLASSES]
    height, width = dataset.train.images.shape[1:3]
    thumbnail = (max(1, CELL * height // max(height, width)), max(1, CELL * width // max(height, width)))
    row_height, column_width = thumbnail[0] + GAP, thumbnail[1] + GAP
    sheet = np.full((HEADING + len(classes) * row_height, MARGIN + COLUMNS * column_width, 3), 235, np.uint8)
    figure = Figure(figsize=(sheet.shape[1] / DPI, sheet.shape[0] / DPI), dpi=DPI)
    fonts = sorted(set(FONTS).intersection(get_font_names()), key=FONTS.index)

    def write(x: float, y: float, text: str, align: str) -> None:
        place, line = (x / sheet.shape[1], 1 - y / sheet.shape[0]), " ".join(text.split())
        figure.text(*place, line, ha=align, va="center", family=fonts, parse_math=False)

    for label, name in enumerate(classes):
        top = HEADING + label * row_height
        rows = np.flatnonzero(dataset.train.labels == label)
        write(MARGIN - 10, top + thumbnail[0] / 2, f"{name[:18]} ({len(rows):,})", "right")
        spread = rows[:: max(1, len(rows) // COLUMNS)][:COLUMNS]
        for column, image in enumerate(conform(dataset.train.images[spread], thumbnail, 3)):
            left = MARGIN + column * column_width
            sheet[top : top + thumbnail[0], left : left + thumbnail[1]] = image
    shown = f"first {len(classes)} of " if len(classes) < len(dataset.classes) else ""
    write(
        MARGIN,
        HEADING / 2,
        f"{dataset.name}: {shown}{len(dataset.classes)} classes, {height}x{width}",
        "left",
    )
    figure.figimage(sheet, zorder=-1)
    try:
        # A name in a script that the fonts lack is drawn as boxes, which needs no warning.
        with replacing(path) as draft, warnings.catch_warnings(action="ignore"):
            figure.savefig(draft, format="png")
    except OSError as error:
        raise InputError(
            f"{path} cannot be written: {error.strerror}\nChoose another place with --sheet."
        ) from error

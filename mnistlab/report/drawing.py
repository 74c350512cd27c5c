"""The page's pictures."""

import math
from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from PIL import Image

from mnistlab.api.scores import Scores, tallied
from mnistlab.report.contents import ReportedRun

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
GREY = "#64748b"
STYLES: dict[str, dict[str, Any]] = {
    "batch": {"linewidth": 1, "alpha": 0.35},
    "train": {"linewidth": 1.3, "linestyle": "--", "marker": ".", "markersize": 4},
    "validation": {"linewidth": 1.3, "linestyle": ":", "marker": "s", "markersize": 3},
    "test": {"linewidth": 2, "marker": "o", "markersize": 4},
}
THUMBNAIL, HEAT_MAP = 128, 1000  # pixels a side, at most


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def curves(reported: Sequence[ReportedRun], metric: str) -> bytes:
    """A PNG of the loss or the accuracy, with a colour for each run and a line style for each split."""
    figure = Figure(figsize=(5.6, 3.4), dpi=200, layout="constrained")
    axes, legend = figure.subplots(), {}
    for index, run in enumerate(reported):
        for split, style in STYLES.items():
            steps, values = run.curve(f"{split}_{metric}")
            if steps:
                axes.plot(steps, values, color=colour(index))[0].set(**style)
                legend[split] = Line2D([], [], color=GREY if reported[1:] else colour(0))
                legend[split].set(**style)
    if reported[1:]:
        legend |= {
            _label(run): Line2D([], [], color=colour(i), linewidth=5) for i, run in enumerate(reported[:16])
        }
    axes.set_title(metric.capitalize(), loc="left", fontsize=10, fontweight="bold", color="#0f172a")
    axes.set_xlabel("step", color=GREY, fontsize=8)
    axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
    axes.tick_params(length=0, labelsize=8, labelcolor=GREY)
    axes.grid(color="#e2e8f0", linewidth=0.6)
    axes.spines[:].set_visible(False)
    if legend:
        for text in axes.legend(legend.values(), legend, frameon=False, fontsize=8).get_texts():
            text.set_parse_math(False)
    figure.savefig(file := BytesIO(), format="png", metadata={"Software": None})
    return file.getvalue()


def _label(run: ReportedRun) -> str:
    """The id alone where the font would draw the name as boxes. The page's own text has the name."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    name = run.title[:24]
    drawable = all(font.get_char_index(ord(letter)) for letter in name)
    return f"{run.summary.id[:6]} {name if drawable else ''}"


def thumbnail(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.save(file := BytesIO(), "png")
    return file.getvalue()


def heat_map(scores: Scores) -> bytes:
    """A pixel a cell, for more classes than a table can show; or for a square of cells, if they are many."""
    classes = len(scores.classes)
    counts = tallied(scores.confusion_cells, classes, merged=-(-classes // HEAT_MAP))
    shares = np.sqrt(counts / counts.sum(axis=1, keepdims=True).clip(1))[..., None]
    Image.fromarray((255 - shares * (218, 156, 20)).astype(np.uint8)).save(file := BytesIO(), "png")
    return file.getvalue()


def sparkline(values: list[float]) -> str:
    """The points of an SVG polyline in a box of 100 by 20."""
    finite = [value for value in values if math.isfinite(value)]
    low, high = min(finite, default=0), max(finite, default=0)
    heights = [20 * (high - value) / (high - low) if high > low else 10 for value in finite]
    return " ".join(f"{100 * i / max(1, len(values) - 1):.0f},{y:.1f}" for i, y in enumerate(heights))


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{b64encode(png).decode()}"

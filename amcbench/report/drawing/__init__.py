"""Renders charts as image files. A chart without a title is sized for a paper's column."""

import io
import warnings
from collections.abc import Iterable
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, PngImagePlugin

from amcbench.report.chart_types import (
    Chart,
    DumbbellChart,
    EmbeddingChart,
    HeatmapChart,
    LineChart,
    TradeoffChart,
)
from amcbench.report.drawing.canvas import Size, freeze_layout
from amcbench.report.drawing.heatmaps import draw_heatmaps
from amcbench.report.drawing.lines import draw_lines
from amcbench.report.drawing.scatter import draw_dumbbells, draw_embeddings, draw_tradeoff
from amcbench.utils.logging import log

STYLE = {
    "figure.dpi": 110,
    "font.size": 9,
    "text.parse_math": False,
    "text.hinting": "none",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
PAPER_STYLE = {
    "figure.dpi": 300,
    "font.size": 8,
    "legend.fontsize": 7,
    "legend.columnspacing": 1,
    "svg.hashsalt": "amcbench",
}
_METADATA_WITHOUT_DATE: dict[str, dict[str, Any]] = {
    "pdf": {"CreationDate": None},
    "svg": {"Date": None},
}


def render_for_page(chart: Chart, stamps: dict[str, str]) -> dict[str, bytes]:
    """Return the `png` and `pdf` bytes of `chart`, with `stamps` and no date in their metadata."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure = draw_chart(chart)
        png, pdf, png_info = io.BytesIO(), io.BytesIO(), PngImagePlugin.PngInfo()
        canvas = FigureCanvasAgg(figure)
        canvas.draw()
        png_info.add_text("Software", stamps["png"])
        pixels = Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB")
        pixels.quantize(256, Image.Quantize.MAXCOVERAGE).save(png, "png", pnginfo=png_info)
        metadata = {"Creator": stamps["pdf"], "Producer": None, **_METADATA_WITHOUT_DATE["pdf"]}
        figure.savefig(pdf, format="pdf", metadata=metadata)
    return {"png": png.getvalue(), "pdf": pdf.getvalue()}


def render_for_paper(chart: Chart, suffixes: Iterable[str], size: Size | None) -> dict[str, bytes]:
    files = {suffix: io.BytesIO() for suffix in suffixes}
    style = matplotlib.style.context(["default", STYLE, PAPER_STYLE])
    with style, warnings.catch_warnings(record=True, action="always") as caught:
        figure = draw_chart(chart, size)
        for suffix, file in files.items():
            figure.savefig(file, format=suffix, metadata=_METADATA_WITHOUT_DATE.get(suffix))
    messages = " ".join(str(warning.message) for warning in caught)
    if "missing from" in messages:
        log.warning("The font lacks a character in a name, which shows as a box. See --names.")
    if "collapsed" in messages:
        log.warning("The figure does not fit its size. Give a larger --size.")
    return {suffix: file.getvalue() for suffix, file in files.items()}


def draw_chart(chart: Chart, size: Size | None = None) -> Figure:
    match chart:
        case LineChart():
            figure = draw_lines(chart, size)
        case HeatmapChart():
            figure = draw_heatmaps(chart, size)
        case TradeoffChart():
            figure = draw_tradeoff(chart, size)
        case EmbeddingChart():
            figure = draw_embeddings(chart, size)
        case DumbbellChart():
            figure = draw_dumbbells(chart)
    freeze_layout(figure)
    return figure

"""Creates figures and axes, and measures text, for every kind of chart."""

import math
import textwrap
from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from amcbench.leaderboard.row import OUTSIDE_WEIGHTS_MARK
from amcbench.report.chart_types import (
    COLORS,
    Chart,
)
from amcbench.utils.logging import sanitize_text

MARKERS = "os^Dv<P>X*d"
GRAY, LIGHT_GRAY = "#555555", "#c8c8c8"
SMALL_FONT_SIZE = 7.5
COLUMN_INCHES = 3.5
_HEADER_INCHES = 0.55
Size = tuple[float, float]
"""Width and height in inches."""


def create_figure(chart: Chart, size: Size, num_panels: int = 1) -> tuple[Figure, list[Axes]]:
    """Create a figure and its axes. A title increases `size`."""
    title, source = truncate_text(chart.title, 110), truncate_text(chart.source, 140)
    width, height = size
    if title:
        width = max(
            width, measure_max_width([title], 11) + 0.3, measure_max_width([source], 8) + 0.3
        )
        height += _HEADER_INCHES
    figure = Figure(
        (width, height), layout=ConstrainedLayoutEngine(rect=(0, 0, 1, size[1] / height))
    )
    FigureCanvasAgg(figure)
    if title:
        figure.text(0.15 / width, 1 - 0.24 / height, title, size=11)
        figure.text(0.15 / width, 1 - 0.43 / height, source, size=8, color=GRAY)
    num_columns, num_rows = get_grid_shape(num_panels)
    return figure, [
        figure.add_subplot(num_rows, num_columns, index + 1) for index in range(num_panels)
    ]


def get_grid_shape(num_panels: int) -> tuple[int, int]:
    num_columns = num_panels if num_panels < 4 else math.ceil(math.sqrt(num_panels))
    return num_columns, math.ceil(num_panels / num_columns)


def get_style(index: int) -> dict[str, Any]:
    """Return a color and a marker. Markers distinguish series in grayscale or if colors repeat."""
    return {"color": COLORS[index % len(COLORS)], "marker": MARKERS[index % len(MARKERS)]}


def set_log_x_axis(axes: Axes) -> None:
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    crowded = math.log10(high / low) > axes.figure.bbox.width / axes.figure.dpi / 2.4
    ticks = LogLocator(subs=(1,) if crowded else (1, 2, 5))
    axes.xaxis.set_major_locator(ticks if high / low > 8 else MaxNLocator(4))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def set_panel_title(axes: Axes, name: str, is_required: bool) -> None:
    if is_required or name.endswith(OUTSIDE_WEIGHTS_MARK):
        axes.set_title(truncate_text(name), size="medium", y=1)


def truncate_text(text: str, limit: int = 44) -> str:
    text = sanitize_text(text)
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def wrap_y_label(text: str) -> str:
    """Wrap `text` to the height of the axes in a paper's column."""
    return textwrap.fill(truncate_text(text, 80), 28)


def measure_max_width(texts: Iterable[str], font_size: float) -> float:
    """Return the width of the widest of `texts`, in inches."""
    font = FontProperties(size=font_size)
    return (
        max(text_to_path.get_text_width_height_descent(text, font, False)[0] for text in texts) / 72
    )


def freeze_layout(figure: Figure) -> None:
    """Run the layout engine once and remove it. Otherwise each format is drawn twice."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        figure.set_layout_engine(None)

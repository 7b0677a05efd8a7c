"""Draws line charts."""

import math
import textwrap

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from amcbench.report.chart_types import (
    COLORS,
    LineChart,
    Series,
)
from amcbench.report.drawing.canvas import (
    COLUMN_INCHES,
    LIGHT_GRAY,
    Size,
    create_figure,
    get_style,
    measure_max_width,
    set_log_x_axis,
    truncate_text,
    wrap_y_label,
)

DASHES = ("-", "-.", ":")


def draw_lines(chart: LineChart, size: Size | None) -> Figure:
    all_series = chart.panels[0].series
    background_label = f"{sum(series.style is None for series in all_series)} more"
    labels = [
        background_label if series.style is None else truncate_text(series.label)
        for series in all_series
    ]
    legend_width = measure_max_width(labels, 9)
    if chart.title:
        width, height = (7.2, 4.3) if len(chart.panels) == 1 else (8.1, 2.9)
        size = width + legend_width, height
    # Without a title, put the legend below the axes, where it cannot cover a curve.
    figure_width = size[0] if size else COLUMN_INCHES
    num_legend_columns = max(1, int(figure_width / (legend_width * 7 / 9 + 0.4)))
    size = size or (figure_width, 2.4 + 0.15 * math.ceil(len(set(labels)) / num_legend_columns))
    figure, panels = create_figure(chart, size, len(chart.panels))
    for axes, panel in zip(panels, chart.panels, strict=True):
        lines = [_draw_series(axes, series) for series in panel.series]
        axes.set(xlabel=truncate_text(chart.x_label), ylabel=wrap_y_label(panel.y_label))
        axes.grid()
        has_integer_x = all(x == round(x) for series in panel.series for x in series.x)
        axes.xaxis.set_major_locator(
            MaxNLocator("auto", integer=has_integer_x, min_n_ticks=1, steps=[1, 2, 5])
        )
        if chart.logarithmic:
            set_log_x_axis(axes)
            if len(values := {x for series in panel.series for x in series.x}) <= 6:
                axes.set_xticks(sorted(values))
                axes.tick_params(which="minor", bottom=False)
        if chart.x_names:
            names = [textwrap.fill(truncate_text(name), 12) for name in chart.x_names]
            axes.set_xticks(range(len(names)), names)
    keys = [series.style is not None and series.label for series in all_series]
    legend = dict(zip(keys, zip(lines, labels, strict=True), strict=True))
    handles, texts = zip(*legend.values(), strict=True)
    if chart.title:
        panels[-1].legend(handles, texts, loc="upper left", bbox_to_anchor=(1, 1))
    else:
        figure.legend(handles, texts, loc="outside lower center", ncols=num_legend_columns)
    return figure


def _draw_series(axes: Axes, series: Series) -> Line2D:
    y = np.array(series.y, dtype=float)
    (line,) = axes.plot(series.x, y)
    if series.style is None:
        line.set(color=LIGHT_GRAY, linewidth=0.7, zorder=1)
        return line
    line.set(
        **get_style(series.style),
        linestyle="--" if series.dashed else DASHES[series.style // len(COLORS) % len(DASHES)],
        markersize=3,
        markevery=len(series.x) // 30 + 1,
        linewidth=1.1,
        zorder=2 + 1 / (1 + series.style),
    )
    if any(series.sd):
        sd = np.array(series.sd, dtype=float)
        axes.fill_between(series.x, y - sd, y + sd, color=line.get_color(), alpha=0.18, linewidth=0)
    return line

"""Draws heatmaps."""

import math

import numpy as np
from matplotlib.figure import Figure

from amcbench.report.chart_types import (
    HeatmapChart,
)
from amcbench.report.drawing.canvas import (
    LIGHT_GRAY,
    SMALL_FONT_SIZE,
    Size,
    create_figure,
    get_grid_shape,
    measure_max_width,
    set_panel_title,
    truncate_text,
)

MAX_ANNOTATED_CELLS = 1200


def draw_heatmaps(chart: HeatmapChart, size: Size | None) -> Figure:
    rows, columns = (
        [truncate_text(row) for row in chart.rows],
        [truncate_text(column, 20) for column in chart.columns],
    )
    font_size, max_cell_width = (SMALL_FONT_SIZE, 0.3) if chart.title else (6.5, 0.23)
    # Shrink the cells to cap the figure size. Large matrices omit annotations and some tick labels.
    cell_size = (min(max_cell_width, 9 / len(columns)), min(max_cell_width, 0.24, 14 / len(rows)))
    labels_fit = measure_max_width(columns, font_size) < cell_size[0]
    num_columns, num_rows = get_grid_shape(len(chart.panels))
    width = num_columns * (cell_size[0] * len(columns) + measure_max_width(rows, font_size) + 0.45)
    height = num_rows * (
        cell_size[1] * len(rows) + 0.7 + measure_max_width(columns, font_size) * (not labels_fit)
    )
    figure, panels = create_figure(chart, size or (width, height), len(chart.panels))
    edges = (np.arange(len(columns) + 1) - 0.5, np.arange(len(rows) + 1) - 0.5)
    x_step, y_step = (math.ceil(0.12 / side) for side in cell_size)
    for axes, (title, values) in zip(panels, chart.panels.items(), strict=True):
        percentages = np.array(values, dtype=float)
        # Some PDF viewers blur an image, so the cells are drawn as shapes.
        axes.pcolormesh(*edges, percentages, cmap="Blues", vmin=0, vmax=100)
        axes.invert_yaxis()
        axes.set_xticks(
            range(0, len(columns), x_step), columns[::x_step], rotation=90 * (not labels_fit)
        )
        axes.set_yticks(range(0, len(rows), y_step), rows[::y_step])
        axes.tick_params(length=0, labelsize=font_size)
        axes.spines[:].set(visible=True, color=LIGHT_GRAY)
        set_panel_title(axes, title, len(panels) > 1 or bool(chart.title))
        axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
        for y, x in (
            np.argwhere(percentages >= 0.5).tolist()
            if percentages.size <= MAX_ANNOTATED_CELLS
            else ()
        ):
            color = "white" if percentages[y, x] > 60 else "black"
            text = axes.text(
                x, y, f"{percentages[y, x]:.0f}", ha="center", va="center", size=font_size
            )
            text.set(color=color, in_layout=False)
    return figure

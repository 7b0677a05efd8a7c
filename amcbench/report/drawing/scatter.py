"""Draws scatter plots: embeddings, dumbbells and accuracy against cost."""

import math
import textwrap
from collections.abc import Sequence

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from amcbench.report.chart_types import (
    COLORS,
    DumbbellChart,
    EmbeddingChart,
    Point,
    TradeoffChart,
)
from amcbench.report.drawing.canvas import (
    COLUMN_INCHES,
    GRAY,
    LIGHT_GRAY,
    SMALL_FONT_SIZE,
    Size,
    create_figure,
    freeze_layout,
    get_grid_shape,
    get_style,
    measure_max_width,
    set_log_x_axis,
    set_panel_title,
    truncate_text,
    wrap_y_label,
)
from amcbench.utils.logging import sanitize_text

MAX_POINT_LABELS = 40


def draw_embeddings(chart: EmbeddingChart, size: Size | None) -> Figure:
    num_columns, num_rows = get_grid_shape(len(chart.panels))
    names = [truncate_text(name, 20) for name in chart.classes]
    num_legend_columns = math.ceil(len(names) / (15 * num_rows))
    size = size or (
        2.5 * num_columns + num_legend_columns * (measure_max_width(names, 7) + 0.45),
        2.6 * num_rows,
    )
    figure, panels = create_figure(chart, size, len(chart.panels))
    styles = [get_style(class_index) for class_index in range(len(names))]
    if len(names) > len(COLORS):  # markers are too small to distinguish the classes
        for class_index, style in enumerate(styles):
            style["color"] = matplotlib.colormaps["tab20"](
                2 * class_index % 20 + class_index // 10 % 2
            )
    for axes, (title, frames) in zip(panels, chart.panels.items(), strict=True):
        x, y, label = np.array([frame[:3] for frame in frames]).T
        handles = [
            axes.plot(
                x[label == class_index],
                y[label == class_index],
                **style,
                ls="",
                ms=2,
                mew=0,
                alpha=0.8,
            )[0]
            for class_index, style in enumerate(styles)
        ]
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set(visible=True, color=LIGHT_GRAY)
        set_panel_title(axes, title, len(panels) > 1)
    figure.legend(
        handles,
        names,
        loc="outside right center",
        ncols=num_legend_columns,
        markerscale=2.5,
        handletextpad=0,
    )
    return figure


def draw_dumbbells(chart: DumbbellChart) -> Figure:
    figure, (axes,) = create_figure(chart, (7.2, 1 + 0.23 * len(chart.rows)))
    y, (measured, quoted) = range(len(chart.rows)), np.array([*chart.sides.values()], dtype=float)
    axes.hlines(y, measured, quoted, color=LIGHT_GRAY, zorder=1)
    handles = [
        axes.plot(measured, y, **get_style(0), linestyle="", zorder=3)[0],
        axes.plot(quoted, y, **get_style(1), linestyle="", markerfacecolor="white")[0],
    ]
    axes.set_yticks(y, map(truncate_text, chart.rows))
    axes.set(xlabel=chart.x_label, ylim=(len(y) - 0.5, -0.5))
    axes.grid(axis="x")
    figure.legend(handles, chart.sides, loc="outside lower center", ncols=2)
    return figure


def draw_tradeoff(chart: TradeoffChart, size: Size | None) -> Figure:
    from textalloc import allocate

    is_crowded = len(chart.points) > 12
    default_size, margins = (8.1, 3.7) if chart.title else (COLUMN_INCHES, 2.6), (0.12, 0.14)
    if is_crowded:
        default_size, margins = (10, 7.5), (0.06, 0.04)
    figure, (axes,) = create_figure(chart, size or default_size)
    front = [point for point in chart.points if point.on_front]
    dominated = sorted(
        (point for point in chart.points if not point.on_front), key=lambda point: -point.accuracy
    )
    (steps,) = axes.plot(
        *_get_coordinates(front), drawstyle="steps-post", color=GRAY, linewidth=0.8
    )
    for point in chart.points:
        style = get_style(point.style or 0)
        if point.over_budget:
            style["color"] = LIGHT_GRAY
        fill = style["color"] if point.on_front else "white"
        axes.plot(point.cost, point.accuracy, **style, markersize=4.5, markerfacecolor=fill)
        if point.sd and not is_crowded:
            axes.errorbar(point.cost, point.accuracy, point.sd, color=style["color"], linewidth=0.7)
    axes.set(
        xscale="log",
        xlabel=textwrap.fill(sanitize_text(chart.x_label), int(14 * figure.get_figwidth())),
    )
    axes.set_ylabel(wrap_y_label(chart.y_label))
    if chart.limit:
        axes.axvline(chart.limit, color=GRAY, linestyle=":", linewidth=0.8)
    axes.margins(*margins)
    set_log_x_axis(axes)
    axes.grid()
    if chart.title:
        front_handle = Line2D(
            [], [], color=GRAY, lw=0.8, marker="o", ms=4.5, mfc=COLORS[0], mec=COLORS[0]
        )
        other_handle = Line2D([], [], lw=0, marker="o", ms=4.5, mfc="white", mec=COLORS[0])
        figure.legend(
            [front_handle, other_handle], ["Pareto front", "Other models"], loc="upper right"
        )
    freeze_layout(figure)
    labeled, (costs, accuracies) = (
        (front + dominated)[:MAX_POINT_LABELS],
        _get_coordinates(chart.points),
    )
    # textalloc needs a line of two points at least.
    corners = np.array([*[(costs[0], accuracies[0])] * 2, *np.asarray(steps.get_path().vertices)]).T
    scale = 8.1 / figure.get_figwidth()  # distances are fractions of the axes
    allocate(
        axes,
        *_get_coordinates(labeled),
        [truncate_text(point.label) for point in labeled],
        x_scatter=costs,
        y_scatter=accuracies,
        x_lines=[corners[0]],
        y_lines=[corners[1]],
        textsize=SMALL_FONT_SIZE,
        margin=0.005 * scale,
        min_distance=0.01 * scale,
        max_distance=0.3,
        nbr_candidates=600,
        linecolor="grey",
        linewidth=0.4,
        avoid_label_lines_overlap=True,
        avoid_crossing_label_lines=True,
    )
    return figure


def _get_coordinates(points: Sequence[Point]) -> tuple[list[float], list[float]]:
    return [point.cost for point in points], [point.accuracy for point in points]

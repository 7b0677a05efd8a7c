"""Turns a paper's chart into its files, its points and its caption."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from amcbench.leaderboard.row import Row
from amcbench.leaderboard.tables import Table
from amcbench.report import charts, summary
from amcbench.report.chart_types import (
    EmbeddingChart,
    HeatmapChart,
    LineChart,
    Plot,
    TradeoffChart,
)
from amcbench.report.formats import format_csv
from amcbench.utils.errors import InputError
from amcbench.utils.files import write_atomically
from amcbench.utils.options import format_range


def export_points(chart: Plot, x_name: str, y_name: str = "accuracy") -> list[dict[str, object]]:
    """Return the plotted data, with accuracies in percent."""
    match chart:
        case LineChart():
            names: dict[float, str] = dict(enumerate(chart.x_names))
            return [
                {"model": line.label, x_name: names.get(x, x), y_name: y, f"{y_name}_sd": sd}
                for line in chart.panels[0].series
                for x, y, sd in zip(line.x, line.y, line.sd, strict=True)
            ]
        case TradeoffChart():
            return [
                {
                    "model": point.label,
                    {"flops": "mflops", "macs": "mmacs"}.get(x_name, x_name): point.cost,
                    y_name: point.accuracy,
                    "on_front": point.on_front,
                    f"{y_name}_sd": point.sd,
                    **({"within_budget": not point.over_budget} if chart.has_budget else {}),
                }
                for point in chart.points
            ]
        case HeatmapChart():
            return [
                {"model": model, "true": true, "predicted": predicted, "percent": percentage}
                for model, matrix in chart.panels.items()
                for true, line in zip(chart.rows, matrix, strict=True)
                for predicted, percentage in zip(chart.columns, line, strict=True)
            ]
        case EmbeddingChart():
            return [
                {
                    "model": model,
                    "x": x,
                    "y": y,
                    "class": chart.classes[class_index],
                    "snr": frame_snr,
                    "index": index,
                }
                for model, frames in chart.panels.items()
                for x, y, class_index, frame_snr, index in frames
            ]


def save_plot(
    chart: Plot,
    plot_points: list[dict[str, object]],
    paths: Sequence[Path],
    size: tuple[float, float] | None,
) -> None:
    suffixes = {path: path.suffix.lower()[1:] for path in paths}
    contents = {"csv": format_csv(plot_points[0], map(dict.values, plot_points)).encode()}
    if image_suffixes := set(suffixes.values()) - contents.keys():
        from amcbench.report.drawing import render_for_paper

        contents |= render_for_paper(chart, sorted(image_suffixes), size)
    for path, suffix in suffixes.items():
        write_atomically(path, contents[suffix])


def build_caption(
    table: Table, rows: Sequence[Row], chart: Plot, snr_indices: Sequence[int]
) -> Iterator[str]:
    """Yield the caption's sentences: the conditions that the figure does not show."""
    yield f"{chart.source or charts.format_source(table)}."
    if len(snr_indices) < len(table.data.snrs):
        low, high = table.data.snrs[snr_indices[0]], table.data.snrs[snr_indices[-1]]
        yield f"Test frames at {format_range(low, high, 'dB')}."
    if isinstance(chart, EmbeddingChart):
        yield f"t-SNE of {len(next(iter(chart.panels.values()))):,} test frames."
    elif isinstance(chart, HeatmapChart):
        yield "Percentages of each true class, over all seeds."
    elif any(len(row.scored_runs) > 1 for row in rows):
        yield "Mean ± sd over seeds."
    if isinstance(chart, TradeoffChart):
        yield "Filled markers form the Pareto front."
    if table.budget:
        yield f"{summary.describe_budget(table)} Models that are not within it are grey."
    if failed := dict.fromkeys(row.label for row in rows if row.num_converged < len(row.runs)):
        yield f"Not every run converged for {', '.join(failed)}."
    if any(row.has_outside_weights for row in table.rows):
        yield summary.OUTSIDE_WEIGHTS_NOTE


def parse_size(size: str | None) -> tuple[float, float] | None:
    if size is None:
        return None
    with suppress(ValueError):
        width, height = map(float, size.split("x"))
        if all(math.isfinite(side) and 1 <= side <= 20 for side in (width, height)):
            return width, height
    raise InputError(f"--size takes inches from 1 to 20, such as 3.5x2.6, not {size!r}.")

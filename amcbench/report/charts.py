"""Computes the data of the charts that both the pages and `amcbench plot` draw."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from amcbench.leaderboard.column import Column
from amcbench.leaderboard.column_names import build_score_column
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.statistics import MeanStd
from amcbench.leaderboard.tables import Table
from amcbench.report import summary
from amcbench.report.chart_types import LineChart, Panel, Point, Series, TradeoffChart, Values

NUM_HIGHLIGHTED = 7
"""The number of colored lines when the user selected no rows."""


Styles = Mapping[str, int]
"""Style indices by row label. Other rows are drawn in the background."""


def format_source(table: Table) -> str:
    generated = table.data.standing == "generated"
    return table.title + " (generated data, not RadioML)" * generated


def to_percentages(rates: Iterable[float | None]) -> Values:
    return [None if rate is None else round(100 * rate, 3) for rate in rates]


def build_series(
    label: str,
    points: Mapping[float, MeanStd | None],
    style: int | None,
    dashed: bool = False,
    to_displayed: Callable[[float], float] = lambda rate: round(100 * rate, 3),
) -> Series:
    means = [to_displayed(point.mean) if point else None for point in points.values()]
    sds = [point.sd and to_displayed(point.sd) if point else None for point in points.values()]
    return Series(label, list(points), means, style, sds, dashed)


def build_snr_chart(
    table: Table, title: str = "", styles: Styles | None = None, snr_indices: Sequence[int] = ()
) -> LineChart:
    styles = styles or {row.label: rank for rank, row in enumerate(table.rows[:NUM_HIGHLIGHTED])}
    series = [
        build_series(
            row.name,
            {
                table.data.snrs[index]: row.get_accuracy([index])
                for index in snr_indices or table.all_snr_indices
            },
            styles.get(row.label),
            dashed=row is table.baseline,
        )
        for row in table.rows
    ]
    return LineChart(title, format_source(table), "SNR (dB)", [Panel("Test accuracy (%)", series)])


def format_point_label(row: Row, cost: Column) -> str:
    return row.name + summary.UNCOUNTED_MARK * cost.is_lower_bound(row)


def build_tradeoff_chart(
    table: Table,
    cost: Column,
    title: str = "",
    styles: Styles | None = None,
    score: Column | None = None,
) -> TradeoffChart:
    """Plot `score`, by default the accuracy, against `cost`.

    Only rows within the budget whose runs all converged can be Pareto-optimal.
    """
    score = score or build_score_column(table, "accuracy")
    measured = [
        (row_cost, value, row)
        for row in table.rows
        if (row_cost := cost.get_mean(row)) and (value := score.get_value(row))
    ]
    # Hide unconverged models: one at chance accuracy would compress the y axis.
    visible = [
        model for model in measured if model[2].num_converged or table.is_selection
    ] or measured
    if title and len(visible) < len(measured):
        title += f" (not shown: {len(measured) - len(visible)} that never converged)"
    points, best, sign = [], -math.inf, -1 if score.is_cost else 1
    for row_cost, value, row in sorted(
        visible, key=lambda model: (model[0], -sign * model[1].mean)
    ):
        over_budget = not table.is_within_budget(row)
        on_front = (
            sign * value.mean > best and row.num_converged == len(row.runs) and not over_budget
        )
        best = sign * value.mean if on_front else best
        label = format_point_label(row, cost)
        y, sd = score.to_displayed(value.mean), value.sd and score.to_displayed(value.sd)
        style = (styles or {}).get(row.label)
        points.append(
            Point(label, cost.to_displayed(row_cost), y, on_front, sd, style, over_budget)
        )
    x_label = cost.axis_label or cost.heading
    if any(map(cost.is_lower_bound, table.rows)):
        x_label += f" ({summary.UNCOUNTED_MARK}: some operators are not counted)"
    limits = (limit for column, limit in table.budget.items() if column.heading == cost.heading)
    limit = min(map(cost.to_displayed, limits), default=None)
    y_label = score.axis_label or score.heading
    return TradeoffChart(
        title, format_source(table), x_label, points, y_label, bool(table.budget), limit
    )


def build_training_chart(table: Table, row: Row) -> LineChart:
    losses, accuracies = [], []
    # Plot the full loss for both splits: against cross-entropy alone, it can resemble overfitting.
    loss_fields = {"training": "training_loss", "validation": "selection_loss"}
    for style, (split, loss_field) in enumerate(loss_fields.items()):
        for run in row.runs:
            epochs = range(1, len(run.history) + 1)
            loss = [getattr(epoch, loss_field) for epoch in run.history]
            accuracy = to_percentages(getattr(epoch, f"{split}_accuracy") for epoch in run.history)
            losses.append(Series(split, list(epochs), loss, style))
            accuracies.append(Series(split, list(epochs), accuracy, style))
    title = f"Training of {row.name}" + ", a line for each seed" * (len(row.runs) > 1)
    panels = [Panel("Loss", losses), Panel("Accuracy (%)", accuracies)]
    return LineChart(title, format_source(table), "Epoch", panels)


def compute_confusion_percentages(row: Row, snr_indices: Sequence[int]) -> Sequence[Values]:
    """Return the confusion matrix, pooled over seeds, as percentages of each true class."""
    matrix = row.confusion_counts_by_seed[:, list(snr_indices)].sum(axis=(0, 1)).tolist()
    return [
        to_percentages(count / total if (total := sum(counts)) else None for count in counts)
        for counts in matrix
    ]

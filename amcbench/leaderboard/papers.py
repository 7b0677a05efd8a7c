"""Computes the metrics of the papers' tables from records."""

from amcbench.leaderboard.row import Row
from amcbench.leaderboard.statistics import compute_mean_std
from amcbench.leaderboard.tables import Table
from amcbench.plugin.components import Metric, Sweep
from amcbench.records.record import compute_scores
from amcbench.utils.array_types import IntArray


def compute_metric(metric: Metric, table: Table, row: Row) -> float | None:
    """Return the mean of `metric` over seeds, or None if its frames or timings are missing."""
    device = next(iter(table.devices), None)
    match metric.quantity:
        case "parameters":
            return row.cost.parameters
        case "validation_loss":
            return row.validation_loss
        case "epochs":
            return compute_mean_std(len(run.history) for run in row.scored_runs).mean
        case "prediction_ms":
            return row.get_time_ms(device, "prediction")
        case "latency_ms":
            return row.get_time_ms(device, "latency")

    counts = row.confusion_counts_by_seed
    if metric.snr:
        low, high = metric.snr
        counts = counts[
            :, [index for index, snr in enumerate(table.data.snrs) if low <= snr <= high]
        ]
    if not counts.any():
        return None
    if metric.quantity == "confusion":
        return _compute_confusion_rate(metric, table.data.classes, counts.sum(axis=(0, 1)))
    if metric.quantity == "peak_accuracy":
        by_snr = [matrix for matrix in counts.sum(axis=0) if matrix.any()]
        return max(matrix.trace() / matrix.sum() for matrix in by_snr) if table.data.snrs else None
    return compute_mean_std(
        getattr(compute_scores(seed_counts), metric.quantity) for seed_counts in counts.sum(axis=1)
    ).mean


def _compute_confusion_rate(
    metric: Metric, classes: tuple[str, ...], counts: IntArray
) -> float | None:
    rows = {name: row for name, row in zip(classes, counts, strict=True) if row.any()}
    if not metric.pairs or any(a not in rows or b not in classes for a, b in metric.pairs):
        return None
    return compute_mean_std(
        rows[true_class][classes.index(predicted_class)] / rows[true_class].sum()
        for true_class, predicted_class in metric.pairs
    ).mean


def select_sweep_rows(sweep: Sweep, table: Table) -> list[Row]:
    """Return the default model and the variants on the grid of `sweep`, in grid order.

    The list is empty until a variant has run.
    """

    def is_on_grid(row: Row) -> bool:
        model = row.runs[0].spec.model
        return (
            model.name == sweep.model
            and not row.model.added_preprocessors
            and model.options.keys() >= sweep.options.keys()
            and all(
                value in sweep.options.get(option, ())
                for option, value in row.model.changed_options.items()
            )
        )

    variants = [row for row in table.variants if is_on_grid(row)]
    if not variants:
        return []
    rows = [*filter(is_on_grid, table.rows), *variants]
    # Numbers sort by value, and before any text.
    return sorted(
        rows,
        key=lambda row: [(isinstance(value, str), value) for value in get_sweep_values(sweep, row)],
    )


def get_sweep_values(sweep: Sweep, row: Row) -> list[int | float | str]:
    return [row.runs[0].spec.model.options[option] for option in sweep.options]

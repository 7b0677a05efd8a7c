"""Builds the untitled charts of `amcbench plot` from selected rows."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from amcbench.data.subset import Setting
from amcbench.leaderboard.column import Column
from amcbench.leaderboard.labels import group_by
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.scenario_columns import ScenarioScore
from amcbench.leaderboard.selection import SettingCurve
from amcbench.leaderboard.statistics import MeanStd, compute_mean_std
from amcbench.leaderboard.tables import Table
from amcbench.records.record import ScoreSeries
from amcbench.report import charts
from amcbench.report.chart_types import (
    COLORS,
    EmbeddingChart,
    HeatmapChart,
    LineChart,
    Panel,
    TradeoffChart,
)
from amcbench.report.charts import Styles
from amcbench.report.text import format_json
from amcbench.utils.errors import InputError, suggest_name
from amcbench.utils.files import write_atomically
from amcbench.utils.logging import sanitize_text
from amcbench.utils.options import format_range

STYLES_FILE = "colours.json"
MAX_PANELS = 12
PERPLEXITY = 30
TRAINING_AXIS_LABELS = {
    "validation_accuracy": "Validation accuracy (%)",
    "training_accuracy": "Training accuracy (%)",
    "validation_loss": "Validation cross-entropy",
    "training_loss": "Training loss",
    "learning_rate": "Learning rate",
}
SETTING_AXIS_LABELS = {
    "train-fraction": "Fraction of the training frames",
    "train-snr": "Training SNRs (dB)",
    "classes": "Classes",
    "length": "Samples per frame",
}


def assign_styles(output_directory: Path, table: Table) -> Styles:
    """Return each row's style index, assigning it on first use and storing it in `STYLES_FILE`.

    No stateless rule keeps colors both stable across figures and distinct within each.
    """
    path, styles = output_directory / STYLES_FILE, {}
    try:
        if path.exists():
            styles = msgspec.json.decode(path.read_bytes(), type=dict[str, int])
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is damaged ({error}). Correct it or delete it.") from error
    labels = [
        row.label for row in table.rows[: None if table.is_selection else charts.NUM_HIGHLIGHTED]
    ]
    for label in (new_labels := [label for label in labels if label not in styles]):
        used_colors = [styles[other] % len(COLORS) for other in labels if other in styles]
        unused_styles = set(range(len(COLORS) * (len(styles) + 1))) - set(styles.values())
        styles[label] = min(
            unused_styles, key=lambda style: (used_colors.count(style % len(COLORS)), style)
        )
    if new_labels:
        with suppress(OSError):  # a read-only output directory can still be plotted
            write_atomically(path, format_json(styles).encode())
    return {label: abs(styles[label]) for label in labels}


def build_snr_plot(table: Table, styles: Styles, snr_indices: Sequence[int]) -> LineChart:
    if not table.data.snrs:
        raise InputError(sanitize_text(f"{table.data_label} has no SNR labels to plot against."))
    return charts.build_snr_chart(table, "", styles, snr_indices)


def build_cost_plot(
    table: Table, cost: Column, score: Column, styles: Styles | None
) -> TradeoffChart:
    if not cost.is_cost:
        raise InputError(f"--against takes a cost, such as parameters, not {cost.name!r}.")
    score.require_direction()
    chart = charts.build_tradeoff_chart(table, cost, "", styles, score)
    if not chart.points or (table.is_selection and len(chart.points) < len(table.rows)):
        row = next(row for row in table.rows if not (cost.get_mean(row) and score.get_value(row)))
        name = score.name if cost.get_mean(row) else cost.name
        raise InputError(
            sanitize_text(
                f"{row.label} has no {name} measured. Choose other --models or --against."
            )
        )
    return chart


def build_scenario_plot(table: Table, scenario: ScenarioScore, styles: Styles) -> LineChart:
    """Plot a score against the scenario's levels or, if it has none, against the SNR."""
    trial, column = scenario.first.trial, scenario.build_column(scenario.name)
    if missing := [row for row in table.rows if table.is_selection and row not in scenario.results]:
        raise InputError(
            sanitize_text(
                f"{missing[0].label} has no {column.scenario} result on the same frames. "
            )
            + "Run `amcbench evaluate --scenario` for it."
        )
    series = []
    for row, result in scenario.results.items():
        if trial.levels:
            points = dict(zip(trial.levels, result.get_level_scores(scenario.score), strict=True))
        else:
            points = _get_scores_by_snr(result.get_seed_series(scenario.score))
        if not points:
            raise InputError(
                f"{scenario.name} has one value for each model, so it has no curve. "
                "Give it to `leaderboard --columns` or `plot cost`."
            )
        points, style = dict(sorted(points.items())), styles.get(row.label)
        series.append(
            charts.build_series(row.name, points, style, row is table.baseline, column.to_displayed)
        )
    x_label = "Level" + f" ({trial.unit})" * bool(trial.unit) if trial.levels else "SNR (dB)"
    return LineChart("", charts.format_source(table), x_label, [Panel(column.axis_label, series)])


def _get_scores_by_snr(seeds: Sequence[ScoreSeries]) -> dict[float, MeanStd]:
    by_seed = [scores for seed in seeds for scores in seed.by_snr]
    by_snr = group_by((item for scores in by_seed for item in scores.items()), lambda item: item[0])
    return {
        float(snr): compute_mean_std(score for _, score in items) for snr, items in by_snr.items()
    }


def build_training_plot(table: Table, score: str, styles: Styles) -> LineChart:
    """Plot a field of the history against the epoch, over the seeds that reached that epoch."""
    if score not in TRAINING_AXIS_LABELS:
        hint = suggest_name(score, TRAINING_AXIS_LABELS)
        raise InputError(f"There is no training curve {score!r}. {hint}")
    scale, series = 100 if score.endswith("accuracy") else 1, []
    for row in table.rows:
        points: dict[float, MeanStd | None] = {}
        for number, epochs in enumerate(zip_longest(*(run.history for run in row.scored_runs)), 1):
            values = [getattr(epoch, score) for epoch in epochs if epoch]
            finite = [scale * value for value in values if value is not None]
            points[number] = compute_mean_std(finite) if finite else None
        style = styles.get(row.label)
        series.append(charts.build_series(row.name, points, style, row is table.baseline, float))
    if not any(line.x for line in series):
        raise InputError("These models were scored without training, so they have no curves.")
    panel = Panel(TRAINING_AXIS_LABELS[score], series)
    return LineChart("", charts.format_source(table), "Epoch", [panel])


def build_setting_plot(
    curve: SettingCurve, styles: Styles, snr_indices: Sequence[int]
) -> LineChart:
    tables = {table for rows_by_table in curve.points.values() for table in rows_by_table}
    positions = {table: _get_x_position(curve.setting, table) for table in tables}
    # Fractions and lengths are numeric. SNR ranges and class sets are categorical.
    names = [name for _, name in sorted(positions.values()) if name]
    series = []
    for row, rows_by_table in curve.points.items():
        points = {
            names.index(name) if names else number: rows_by_table[table].get_accuracy(snr_indices)
            for table in sorted(rows_by_table, key=positions.__getitem__)
            for number, name in [positions[table]]
        }
        dashed = row is curve.table.baseline
        series.append(charts.build_series(row.name, points, styles.get(row.label), dashed))
    field, source = curve.setting.replace("-", "_"), charts.format_source(curve.table)
    for phrase in Setting(**{field: getattr(curve.table.setting, field)}).descriptions:
        source = source.replace(f", {phrase}", "")
    panel = Panel("Test accuracy (%)", series)
    return LineChart(
        "", source, SETTING_AXIS_LABELS[curve.setting], [panel], names, logarithmic=not names
    )


def _get_x_position(setting: str, table: Table) -> tuple[float, str]:
    low, high = table.setting.train_snr or (-math.inf, math.inf)
    classes = table.setting.classes
    return {
        "train-fraction": (table.setting.train_fraction or 1.0, ""),
        "length": (table.data.frame_length, ""),
        "train-snr": (
            -low,
            format_range(low, high) if table.setting.train_snr else "all",
        ),
        "classes": (len(table.data.classes), " ".join(classes) if classes else "all"),
    }[setting]


def build_confusion_plot(table: Table, snr_indices: Sequence[int]) -> HeatmapChart:
    panels = {
        row.name: charts.compute_confusion_percentages(row, snr_indices)
        for row in _get_panel_rows(table)
    }
    return HeatmapChart("", "", "Predicted", "True", table.data.classes, table.data.classes, panels)


def build_embedding_plot(
    table: Table,
    compute_outputs: Callable[[Row, int], Any],
    snr_indices: Sequence[int],
    max_frames: int,
) -> EmbeddingChart:
    """Compute a t-SNE of the same random test frames for every model."""
    from sklearn.manifold import TSNE

    # Inference can be slow, so sample only enough frames to leave `max_frames` at these SNRs.
    sizes = table.rows[0].confusion_counts_by_seed[0].sum(axis=(1, 2))
    num_sampled, panels = (
        math.ceil(1.5 * max_frames * sizes.sum() / sizes[list(snr_indices)].sum()),
        {},
    )
    for row in _get_panel_rows(table):
        outputs = compute_outputs(row, num_sampled)
        indices = np.arange(len(outputs.labels))
        if table.data.snrs:
            labels = np.array(table.data.snrs, dtype=np.float32)[list(snr_indices)]
            indices = indices[np.isin(np.float32(outputs.snr), labels)]
        indices = np.sort(np.random.default_rng(0).permutation(indices)[:max_frames])
        features = np.asarray(outputs.embeddings[indices], dtype=np.float32).reshape(
            len(indices), -1
        )
        if min(features.shape) < 2 or not np.isfinite(features).all() or not features.std(0).any():
            raise InputError(
                sanitize_text(
                    f"{row.label} has no t-SNE: it takes finite embeddings of two or more "
                )
                + "values that differ between frames. Check --snr, --frames and its training."
            )
        perplexity = min(PERPLEXITY, (len(indices) - 1) / 3)
        x, y = TSNE(perplexity=perplexity, random_state=0).fit_transform(features).T.tolist()
        frame_snrs = outputs.snr[indices].tolist() if table.data.snrs else [None] * len(indices)
        panels[row.name] = list(
            zip(
                x,
                y,
                outputs.labels[indices].tolist(),
                frame_snrs,
                outputs.index[indices].tolist(),
                strict=True,
            )
        )
    return EmbeddingChart("", "", table.data.classes, {**panels})


def _get_panel_rows(table: Table) -> Sequence[Row]:
    if len(table.rows) > MAX_PANELS:
        raise InputError(
            f"This figure has a panel for each model. Choose at most {MAX_PANELS} with --models."
        )
    return table.rows

"""Exports a leaderboard as a DataFrame, JSON or CSV, with one row for each model."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Any

import msgspec

from amcbench.leaderboard.column import Column
from amcbench.leaderboard.evaluations import EvaluationGroup
from amcbench.leaderboard.load import Leaderboard
from amcbench.leaderboard.row import SCORE_NAMES, Row
from amcbench.leaderboard.statistics import Difference
from amcbench.leaderboard.tables import Table
from amcbench.plugin.recipe import abbreviate_recipe_field
from amcbench.report.html import to_html
from amcbench.report.latex import to_latex
from amcbench.report.pages.site import to_markdown
from amcbench.report.scenarios import export_scenario_levels
from amcbench.report.summary import format_search_space
from amcbench.report.text import format_json
from amcbench.utils.logging import sanitize_text

if TYPE_CHECKING:
    import pandas


class ExportedRow(msgspec.Struct, kw_only=True):
    """Scores are fractions. Times are those on `device`."""

    rank: int | None
    model: str
    dataset: str
    standing: str
    recipe: str
    epochs: int
    split: str
    per_cell: int | None
    table: str
    training_precision: str
    seeds: int
    converged: int
    accuracy: float
    accuracy_sd: float | None
    accuracy_low: float
    accuracy_high: float
    tied_with_leader: bool | None
    f1: float
    f1_sd: float | None
    precision: float
    precision_sd: float | None
    recall: float
    recall_sd: float | None
    impaired_accuracy: float | None
    validation_loss: float | None
    parameters: int
    trainable_parameters: int
    macs: int | None
    flops: int | None
    uncounted: str
    prediction_ms: float | None
    preprocessing_ms: float | None
    latency_ms: float | None
    device: str | None
    test_frames: int
    duplicates: int
    train_fraction: float
    train_snr: str | None
    classes: str | None
    length: int
    search: str | None
    tuned: str | None
    name: str
    outside_weights: bool
    baseline: str | None
    difference: float | None
    difference_low: float | None
    difference_high: float | None
    p_value: float | None


_IDENTIFYING_FIELDS = (
    *("rank", "model", "name", "table", "dataset", "standing", "recipe", "epochs", "split"),
    *("seeds", "converged", "tuned", "outside_weights"),
)
"""The fields of `ExportedRow` that precede selected columns."""


def to_dataframe(leaderboard: Leaderboard) -> pandas.DataFrame:
    """Return the rows of `--format json` as a DataFrame."""
    import pandas

    rows = _export_rows(leaderboard)
    return pandas.DataFrame(rows, columns=_list_fields(rows))


def variants_to_dataframe(leaderboard: Leaderboard) -> pandas.DataFrame:
    """Return the unranked variants with their validation scores."""
    import pandas

    return pandas.DataFrame(
        {
            "model": row.label,
            "dataset": table.data_label,
            "recipe": table.recipe_label,
            "seeds": len(row.runs),
            "parameters": row.cost.parameters,
            **{
                f"validation_{score}": math.nan
                if row.is_pretraining
                else row.get_validation_score(score).mean
                for score in SCORE_NAMES[:2]
            },
            **_export_conditions(table, row),
        }
        for table in leaderboard.tables
        for row in table.variants
    )


def format_leaderboard(leaderboard: Leaderboard, format: str, name: str = "") -> str:
    """Return `leaderboard` as text in `format`. `name` is the label of a LaTeX table."""
    if format == "latex":
        return to_latex(leaderboard, name)
    formatters = {"markdown": to_markdown, "json": to_json, "csv": to_csv, "html": to_html}
    return formatters[format](leaderboard)


def to_json(leaderboard: Leaderboard) -> str:
    return format_json(_export_rows(leaderboard))


def to_csv(leaderboard: Leaderboard) -> str:
    rows = _export_rows(leaderboard)
    fields = _list_fields(rows)
    return format_csv(fields, (map(row.get, fields) for row in rows))


def format_csv(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_escape_formula, headings))
    writer.writerows(map(_escape_formula, values) for values in rows)
    return text.getvalue()


def _escape_formula(value: object) -> object:
    """Prefix text with a quote if a spreadsheet would evaluate it as a formula."""
    if not isinstance(value, str):
        return value
    text = sanitize_text(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _list_fields(rows: Sequence[dict[str, Any]]) -> list[str]:
    fields = dict.fromkeys(field for row in rows for field in row)
    return list(fields or ExportedRow.__struct_fields__)


def _export_rows(leaderboard: Leaderboard) -> list[dict[str, Any]]:
    return [row for table in leaderboard.tables for row in _export_table(table)]


def _export_table(table: Table) -> list[dict[str, Any]]:
    differences = table.compute_differences(table.all_snr_indices)
    rows = [
        msgspec.structs.asdict(_export_row(table, row, differences.get(row))) for row in table.rows
    ]
    if not table.columns:
        return rows
    fields = [*_IDENTIFYING_FIELDS, *["baseline"] * bool(table.baseline)]
    rows = [{field: row[field] for field in fields} for row in rows]
    for column in table.columns:
        for exported, values in zip(rows, _export_column(table, column), strict=True):
            exported |= values
    return rows


def _export_column(table: Table, column: Column) -> Iterator[dict[str, Any]]:
    """Yield each row's unscaled value under the column's name, and its statistics."""
    name = column.name
    differences = table.compute_differences(column.snr_indices) if column.snr_indices else {}
    for row in table.rows:
        value = column.get_value(row)
        fields: dict[str, Any] = {name: value.mean if value else None}
        if column.scenario or not column.is_cost:
            fields[f"{name}_sd"] = value.sd if value else None
        if column.snr_indices:
            fields[f"{name}_low"], fields[f"{name}_high"] = row.get_accuracy_interval(
                column.snr_indices
            )
        if column.snr_indices and table.baseline:
            prefix = f"{name}_" * (name != "accuracy")
            for field, statistic in _export_difference(differences.get(row)).items():
                fields[prefix + field] = statistic
        if column.device:
            fields[f"{name}_device"] = column.device.label
        if column.counts_operators:
            fields["uncounted"] = " ".join(row.cost.uncounted)
        yield fields


def _export_row(table: Table, row: Row, difference: Difference | None) -> ExportedRow:
    device = next((device for device in table.devices if device in row.timings), None)
    accuracy, f1, precision, recall = map(row.get_test_score, SCORE_NAMES)
    return ExportedRow(
        rank=row.rank,
        model=row.label,
        dataset=table.data_label,
        standing=table.data.standing,
        recipe=table.recipe_label,
        epochs=table.recipe.epochs,
        split=table.split,
        per_cell=table.per_cell,
        table=table.name,
        training_precision=" and ".join(row.precisions),
        seeds=len(row.runs),
        converged=row.num_converged,
        accuracy=accuracy.mean,
        accuracy_sd=accuracy.sd,
        accuracy_low=row.accuracy_interval[0],
        accuracy_high=row.accuracy_interval[1],
        tied_with_leader=table.ties.get(row.label),
        f1=f1.mean,
        f1_sd=f1.sd,
        precision=precision.mean,
        precision_sd=precision.sd,
        recall=recall.mean,
        recall_sd=recall.sd,
        impaired_accuracy=table.impaired_accuracies.get(row.marked_label),
        validation_loss=row.validation_loss,
        parameters=row.cost.parameters,
        trainable_parameters=row.cost.num_trainable,
        macs=row.cost.macs,
        flops=row.cost.flops,
        uncounted=" ".join(row.cost.uncounted),
        prediction_ms=row.get_time_ms(device, "prediction"),
        preprocessing_ms=row.get_time_ms(device, "preprocessing"),
        latency_ms=row.get_time_ms(device, "latency"),
        device=device.label if device else None,
        test_frames=table.data.sizes[2],
        duplicates=table.data.duplicates,
        **_export_conditions(table, row),
        name=row.alias or row.label,
        outside_weights=row.has_outside_weights,
        baseline=table.baseline.label if table.baseline else None,
        **_export_difference(difference),
    )


def _export_difference(difference: Difference | None) -> dict[str, Any]:
    low, high = difference.get_interval() if difference else (None, None)
    return {
        "difference": difference.estimate if difference else None,
        "difference_low": low,
        "difference_high": high,
        "p_value": difference.compute_p_value() if difference else None,
    }


def _export_conditions(table: Table, row: Row) -> dict[str, Any]:
    setting, trial = table.setting, row.runs[0].spec.trial_values
    return {
        "train_fraction": setting.train_fraction or 1.0,
        "train_snr": setting.option_values.get("train_snr"),
        "classes": setting.option_values.get("classes"),
        "length": table.data.frame_length,
        "search": format_search_space(table) or None,
        "tuned": ":".join(
            f"{abbreviate_recipe_field(name)}={value}" for name, value in trial.items()
        )
        or None,
    }


def export_evaluations(results: Sequence[EvaluationGroup]) -> list[dict[str, Any]]:
    """Return a row for each model or, with scenarios, for each model, scenario and level."""
    rows = []
    for result in results:
        first, unimpaired = result.first, result.get_score("accuracy")
        row = {"model": result.label, "dataset": first.data_label, "seeds": len(result.evaluations)}
        metadata = {
            "frames": first.frames,
            "seen_frames": first.seen,
            "unanswered": max(evaluation.unanswered for evaluation in result.evaluations),
            "classes": list(first.answers),
            "left_out": list(first.left_out),
            "absent": list(first.absent),
            "adaptations": list(first.adaptations),
        }
        if result.scenario:
            rows += [row | fields | metadata for fields in export_scenario_levels(result)]
        else:
            scores: dict[str, float] = {name: result.get_score(name).mean for name in SCORE_NAMES}
            rows.append(
                {
                    **row,
                    **scores,
                    "accuracy_sd": unimpaired.sd,
                    **metadata,
                    **_export_accuracy_breakdown(result),
                }
            )
    return rows


def _export_accuracy_breakdown(result: EvaluationGroup) -> dict[str, dict[str, float]]:
    predictions = {name: result.count_predictions(name) for name in result.first.answers}
    by_snr = [dict(evaluation.accuracy_by_snr) for evaluation in result.evaluations]
    return {
        "accuracy_by_class": {
            name: counts[name] / counts.total() for name, counts in predictions.items()
        },
        "accuracy_by_snr": {
            f"{snr:g}": fmean(accuracies[snr] for accuracies in by_snr) for snr in by_snr[0]
        },
    }

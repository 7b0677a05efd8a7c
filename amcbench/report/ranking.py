"""Builds the cells and notes of a ranking, for Markdown, the terminal, LaTeX and HTML."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from msgspec import Struct

from amcbench.leaderboard.column import Column
from amcbench.leaderboard.column_names import build_score_column, build_time_column, resolve_column
from amcbench.leaderboard.row import SCORE_NAMES, Row, ScoreName
from amcbench.leaderboard.scenario_columns import build_impaired_column
from amcbench.leaderboard.tables import Table
from amcbench.report import summary
from amcbench.report.text import MISSING, TextTable, format_measurement, format_percent


class TextColumn(Struct):
    """A displayed column. page.js reads the field names."""

    heading: str
    cells: Sequence[str]
    values: Sequence[float | None] = ()
    """The numbers to sort by. Empty for text."""
    is_cost: bool = False
    """Whether lower `values` are better."""


def list_default_columns(table: Table, scores: Sequence[ScoreName]) -> list[Column]:
    """List `scores` and the costs. Only the first score shows its standard deviation."""
    columns = [
        replace(build_score_column(table, score), show_sd=score == scores[0]) for score in scores
    ]
    if impaired := build_impaired_column(table):
        columns.append(replace(impaired, show_sd=False))
    return columns + list_default_costs(table)


def list_default_costs(table: Table) -> list[Column]:
    has_frozen = any(row.cost.trainable_parameters is not None for row in table.rows)
    names = ["parameters", *["trainable"] * has_frozen, "flops"]
    times = [build_time_column(table, device) for device in table.devices]
    return [*(resolve_column(table, name) for name in names), *times]


def format_cell(column: Column, row: Row) -> str:
    def format_scaled(number: float) -> str:
        scaled = number * column.scale
        if column.decimals is None:
            return format_measurement(scaled)
        return f"{scaled:,.{column.decimals}f}"

    if (value := column.get_value(row)) is None:
        return MISSING
    sd = f" ± {format_scaled(value.sd)}" if column.show_sd and value.sd is not None else ""
    return format_scaled(value.mean) + sd + summary.UNCOUNTED_MARK * column.is_lower_bound(row)


def build_value_column(table: Table, column: Column) -> TextColumn:
    cells = [format_cell(column, row) for row in table.rows]
    values = [column.get_mean(row) for row in table.rows]
    return TextColumn(column.heading, cells, values, column.is_cost)


def build_difference_columns(table: Table, column: Column) -> list[TextColumn]:
    """Return the difference from the baseline and its interval, in percentage points."""
    by_row = table.compute_differences(column.snr_indices)
    differences = [by_row.get(row) for row in table.rows]
    estimates = [difference.estimate if difference else 0.0 for difference in differences]
    cells = [
        f"{100 * difference.estimate:+z.2f}" if difference else "baseline"
        for difference in differences
    ]
    intervals = [
        " to ".join(f"{100 * end:+z.2f}" for end in difference.get_interval())
        if difference
        else MISSING
        for difference in differences
    ]
    return [
        TextColumn("Difference", cells, estimates),
        TextColumn("95% interval", intervals, estimates),
    ]


def _build_interval_column(table: Table, column: Column) -> TextColumn:
    intervals = [row.get_accuracy_interval(column.snr_indices) for row in table.rows]
    cells = ["–".join(format_percent(end, 1) for end in interval) for interval in intervals]
    return TextColumn("95% interval", cells, [low for low, _ in intervals])


def build_ranking(
    table: Table, scores: Sequence[ScoreName] = SCORE_NAMES
) -> tuple[list[TextColumn], list[str]]:
    """Return the displayed columns and the notes. `scores` apply if `table` has no columns."""
    rows, columns = table.rows, table.columns or list_default_columns(table, scores)
    text_columns = [TextColumn("Model", [row.name for row in rows])]
    if not table.is_selection:
        ranks = [f"{row.rank}{summary.get_tie_mark(table, row)}" for row in rows]
        text_columns.insert(0, TextColumn("#", ranks, [row.rank for row in rows], is_cost=True))
    run_columns = [TextColumn(*item) for item in summary.build_tuned_columns(rows).items()]
    seed_cells = [summary.format_seed_count(row) for row in rows]
    run_columns.append(TextColumn("Seeds", seed_cells, [row.num_converged for row in rows]))
    for column in columns:
        if column.name == "parameters" and not table.columns:
            text_columns += run_columns
        text_columns.append(build_value_column(table, column))
        if column.snr_indices and table.baseline:
            text_columns += build_difference_columns(table, column)
        elif column.snr_indices:
            text_columns.append(_build_interval_column(table, column))
    if table.columns:
        text_columns += run_columns
    notes = [*_describe_statistics(table, columns), *describe_columns(table, columns)]
    return text_columns, notes


def build_ranking_table(table: Table, scores: Sequence[ScoreName] = SCORE_NAMES) -> TextTable:
    columns, notes = build_ranking(table, scores)
    cells = [list(line) for line in zip(*(column.cells for column in columns), strict=True)]
    num_label_columns = 1 if table.is_selection else 2
    return TextTable([column.heading for column in columns], cells, num_label_columns, notes)


def _describe_statistics(table: Table, columns: Sequence[Column]) -> Iterator[str]:
    seed_counts = {len(row.scored_runs) for row in table.rows}
    has_intervals = any(column.snr_indices for column in columns)
    if table.columns and not table.is_selection:
        yield "The rank is by accuracy over all SNRs."
    if seed_counts - {1}:
        yield (
            f"{'Scores are' if table.columns else 'Accuracy is'} mean ± sd over seeds."
            + " Intervals cover seeds and test frames." * has_intervals
        )
    if 1 in seed_counts and has_intervals and not table.baseline:
        yield "With one seed, the interval covers the choice of test frames only."
    if len(table.rows) > 1 and table.recipe.epochs and not table.recipe.stop_after:
        yield "A fixed budget rewards fast learning. Longer training may change the order."
    if any(column.counts_operators for column in columns):
        has_times = any(column.device for column in columns)
        yield f"MFLOPs leave out fixed preprocessing{', and times include it' * has_times}."


def describe_columns(table: Table, columns: Sequence[Column]) -> Iterator[str]:
    """Yield the budget, the definitions of `columns`, and the footnotes of their marks."""
    if table.budget:
        yield f"{summary.describe_budget(table)} Sorted by {columns[0].name}, best first."
    notes = dict.fromkeys(column.note for column in columns if column.note)
    for note in notes:
        if not any(other.startswith(f"{note.removesuffix('.')}, ") for other in notes):
            yield note
    yield from summary.get_footnotes(table, columns)

"""Prints command results to the terminal."""

import shutil
import textwrap
from collections.abc import Sequence
from typing import Any

import click
from rich import box
from rich.cells import cell_len
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from amcbench.leaderboard.compare import Comparison, format_p_value
from amcbench.leaderboard.evaluations import EvaluationGroup
from amcbench.leaderboard.labels import group_by
from amcbench.leaderboard.load import Leaderboard
from amcbench.leaderboard.statistics import compute_mean_std
from amcbench.plugin.components import STANDING_DESCRIPTIONS
from amcbench.report import summary
from amcbench.report.evaluations import (
    build_class_table,
    build_robustness_table,
    build_scores_table,
)
from amcbench.report.ranking import build_ranking_table
from amcbench.report.scenarios import build_scenario_tables
from amcbench.report.text import TextTable, format_json, format_number, format_percent
from amcbench.utils.logging import sanitize_text

COLUMN_GAP = "  "


def print_paragraph(text: str, bold: bool = False) -> None:
    width = shutil.get_terminal_size().columns
    lines = textwrap.fill(
        sanitize_text(text), width, subsequent_indent=COLUMN_GAP, break_on_hyphens=False
    )
    click.secho(lines, bold=bold or None)


def print_table(text_table: TextTable) -> None:
    """Print `text_table` untruncated: wrap long names and move excess columns to another table."""
    terminal_width = shutil.get_terminal_size(
        fallback=(160, 24)
    ).columns  # the fallback applies to pipes
    lines = [
        [sanitize_text(cell) for cell in line] for line in (text_table.headings, *text_table.rows)
    ]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    label_columns = list(range(text_table.num_label_columns))
    for column in label_columns:
        widths[column] = min(widths[column], max(terminal_width // 2, 10))
    column_groups = [label_columns.copy()]
    for column in range(text_table.num_label_columns, len(widths)):
        required_width = (
            sum(widths[index] + len(COLUMN_GAP) for index in column_groups[-1]) + widths[column]
        )
        if required_width > terminal_width and column_groups[-1] != label_columns:
            column_groups.append(label_columns.copy())
        column_groups[-1].append(column)
    console = Console(width=max(terminal_width, sum(widths) + 2 * len(widths)), highlight=False)
    for column_group in column_groups:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0), pad_edge=False)
        for column in column_group:
            justify: JustifyMethod = "left" if column in label_columns else "right"
            heading = Text(lines[0][column])
            table.add_column(heading, justify=justify, width=widths[column], overflow="fold")
        for line in lines[1:]:
            table.add_row(*(Text(line[column]) for column in column_group))
        console.print(table, "")
    for note in text_table.notes:
        print_paragraph(note)
    if text_table.notes:
        click.echo()


def print_leaderboard(leaderboard: Leaderboard) -> None:
    for table in leaderboard.tables:
        print_paragraph(table.title, bold=True)
        for topic, fact in summary.describe_provenance(table).items():
            print_paragraph(f"{topic}: {fact}")
        click.echo()
        if table.rows:
            print_table(build_ranking_table(table, scores=("accuracy", "f1")))
        if table.variants:
            has_variants = any(row.model.changed_options for row in table.variants)
            heading = "Variants (changed options; not ranked)" if has_variants else "Not ranked"
            print_paragraph(heading, bold=True)
            print_table(summary.build_validation_table(table.variants))


def print_comparison(comparison: Comparison) -> None:
    print_paragraph(comparison.table, bold=True)
    print_paragraph(f"Data: {comparison.data}")
    for letter, side in (("A", comparison.a), ("B", comparison.b)):
        seeds = ", ".join(map(format_percent, side.accuracies))
        over_seeds = f"over seeds ({seeds})" if len(side.accuracies) > 1 else "from one seed"
        print_paragraph(
            f"{letter}: {side.model}, "
            f"{format_percent(compute_mean_std(side.accuracies))}% {over_seeds}"
        )
    click.echo()
    cells = [
        [
            band.band,
            f"{band.frames:,}",
            format_percent(band.accuracy_a),
            format_percent(band.accuracy_b),
            f"{100 * band.difference:+z.2f}",
            f"{100 * band.low:+z.2f} to {100 * band.high:+z.2f}",
            format_p_value(band.p_value),
        ]
        for band in comparison.bands
    ]
    notes = ["The bands' p-values are not corrected for there being several."] * (len(cells) > 1)
    print_table(
        TextTable(["SNR", "Frames", "A %", "B %", "A - B", "95% interval", "p"], cells, 1, notes)
    )
    click.echo(sanitize_text(comparison.verdict))


def print_evaluations(results: Sequence[EvaluationGroup]) -> None:
    if not results[0].scenario:
        print_table(build_scores_table(results))
        print_table(build_class_table(results))
        return
    for same_scenario in group_by(results, lambda result: result.scenario).values():
        for title, text_table in build_scenario_tables(same_scenario).items():
            print_paragraph(title, bold=True)
            print_table(text_table)
    if sweeps := [result for result in results if result.impairment]:
        text_table = build_robustness_table(sweeps)
        if text_table.rows:
            print_table(text_table)
        else:
            print_paragraph(" ".join(text_table.notes[1:]))


def print_json(value: object) -> None:
    click.echo(format_json(value), nl=False)


def print_profile(rows: list[dict[str, Any]]) -> None:
    cells = [
        [
            row["model"],
            *(
                "?" if row[key] is None else f"{row[key]:,}"
                for key in ("parameters", "macs", "flops")
            ),
            *(format_number(row[key], ",.2f") for key in ("prediction_ms", "latency_ms")),
        ]
        for row in rows
    ]
    notes = [
        f"Time: {rows[0]['frames']:,} frames, the mean of five trials, on {rows[0]['device']}."
    ]
    notes += [
        f"Not counted for {row['model']}: {', '.join(row['uncounted'])}."
        for row in rows
        if row["uncounted"]
    ]
    headings = ["Model", "Parameters", "MACs", "FLOPs", "Time, ms", "One frame, ms"]
    print_table(TextTable(headings, cells, notes=notes))


def print_dataset(dataset_info: dict[str, Any]) -> None:
    classes = ", ".join(
        f"{label} ({num_frames:,})" for label, num_frames in dataset_info["classes"].items()
    )
    snrs = ", ".join(f"{snr:g}" for snr in dataset_info["snrs"])
    cell_sizes = " to ".join(
        f"{size:,}"
        for size in sorted({dataset_info["smallest_cell"], dataset_info["largest_cell"]})
    )
    print_paragraph(
        ": ".join(filter(None, [dataset_info["dataset"], dataset_info["description"]])), bold=True
    )
    for line in (
        f"Status: {STANDING_DESCRIPTIONS[dataset_info['standing']]}",
        f"Digest: {dataset_info['digest']}",
        f"Frames: {dataset_info['frames']:,} of {dataset_info['frame_length']:,} samples",
        f"Classes: {classes}",
        f"SNR labels: {snrs + ' dB' if snrs else 'none'}",
        f"Frames per class{' and SNR' * bool(snrs)}: {cell_sizes}",
        "Split {split}: {training:,} training, {validation:,} validation, {test:,} test".format(
            **dataset_info
        ),
        dataset_info["split_description"],
        f"Duplicates across the split: {dataset_info['duplicates']:,}",
        *(f"Known fault: {description}" for description in dataset_info["faults"]),
    ):
        print_paragraph(line)

"""Renders the papers' published results, the same tables from records, and their comparison."""

from collections.abc import Iterator, Sequence

from amcbench.leaderboard.papers import compute_metric
from amcbench.leaderboard.reproduction import (
    TOLERANCE,
    build_reproductions,
)
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.tables import Table
from amcbench.plugin.components import Metric, Paper, PaperTable
from amcbench.report import layout, markdown, summary
from amcbench.report.figures import REPRODUCTION_TITLE, REPRODUCTION_TOPIC
from amcbench.report.text import MISSING, TextTable, format_measurement, format_number
from amcbench.utils.logging import format_count

PAPER_SPLIT = "8:1:1"
TIME_QUANTITIES = ("prediction_ms", "latency_ms")
NON_PERCENT_FORMATS = {"parameters": ",.0f", "epochs": ",.0f", "validation_loss": ".4f"}


def render_quoted_page(papers: Sequence[Paper]) -> str:
    if not any(paper.tables for paper in papers):
        return ""
    blocks = [
        "# Published figures (quoted)",
        markdown.format_link(
            "Leaderboard", layout.get_relative_path(layout.FRONT_PAGE, layout.QUOTED_PAGE)
        ),
        "Every figure here is **quoted** from a paper. amcbench did not measure them and never "
        "ranks them. Times are from the authors' hardware.",
    ]
    for paper in papers:
        blocks += [markdown.format_heading(2, paper.title)] * bool(paper.tables)
        for paper_table in paper.tables:
            cells = [
                [model, *map(_format_quoted, paper_table.metrics, values)]
                for model, values in paper_table.published.items()
                if _has_any_value(values)
            ]
            if cells:
                blocks += [
                    markdown.format_heading(3, f"{paper_table.title} (quoted)"),
                    markdown.format_definitions(
                        {"Data": paper_table.dataset, "Note": paper_table.note}
                    ),
                    markdown.format_table(
                        TextTable(["Model", *map(_format_heading, paper_table.metrics)], cells)
                    ),
                ]
    return markdown.join_blocks(*blocks)


def render_papers_page(table: Table, papers: Sequence[Paper]) -> str:
    page = layout.get_page_path(table, "papers")
    blocks, links = [], layout.get_model_links(page, table)
    for paper in papers:
        if sections := [
            block
            for paper_table in _select_paper_tables(paper, table)
            for block in _render_section(paper_table, table, links)
        ]:
            blocks += [markdown.format_heading(2, paper.title), *sections]
    if not blocks:
        return ""
    quoted = markdown.format_link(
        "a page of their own", layout.get_relative_path(layout.QUOTED_PAGE, page)
    )
    return markdown.join_blocks(
        layout.format_header(page, "The papers' tables", table),
        f"Published figures have {quoted}. Here they appear only on the paper's own data.",
        *blocks,
    )


def render_reproduction_page(table: Table, papers: Sequence[Paper]) -> str:
    if not (reproductions := build_reproductions(table, papers)):
        return ""
    page = layout.get_page_path(table, REPRODUCTION_TOPIC)
    quoted = markdown.format_link("quoted", layout.get_relative_path(layout.QUOTED_PAGE, page))
    blocks = [
        layout.format_header(page, "Does it reproduce?", table),
        f"Our scores are measured on generated data, with this table's recipe. The papers' are "
        f"{quoted}, and come from the real {markdown.escape_text(table.data.imitates)} and the "
        "papers' own recipes. "
        "**Both the data and the training differ**, so agreement supports a paper's figure "
        "without repeating its experiment. Quoted figures never rank.",
        markdown.escape_text(table.data.imitation_note),
        layout.format_figure(
            page, REPRODUCTION_TITLE, layout.get_figure_path(table, REPRODUCTION_TOPIC)
        ),
    ]
    headings = [
        "Model",
        "Quoted from",
        f"Measured on {table.data.name} %",
        f"Quoted on {table.data.imitates} %",
    ]
    for reproduction in reproductions:
        metric, num_models = reproduction.metric, len(reproduction.pairs)
        cells = [
            [
                _format_row_name(row),
                source,
                _format_cell(metric, measured),
                _format_cell(metric, published),
                _format_difference(metric, measured, published),
            ]
            for row, measured, published, source in reproduction.pairs
        ]
        verdict = (
            f"Above the quoted figure, or at most {100 * TOLERANCE:g} points below it: "
            f"{reproduction.num_reproduced} of {format_count(num_models, 'model')}."
        )
        if (correlation := reproduction.rank_correlation) is not None:
            verdict += f" The rank correlation (Spearman's) is {correlation:z.2f}."
        blocks += [
            markdown.format_heading(2, summary.format_accuracy_title(metric.snr)),
            verdict,
            markdown.format_table(
                TextTable([*headings, "Difference"], cells, 2), layout.get_model_links(page, table)
            ),
        ]
    return markdown.join_blocks(*blocks)


def _select_paper_tables(paper: Paper, table: Table) -> list[PaperTable]:
    """Return the tables of `paper` for the dataset of `table`, or else for its first dataset."""
    same_dataset = [
        paper_table for paper_table in paper.tables if paper_table.dataset == table.data.name
    ]
    return same_dataset or [
        paper_table
        for paper_table in paper.tables
        if paper_table.dataset == paper.tables[0].dataset
    ]


def _render_section(paper_table: PaperTable, table: Table, links: dict[str, str]) -> list[str]:
    measured = {
        row: [compute_metric(metric, table, row) for metric in paper_table.metrics]
        for model in paper_table.published
        for row in table.rows
        if row.model.label == model
    }
    if not any(map(_has_any_value, measured.values())):
        return []
    headings = [_format_heading(metric) for metric in paper_table.metrics]
    has_default_settings = not (table.setting.option_values or table.search)
    if has_default_settings and table.is_official and table.data.name == paper_table.dataset:
        title = paper_table.title
        cells = [
            line
            for row, values in measured.items()
            for line in _build_comparison_rows(paper_table, row, values)
        ]
        text_table = TextTable(["Model", "Source", *headings], cells, num_label_columns=2)
        notes = {
            "Not as in the paper": "; ".join(_list_deviations(table)),
            "Note": paper_table.note,
        }
    else:
        title = f"On {table.data_label}, laid out like “{paper_table.title}”"
        cells = [
            [_format_row_name(row), *map(_format_cell, paper_table.metrics, values)]
            for row, values in measured.items()
        ]
        text_table, notes = TextTable(["Model", *headings], cells), {}
    if table.devices and any(metric.quantity in TIME_QUANTITIES for metric in paper_table.metrics):
        notes["Our times"] = (
            f"{table.devices[0].label}; {table.data.sizes[2]:,} test frames. "
            "They cannot be compared with times from other hardware."
        )
    return [
        markdown.format_heading(3, title),
        markdown.format_definitions(notes),
        markdown.format_table(text_table, links),
    ]


def _build_comparison_rows(
    paper_table: PaperTable, row: Row, measured: list[float | None]
) -> list[list[str]]:
    published = paper_table.published[row.model.label]
    lines = [[_format_row_name(row), "measured", *map(_format_cell, paper_table.metrics, measured)]]
    if _has_any_value(published):
        lines.append(["", "quoted", *map(_format_quoted, paper_table.metrics, published)])
        lines.append(
            ["", "difference", *map(_format_difference, paper_table.metrics, measured, published)]
        )
    return lines


def _has_any_value(values: Sequence[float | None]) -> bool:
    return any(value is not None for value in values)


def _format_row_name(row: Row) -> str:
    return (
        row.name
        if row.num_converged == len(row.runs)
        else f"{row.name} ({summary.format_seed_count(row)})"
    )


def _list_deviations(table: Table) -> Iterator[str]:
    if table.split != PAPER_SPLIT:
        yield f"our split is {table.split}, not {PAPER_SPLIT}"
    if table.per_cell:
        yield f"we used a subsample of {table.per_cell:,} frames per class and SNR"
    if any("bfloat16" in row.precisions for row in table.rows):
        yield "we trained in bfloat16"
    epochs = (len(run.history) for row in table.rows for run in row.runs)
    if table.recipe_label != "paper" or table.recipe.epochs in epochs:
        yield f"we trained with the {table.recipe_label} recipe for {table.recipe.epochs_label}"


def _is_percentage(metric: Metric) -> bool:
    return metric.quantity not in (*NON_PERCENT_FORMATS, *TIME_QUANTITIES)


def _format_heading(metric: Metric) -> str:
    return f"{metric.heading} (%)" if _is_percentage(metric) else metric.heading


def _format_cell(metric: Metric, value: float | None, sign: str = "") -> str:
    if metric.quantity in TIME_QUANTITIES:
        return format_measurement(value)
    if value is not None and _is_percentage(metric):
        value *= 100
    return format_number(value, f"{sign}z{NON_PERCENT_FORMATS.get(metric.quantity, '.2f')}")


def _format_quoted(metric: Metric, value: float | None) -> str:
    """Format a published value. Times keep every digit that the paper prints."""
    return (
        format_number(value, ",")
        if metric.quantity in TIME_QUANTITIES
        else _format_cell(metric, value)
    )


def _format_difference(metric: Metric, measured: float | None, published: float | None) -> str:
    if measured is None or published is None or metric.quantity in TIME_QUANTITIES:
        return MISSING
    return _format_cell(metric, measured - published, sign="+")

"""Renders the front page and collects all pages of a leaderboard."""

from collections.abc import Collection, Iterator

from amcbench.leaderboard.load import Leaderboard
from amcbench.leaderboard.query import QUICKSTART_COMMAND
from amcbench.leaderboard.tables import Table
from amcbench.report import layout, markdown, summary
from amcbench.report.figures import REPRODUCTION_TOPIC, list_front_figures
from amcbench.report.pages.details import (
    render_details_page,
    render_model_page,
    render_robustness_page,
    render_variants_page,
)
from amcbench.report.pages.papers import (
    render_papers_page,
    render_quoted_page,
    render_reproduction_page,
)
from amcbench.report.ranking import build_ranking_table
from amcbench.utils.logging import format_count

TOPIC_TITLES = {
    REPRODUCTION_TOPIC: "Does it reproduce?",
    "details": "SNR bands, classes and times",
    "robustness": "Scenarios and other data",
    "papers": "The papers' tables",
    "variants": "Variants and sweeps",
}


_MISSING_FIGURES_NOTE = "`amcbench leaderboard` adds the figures that are left out of this page."


def render_pages(leaderboard: Leaderboard) -> dict[str, str]:
    """Return each page's text, keyed by its path under `--out`."""
    if not leaderboard.tables and not leaderboard.papers:
        return {}
    pages = {layout.QUOTED_PAGE: render_quoted_page(leaderboard.papers)}
    for table in leaderboard.tables:
        by_topic = {
            "details": render_details_page(table),
            "papers": render_papers_page(table, leaderboard.papers),
            REPRODUCTION_TOPIC: render_reproduction_page(table, leaderboard.papers),
            "robustness": render_robustness_page(table),
            "variants": render_variants_page(table, leaderboard.papers),
        }
        pages |= {layout.get_page_path(table, topic): text for topic, text in by_topic.items()}
        for row in table.rows:
            pages[layout.get_model_page_path(table, row)] = render_model_page(
                leaderboard, table, row
            )
    non_empty = {name: text for name, text in pages.items() if text}
    return {**non_empty, layout.FRONT_PAGE: render_front_page(leaderboard, non_empty)}


def filter_page_figures(figures: Collection[str], pages: dict[str, str]) -> dict[str, str]:
    """Remove from `pages` every figure that is not in `figures`."""
    filtered_pages = {}
    for name, text in pages.items():
        filtered = markdown.filter_figures(
            text, [layout.get_relative_path(stem, name) for stem in figures]
        )
        filtered_pages[name] = (
            text
            if filtered == text
            else markdown.join_blocks(filtered.rstrip(), _MISSING_FIGURES_NOTE)
        )
    return filtered_pages


def render_front_page(leaderboard: Leaderboard, pages: Collection[str]) -> str:
    blocks = [
        "# Leaderboard",
        _render_data_notice(leaderboard),
        _render_table_of_contents(leaderboard),
    ]
    for table in leaderboard.tables:
        blocks += _render_section(table, pages)
        if table is leaderboard.tables[0]:
            blocks += [
                markdown.format_figure(title, stem)
                for stem, title in list_front_figures(leaderboard).items()
            ]
    if not leaderboard.tables:
        blocks.append(f"No results yet. For a first table, run `{QUICKSTART_COMMAND}`.")
    if layout.QUOTED_PAGE in pages:
        quoted = markdown.format_link("the papers' published figures", layout.QUOTED_PAGE)
        blocks.append(f"Quoted, never ranked: {quoted}.")
    return markdown.join_blocks(*blocks)


def to_markdown(leaderboard: Leaderboard) -> str:
    """Render the tables without links, for pasting into another document."""
    return markdown.join_blocks(
        *(
            block
            for table in leaderboard.tables
            if table.rows
            for block in (
                markdown.format_heading(2, table.title),
                markdown.format_definitions(summary.describe_provenance(table, table.columns)),
                markdown.format_table(build_ranking_table(table), padded=True),
            )
        )
    )


def _render_data_notice(leaderboard: Leaderboard) -> str:
    generated = {
        table.data_label for table in leaderboard.tables if table.data.standing == "generated"
    }
    sentences = []
    if generated:
        names = markdown.escape_text(" and ".join(sorted(generated)))
        sentences.append(
            f"**Generated data ({names}) is not RadioML.** "
            "Do not quote its scores as RadioML scores."
        )
    if not any(table.is_official for table in leaderboard.tables):
        command = summary.RADIOML_COMMAND
        sentences.append(f"There is no RadioML table here. This command makes one: `{command}`")
    return "\n>\n".join(f"> {sentence}" for sentence in sentences)


def _render_table_of_contents(leaderboard: Leaderboard) -> str:
    """List the data, training budget and device of every table, if there are several."""
    if len(leaderboard.tables) < 2:
        return ""
    lines = []
    for table in leaderboard.tables:
        if not (rows := table.rows + table.variants):
            continue
        frames = format_count(table.data.sizes[0], "frame")
        training = f"trained on {frames}" if table.recipe.epochs else "scored without training"
        description = (
            f"{format_count(len(rows), 'model')} {training}, "
            f"on {summary.format_training_devices(rows)}."
        )
        link = markdown.format_link(table.title, f"#{table.name}")
        lines.append(f"- {link}: {markdown.escape_text(description)}")
    return "\n".join([*lines, "", "Compare scores and times only within a table."])


def _render_section(table: Table, pages: Collection[str]) -> Iterator[str]:
    page = layout.FRONT_PAGE
    yield markdown.format_anchor(table.name)
    yield markdown.format_heading(2, table.title)
    yield markdown.format_definitions(summary.describe_provenance(table))
    if table.rows:
        yield markdown.format_table(build_ranking_table(table), layout.get_model_links(page, table))
    elif table.variants and all(row.is_pretraining for row in table.variants):
        yield "Only pre-training without labels has run here. It is not ranked."
    elif table.variants:
        yield "Only variants have run here. They are judged on validation data, and not ranked."
    elif table.num_superseded:
        yield "The code that was last requested has no finished run. Earlier code is not shown."
    targets = {text: layout.get_page_path(table, topic) for topic, text in TOPIC_TITLES.items()}
    yield " · ".join(
        markdown.format_link(text, target) for text, target in targets.items() if target in pages
    )

"""Formats GitHub Markdown, escaping names and descriptions."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache

from amcbench.report.text import TextTable
from amcbench.utils.logging import sanitize_text

# An underscore inside a word, as in tcn_gru, is no markup.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")

# Spaces at which a narrow column must not break: 61.5 ± 0.2, a rank and its mark, 95% interval.
_UNBREAKABLE = re.compile(r" (?=[±≈?%])|(?<=[±%]) ")
_FIGURE = re.compile(r"\n\n\[!\[.*\]\((.*)\.pdf\)$", re.MULTILINE)
_EMPTY_SECTION = re.compile(r"\n\n## .*(?=\n\n## |\n\Z)")


def escape_text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", sanitize_text(text))


@lru_cache(maxsize=10_000)
def _format_cell(text: str) -> str:
    return _UNBREAKABLE.sub("\N{NO-BREAK SPACE}", escape_text(text))


def format_link(text: str, target: str) -> str:
    return f"[{escape_text(text)}]({target})"


def format_anchor(name: str) -> str:
    """Format the target of a `#name` link. `name` must be a slug."""
    return f'<a id="{name}"></a>'


def format_heading(level: int, text: str) -> str:
    return f"{'#' * level} {escape_text(text)}"


def format_definitions(topics: Mapping[str, str]) -> str:
    return "\n".join(
        f"- **{topic}:** {escape_text(fact)}" for topic, fact in topics.items() if fact
    )


def format_figure(description: str, stem: str) -> str:
    """Format the PNG image as a link to the PDF."""
    return f"[!{format_link(description, f'{stem}.png')}]({stem}.pdf)"


def filter_figures(page: str, stems: Collection[str]) -> str:
    """Remove the figures that are not in `stems`, and the sections that become empty."""
    page = _FIGURE.sub(lambda match: match[0] * (match[1] in stems), page)
    return _EMPTY_SECTION.sub("", page)


def format_table(
    text_table: TextTable, links: Mapping[str, str] | None = None, padded: bool = False
) -> str:
    """Format `text_table`. `links` maps `Model` cells to targets; `padded` aligns the columns."""
    lines = [
        [_format_cell(text) for text in text_table.headings],
        [":--"] * text_table.num_label_columns
        + ["--:"] * (len(text_table.headings) - text_table.num_label_columns),
    ]
    for row in text_table.rows:
        cells = [_format_cell(text) for text in row]
        if links and (name := row[column := text_table.headings.index("Model")]) in links:
            cells[column] = format_link(name, links[name])
        lines.append(cells)
    if padded:
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        for cells in lines:
            fill = "-" if cells is lines[1] else " "
            for index, width in enumerate(widths):
                cells[index] = (str.ljust if index < text_table.num_label_columns else str.rjust)(
                    cells[index], width, fill
                )
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    notes = "\n".join(f"- {escape_text(note)}" for note in text_table.notes)
    return f"{body}\n\n{notes}" if notes else body


def join_blocks(*blocks: str) -> str:
    return "\n\n".join(block for block in blocks if block) + "\n"

"""Renders a leaderboard as booktabs tables for pdflatex."""

import math
import re
import textwrap

from amcbench.leaderboard.column import Column
from amcbench.leaderboard.column_names import build_score_column
from amcbench.leaderboard.load import Leaderboard
from amcbench.leaderboard.row import SCORE_NAMES
from amcbench.leaderboard.tables import Table
from amcbench.report import summary
from amcbench.report.ranking import (
    build_difference_columns,
    describe_columns,
    format_cell,
    list_default_costs,
)
from amcbench.utils.files import hash_json, slugify
from amcbench.utils.logging import sanitize_text

_ESCAPES = {
    "\\": r"\textbackslash{}",
    "^": r"\^{}",
    "~": r"\~{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    '"': r'\texttt{"}',
    "±": r"$\pm$",
    "×": r"$\times$",
    "≈": r"$\approx$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "–": "--",
    "−": "$-$",
    **{special: f"\\{special}" for special in "#$%&_{}"},
    # Braces stop ligatures, and stop the line break before a name from reading it as an option.
    **{joining: f"{{{joining}}}" for joining in "[]*`'-"},
}
_HEADING_WIDTH = 10
_SUPPORTED_CHARACTER = re.compile("[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")


def escape_text(text: str) -> str:
    """Escape `text`. A character missing from pdflatex's default fonts becomes its code point."""
    return "".join(
        _ESCAPES.get(character)
        or (character if _SUPPORTED_CHARACTER.match(character) else f"(U+{ord(character):04X})")
        for character in sanitize_text(text)
    )


def to_latex(leaderboard: Leaderboard, name: str = "") -> str:
    """Render every table with ranked rows. If there is only one, `name` is its LaTeX label."""
    tables = [table for table in leaderboard.tables if table.rows]
    use_name = name and len(tables) == 1
    environments = [
        _format_table(table, slugify(name) if use_name else _make_label(table)) for table in tables
    ]
    return "\n".join(["% Needs \\usepackage{booktabs}.", *environments])


def _make_label(table: Table) -> str:
    """Return a LaTeX label that differs between selections from the same table."""
    if not table.is_selection and not table.baseline and not table.columns:
        return table.name
    row_labels = [row.label for row in (*table.rows, table.baseline) if row]
    column_names = [column.name for column in table.columns]
    return f"{table.name}-{hash_json(row_labels + column_names)[:4]}"


def _list_default_columns(table: Table) -> list[Column]:
    # More columns would exceed the page width.
    scores = SCORE_NAMES[: 1 if table.baseline or table.search else 2]
    costs = [cost for cost in list_default_costs(table) if not (cost.device and table.baseline)]
    return [*(build_score_column(table, score) for score in scores), *costs]


def _format_values(table: Table, column: Column) -> list[str]:
    """Format the cells of `column`, with the best in bold unless a run did not converge."""
    eligible = {
        row: mean
        for row in table.rows
        if column.has_direction
        and row.num_converged == len(row.runs)
        and not column.is_lower_bound(row)
        and (mean := column.get_mean(row)) is not None
    }
    best = (min if column.is_cost else max)(eligible.values(), default=math.nan)
    cells = {row: escape_text(format_cell(column, row)) for row in table.rows}
    return [
        rf"\textbf{{{text}}}" if eligible.get(row) == best else text for row, text in cells.items()
    ]


def _format_heading(heading: str) -> str:
    """Escape `heading`, and stack a long one on several lines to keep its column narrow."""
    # textwrap does not break at a no-break space, so the unit stays with its word.
    heading = re.sub(r" %(?: \((.*)\))?$", "\N{NO-BREAK SPACE}(%) \\1", heading)
    wrapped = textwrap.wrap(heading, _HEADING_WIDTH, break_long_words=False, break_on_hyphens=False)
    lines = [escape_text(" ".join(line.split())) for line in wrapped]
    if len(lines) == 1:
        return lines[0]
    return r"\begin{tabular}[b]{@{}r@{}}" + r"\\".join(lines) + r"\end{tabular}"


def _format_table(table: Table, label: str) -> str:
    rows, value_columns = table.rows, table.columns or _list_default_columns(table)
    provenance = summary.describe_provenance(table, value_columns, follows_title=True)
    sentences = [f"{topic}: {fact}" for topic, fact in provenance.items()]
    texts = {
        "Model": [row.name + summary.get_tie_mark(table, row) for row in rows],
        "Seeds": [summary.format_seed_count(row) for row in rows],
        **summary.build_tuned_columns(rows),
    }
    if table.is_selection and set(texts["Seeds"]) == {str(num_seeds := len(rows[0].runs))}:
        del texts["Seeds"]
        sentences.append(
            f"Scores are {f'mean ± sd over {num_seeds} seeds' if num_seeds > 1 else 'of one seed'}."
        )
    elif any(len(row.scored_runs) > 1 for row in rows):
        sentences.append("Scores are mean ± sd over seeds.")
    columns = [
        [_format_heading(heading), *map(escape_text, cells)] for heading, cells in texts.items()
    ]
    for column in value_columns:
        columns.append([_format_heading(column.heading), *_format_values(table, column)])
        if table.baseline and column.snr_indices:
            columns += [
                [escape_text(text.replace("-", "−")) for text in (paired.heading, *paired.cells)]
                for paired in build_difference_columns(table, column)
            ]
    headings, *lines = (" & ".join(cells) + r" \\" for cells in zip(*columns, strict=True))
    caption = " ".join([f"{table.title}.", *sentences, *describe_columns(table, value_columns)])
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\caption{{{escape_text(caption)}}}",
            rf"\label{{tab:{label}}}\smallskip",
            r"\begin{tabular}{l" + "r" * (len(columns) - 1) + "}",
            r"\toprule",
            headings,
            r"\midrule",
            *lines,
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
            "",
        ]
    )

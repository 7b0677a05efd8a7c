"""Renders a leaderboard as a self-contained HTML page, which scripts fill from embedded JSON."""

from importlib.metadata import version
from importlib.resources import files
from string import Template

import msgspec

from amcbench.leaderboard.budget import resolve_default_score
from amcbench.leaderboard.column import Column
from amcbench.leaderboard.load import Leaderboard
from amcbench.leaderboard.tables import Table
from amcbench.report import charts, summary
from amcbench.report.chart_types import COLORS
from amcbench.report.ranking import build_ranking, list_default_costs
from amcbench.utils.logging import sanitize_text


def to_html(leaderboard: Leaderboard) -> str:
    from plotly.offline import get_plotlyjs

    tables = [_serialize_table(table) for table in leaderboard.tables if table.rows]
    data = {"tables": tables, "colors": COLORS, "num_checked": charts.NUM_HIGHLIGHTED}
    page, figures_script, page_script = (
        files("amcbench.report").joinpath(name).read_text(encoding="utf-8")
        for name in ("page.html", "page_figures.js", "page.js")
    )
    return Template(page).substitute(
        # Escape "<" so that a name cannot close the script element.
        data=msgspec.json.encode(data).decode().replace("<", r"\u003c"),
        version=version("amcbench"),
        plotly=get_plotlyjs(),
        script=figures_script + page_script,
    )


def _serialize_table(table: Table) -> dict[str, object]:
    columns, notes = build_ranking(table)
    costs = {
        cost.heading: cost
        for cost in (*table.columns, *list_default_costs(table))
        if cost.is_cost and any(map(cost.get_mean, table.rows))
    }
    return {
        "name": table.name,
        "title": sanitize_text(charts.format_source(table)),
        "provenance": summary.describe_provenance(table, table.columns),
        "models": [row.name for row in table.rows],
        "columns": columns,
        "notes": notes,
        "is_selection": table.is_selection,
        "is_generated": table.data.standing == "generated",
        "classes": table.data.classes,
        "snrs": table.data.snrs,
        "curves": charts.build_snr_chart(table).panels[0].series if table.data.snrs else [],
        "costs": [_serialize_cost(table, cost) for cost in costs.values()],
        "counts": [row.confusion_counts_by_seed.sum(axis=0).tolist() for row in table.rows],
    }


def _serialize_cost(table: Table, cost: Column) -> dict[str, object]:
    """Return the cost plot. The page computes the Pareto front, which depends on its filter."""
    chart = charts.build_tradeoff_chart(table, cost, score=resolve_default_score(table, [cost]))
    indices = {charts.format_point_label(row, cost): index for index, row in enumerate(table.rows)}
    points = [
        {
            "index": indices[point.label],
            "label": point.label,
            "x": point.cost,
            "y": point.accuracy,
            "converged": row.num_converged == len(row.runs),
        }
        for point in chart.points
        for row in [table.rows[indices[point.label]]]
    ]
    labels = {"heading": cost.heading, "x_label": chart.x_label, "y_label": chart.y_label}
    return {"name": cost.name, **labels, "points": points}

"""Lists the figures of a leaderboard's pages, and computes those that only the pages show."""

from collections.abc import Callable, Iterator
from functools import partial

from amcbench.leaderboard.column_names import build_time_column, resolve_column
from amcbench.leaderboard.evaluations import EvaluationGroup, group_by_impairment
from amcbench.leaderboard.load import Leaderboard
from amcbench.leaderboard.papers import get_sweep_values, select_sweep_rows
from amcbench.leaderboard.reproduction import (
    Reproduction,
    build_reproductions,
)
from amcbench.leaderboard.row import Row, ScoreName
from amcbench.leaderboard.tables import Table
from amcbench.plugin.components import Paper, Sweep
from amcbench.report import layout, summary
from amcbench.report.chart_types import Chart, DumbbellChart, HeatmapChart, LineChart, Panel, Series
from amcbench.report.charts import (
    NUM_HIGHLIGHTED,
    build_snr_chart,
    build_tradeoff_chart,
    build_training_chart,
    compute_confusion_percentages,
    format_source,
    to_percentages,
)

REPRODUCTION_TOPIC, REPRODUCTION_TITLE = "reproduction", "Measured and published accuracy"
ChartBuilder = Callable[[], Chart]


def list_charts(leaderboard: Leaderboard, snr: float | None = None) -> dict[str, ChartBuilder]:
    """Map each figure's path, without a suffix, to a function that builds its chart."""
    if snr is None:
        snr = next(
            (
                paper.confusion_snr
                for paper in leaderboard.papers
                if paper.confusion_snr is not None
            ),
            0.0,
        )
    charts: dict[str, ChartBuilder] = {}
    for table in leaderboard.tables:
        for topic, title, build_chart in _iterate_overviews(table):
            charts[layout.get_figure_path(table, topic)] = partial(build_chart, title)
        if reproductions := build_reproductions(table, leaderboard.papers):
            charts[layout.get_figure_path(table, REPRODUCTION_TOPIC)] = partial(
                _build_reproduction_chart, table, reproductions[0]
            )
        for row in table.rows:
            get_path = partial(layout.get_model_figure_path, table, row)
            if table.recipe.epochs:
                charts[get_path("training")] = partial(build_training_chart, table, row)
            charts[get_path("confusion")] = partial(_build_confusion_chart, table, row, snr)
        for name, sweeps in group_by_impairment(table.sweeps).items():
            charts[layout.get_impairment_figure_path(table, name)] = partial(
                _build_impairment_chart, table, sweeps
            )
        for paper in leaderboard.papers:
            for sweep in paper.sweeps:
                if rows := select_sweep_rows(sweep, table):
                    name = layout.get_figure_path(table, get_sweep_topic(paper, sweep))
                    charts[name] = partial(_build_sweep_chart, table, sweep, rows)
    return charts


def list_overview_topics(table: Table) -> dict[str, str]:
    """Map the topic of each overview figure of `table` to its title, most important first."""
    return {topic: title for topic, title, _ in _iterate_overviews(table)}


def list_front_figures(leaderboard: Leaderboard) -> dict[str, str]:
    """Map the path of each front-page figure to its title. All are of the first table."""
    if not leaderboard.tables:
        return {}
    table = leaderboard.tables[0]
    topics = list(list_overview_topics(table).items())[:2]
    topics += [(REPRODUCTION_TOPIC, REPRODUCTION_TITLE)] * bool(
        build_reproductions(table, leaderboard.papers)
    )
    return {layout.get_figure_path(table, topic): title for topic, title in topics}


def get_sweep_topic(paper: Paper, sweep: Sweep) -> str:
    return f"sweep-{layout.make_file_stem(paper.name)}-{paper.sweeps.index(sweep) + 1}"


def _iterate_overviews(table: Table) -> Iterator[tuple[str, str, Callable[[str], Chart]]]:
    has_snrs = bool(table.rows and table.data.snrs)
    if has_snrs:
        yield "snr", "Accuracy against SNR", partial(build_snr_chart, table)
    if any(row.cost.macs for row in table.rows):
        yield (
            "flops",
            "Accuracy against FLOPs",
            partial(build_tradeoff_chart, table, resolve_column(table, "flops")),
        )
    for device, name in table.device_names.items():
        cost = build_time_column(table, device)
        yield (
            cost.name,
            f"Accuracy against {name} time",
            partial(build_tradeoff_chart, table, cost),
        )
    if has_snrs and len(table.rows) > NUM_HIGHLIGHTED:
        yield (
            "snr-all",
            "Accuracy (%) of every model at each SNR",
            partial(_build_snr_heatmap, table),
        )


def _build_snr_heatmap(table: Table, title: str) -> HeatmapChart:
    snrs, rows = [f"{snr:g}" for snr in table.data.snrs], table.rows
    rates = [to_percentages(row.get_accuracy_by_snr()) for row in rows]
    return HeatmapChart(
        title, format_source(table), "SNR (dB)", "", snrs, [row.name for row in rows], {"": rates}
    )


def _build_reproduction_chart(table: Table, reproduction: Reproduction) -> DumbbellChart:
    pairs = reproduction.pairs
    sides = {
        f"Measured on {table.data.name}": to_percentages(pair.measured for pair in pairs),
        f"Quoted from papers, on the real {table.data.imitates}": to_percentages(
            pair.quoted for pair in pairs
        ),
    }
    x_label = f"{summary.format_accuracy_title(reproduction.metric.snr)} (%)"
    return DumbbellChart(
        REPRODUCTION_TITLE, format_source(table), x_label, [pair.row.name for pair in pairs], sides
    )


def _build_confusion_chart(table: Table, row: Row, snr: float) -> HeatmapChart:
    snrs, classes = table.data.snrs, table.data.classes
    panels = {"All test frames": compute_confusion_percentages(row, table.all_snr_indices)}
    if snrs:
        nearest = min(snrs, key=lambda label: abs(label - snr))
        panels[f"At {nearest:g} dB"] = compute_confusion_percentages(row, [snrs.index(nearest)])
    title = f"Confusion of {row.name} (% of each true class)"
    return HeatmapChart(title, format_source(table), "Predicted", "True", classes, classes, panels)


def _build_sweep_chart(table: Table, sweep: Sweep, sweep_rows: list[Row]) -> LineChart:
    """Plot the first option on the x axis, with a line for each combination of the others."""
    x_option, *other_options = sweep.options
    names = list(dict.fromkeys(str(get_sweep_values(sweep, row)[0]) for row in sweep_rows))
    precisions = {row.runs[0].spec.recipe.precision for row in sweep_rows}
    lines: dict[str, list[Row]] = {}
    for row in sweep_rows:
        label = [
            f"{option}={value}"
            for option, value in zip(other_options, get_sweep_values(sweep, row)[1:], strict=True)
        ]
        label += [row.runs[0].spec.recipe.precision] * (len(precisions) > 1)
        lines.setdefault(", ".join(label) or sweep.model, []).append(row)

    def build_panel(y_label: str, score: ScoreName) -> Panel:
        series = []
        for style, (label, rows) in enumerate(sorted(lines.items())):
            x = [names.index(str(get_sweep_values(sweep, row)[0])) for row in rows]
            series.append(
                Series(
                    label,
                    x,
                    to_percentages(row.get_validation_score(score).mean for row in rows),
                    style,
                )
            )
        return Panel(y_label, series)

    panels = [
        build_panel("Validation accuracy (%)", "accuracy"),
        build_panel("Validation F1 (%)", "f1"),
    ]
    return LineChart(sweep.title, format_source(table), x_option, panels, names)


def _build_impairment_chart(table: Table, sweeps: list[EvaluationGroup]) -> LineChart:
    levels = sweeps[0].trial.levels
    # Insert the unimpaired point between negative and positive levels, or else first.
    unimpaired_index = sum(level < 0 for level in levels) if max(levels) > 0 else 0
    names = [f"{level:g}" for level in levels]
    names.insert(unimpaired_index, "none")
    # A model keeps its color in every impairment's figure.
    swept_labels = {sweep.label for sweep in table.sweeps}
    ranked_labels = [row.marked_label for row in table.rows if row.marked_label in swept_labels]
    series = []
    for sweep in sweeps:
        rates, rank = (
            [point.mean for point in sweep.get_level_scores("accuracy")],
            ranked_labels.index(sweep.label),
        )
        rates.insert(unimpaired_index, sweep.get_score("accuracy").mean)
        style = rank if rank < NUM_HIGHLIGHTED else None
        series.append(Series(sweep.label, list(range(len(names))), to_percentages(rates), style))
    title, unit = f"Accuracy under {sweeps[0].impairment}", sweeps[0].trial.unit
    return LineChart(
        title, format_source(table), f"Level ({unit})", [Panel("Test accuracy (%)", series)], names
    )

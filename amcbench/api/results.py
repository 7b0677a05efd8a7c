"""Tables, figures and comparisons of finished runs. Only a plot of embeddings needs torch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from amcbench.api.arguments import (
    DatasetArgument,
    PathArgument,
    create_dataframe,
    open_dataset,
    validate_arguments,
)
from amcbench.api.research import Outputs, outputs
from amcbench.runs.config import DEFAULT_OUT
from amcbench.utils.errors import InputError, NoResultsError, suggest_name
from amcbench.utils.files import write_atomically
from amcbench.utils.logging import log, sanitize_text
from amcbench.utils.options import split_comma_list

if TYPE_CHECKING:
    from pandas import DataFrame

    from amcbench.leaderboard.budget import BudgetArgument
    from amcbench.leaderboard.compare import Comparison
    from amcbench.leaderboard.labels import RowReference
    from amcbench.leaderboard.load import Leaderboard
    from amcbench.leaderboard.query import Selectors
    from amcbench.leaderboard.row import Row
    from amcbench.leaderboard.selection import RowSelection
    from amcbench.models.resolve import Models
    from amcbench.models.user.arguments import ModelLike
    from amcbench.report.chart_types import Plot

FORMATS_BY_SUFFIX = {
    ".md": "markdown",
    ".json": "json",
    ".csv": "csv",
    ".tex": "latex",
    ".html": "html",
}
PLOT_KINDS = ("snr", "confusion", "cost", "embedding", "data", "scenario", "training")
_KINDS_BY_PLOT_OPTION = {
    "against": ("cost", "data"),
    "score": ("cost", "scenario", "training"),
    "budget": ("cost",),
    "scenario": ("scenario",),
    "snr": ("snr", "confusion", "cost", "embedding", "data"),
}
PLOT_SUFFIXES = (".pdf", ".png", ".svg", ".csv")


@validate_arguments
def leaderboard(
    out: PathArgument = DEFAULT_OUT,
    *,
    models: Models | None = None,
    names: str | Sequence[str] = (),
    baseline: ModelLike | None = None,
    columns: str | Sequence[str] | None = None,
    budget: str | Mapping[str, float | str] | None = None,
    format: str | None = None,
    to: PathArgument | None = None,
    force: bool = False,
    figures: bool = True,
    front_figures_only: bool = False,
    snr: float | None = None,
    dataset: DatasetArgument | None = None,
    **selectors: Unpack[Selectors],
) -> DataFrame | str:
    """Return the ranked rows or, given a `format` and no file `to` write, the table's text.

    The pages under `out` are written only if no rows, columns, table, format or file are selected.
    """
    from amcbench.report.formats import to_dataframe

    board, text = create_report(
        out, force, figures, front_figures_only, models, names, baseline, format, to, snr, dataset,
        columns, budget, **selectors,
    )  # fmt: skip
    return to_dataframe(board) if text is None else text


def create_report(
    out: PathArgument,
    force: bool,
    figures: bool,
    front_figures_only: bool,
    models: Models | None = None,
    names: str | Sequence[str] = (),
    baseline: ModelLike | None = None,
    format: str | None = None,
    to: PathArgument | None = None,
    snr: float | None = None,
    dataset: DatasetArgument | None = None,
    columns: str | Sequence[str] | None = None,
    budget: BudgetArgument | None = None,
    **selectors: Unpack[Selectors],
) -> tuple[Leaderboard, str | None]:
    """Write the pages or format the selected rows, for `leaderboard` and its command.

    Return the leaderboard and, unless it was written to a file, its text in `format`.
    """
    from amcbench.leaderboard.budget import parse_budget, parse_column_names, select_columns
    from amcbench.leaderboard.load import Leaderboard, load_leaderboard
    from amcbench.leaderboard.query import NO_RESULTS_MESSAGE
    from amcbench.report.formats import format_leaderboard
    from amcbench.report.publish import check_destination, publish_leaderboard

    out = Path(out)
    selectors.setdefault("trained_on", _get_dataset_name(dataset))
    is_filtered = any(value is not None for value in (models, baseline, *selectors.values()))
    column_names, limits = parse_column_names(columns), parse_budget(budget)
    if not (is_filtered or names or column_names or limits or format or to):
        return publish_leaderboard(out, figures, snr, front_figures_only), None
    if snr is not None:
        raise InputError(
            "--snr selects only the pages' confusion matrices, and does not filter a table. "
            f"For the accuracy at that SNR, give --columns accuracy@{snr:g}."
        )
    if to:
        check_destination(to := Path(to), out, force)
        if not (format := format or FORMATS_BY_SUFFIX.get(to.suffix.lower())):
            raise InputError(
                f"End {to} in one of {', '.join(FORMATS_BY_SUFFIX)}, or give --format."
            )
    if format and format not in FORMATS_BY_SUFFIX.values():
        raise InputError(
            f"There is no format {format!r}. {suggest_name(format, FORMATS_BY_SUFFIX.values())}"
        )
    board = load_leaderboard(out)
    if is_filtered or names:
        board = Leaderboard(
            (
                _select_rows(
                    out, board, _to_model_list(models), names, baseline, selectors
                ).build_table(),
            ),
            (),
            {},
        )
    if not board.tables and (to or not board.papers):
        raise NoResultsError(NO_RESULTS_MESSAGE)
    if column_names or limits:
        board = Leaderboard(select_columns(board.tables, column_names, limits), (), {})
    if to and format:
        write_atomically(Path(to), format_leaderboard(board, format, Path(to).stem).encode())
        return board, None
    return board, format_leaderboard(board, format) if format else None


@validate_arguments
def plot(
    kind: str,
    models: Models | None = None,
    *,
    names: str | Sequence[str] = (),
    baseline: ModelLike | None = None,
    to: PathArgument | Sequence[PathArgument] = (),
    force: bool = False,
    size: str | None = None,
    snr: str | float | None = None,
    against: str | None = None,
    score: str | None = None,
    scenario: str | None = None,
    budget: str | Mapping[str, float | str] | None = None,
    frames: int = 2000,
    seed: int | None = None,
    data: PathArgument | None = None,
    out: PathArgument = DEFAULT_OUT,
    dataset: DatasetArgument | None = None,
    **selectors: Unpack[Selectors],
) -> DataFrame:
    """Draw a figure into each file in `to`, by its suffix, and return the figure's points."""
    from amcbench.leaderboard.budget import parse_budget, resolve_cost_axes, set_budget
    from amcbench.leaderboard.column_names import parse_snr_indices
    from amcbench.leaderboard.load import load_leaderboard
    from amcbench.leaderboard.scenario_columns import resolve_scenario_score
    from amcbench.report import plot_output, plots
    from amcbench.report.charts import NUM_HIGHLIGHTED
    from amcbench.report.publish import check_destination

    if kind not in PLOT_KINDS:
        raise InputError(f"There is no plot {kind!r}. {suggest_name(kind, PLOT_KINDS)}")
    option_values = {
        "against": against,
        "score": score,
        "budget": budget,
        "scenario": scenario,
        "snr": snr,
    }
    for option, kinds in _KINDS_BY_PLOT_OPTION.items():
        if option_values[option] is not None and kind not in kinds:
            listed = " and ".join(filter(None, [", ".join(kinds[:-1]), kinds[-1]]))
            raise InputError(f"--{option} is for `plot` {listed}. Leave it out of {kind}.")
    out, figure_size = Path(out), plot_output.parse_size(size)
    paths = [Path(to)] if isinstance(to, str | PathLike) else [Path(path) for path in to]
    for path in paths:
        if path.suffix.lower() not in PLOT_SUFFIXES:
            raise InputError(f"End {path} in one of {', '.join(PLOT_SUFFIXES)}.")
        check_destination(path, out, force)
    selectors.setdefault(
        "trained_on", _get_dataset_name(dataset, data, load_data=kind == "embedding")
    )
    requested_models = _to_model_list(models)
    selection = _select_rows(
        out, load_leaderboard(out), requested_models, names, baseline, selectors
    )
    if kind == "scenario":
        selection = selection.filter_by_scenario(scenario)
    curve = selection.build_curve(against) if kind == "data" else None
    ranking = curve.table if curve else selection.build_table()
    ranking = set_budget(ranking, parse_budget(budget))
    snr_range = None if snr is None else str(snr)
    rows, snrs = ranking.rows, parse_snr_indices(ranking, snr_range)

    def compute_outputs(row: Row, max_frames: int) -> Outputs:
        # A record stores no path, so a model from a file is rebuilt from the user's argument.
        model = dict(zip(reversed(rows), reversed(requested_models), strict=False)).get(row)
        model = model or (baseline if row is ranking.baseline else None) or row.label
        return outputs(
            model, dataset, data=data, out=out, seed=seed, frames=max_frames, table=ranking.name
        )

    chart: Plot
    notes: list[str] = []
    if curve:
        against = curve.setting.replace("-", "_")
        rows = tuple(row for series in curve.points.values() for row in series.values())
        chart = plots.build_setting_plot(curve, plots.assign_styles(out, ranking), snrs)
    elif kind == "snr":
        chart = plots.build_snr_plot(ranking, plots.assign_styles(out, ranking), snrs)
    elif kind == "cost":
        has_styles = ranking.is_selection or len(rows) <= NUM_HIGHLIGHTED
        styles = plots.assign_styles(out, ranking) if has_styles else None
        cost, score_column = resolve_cost_axes(ranking, against, score, snr_range)
        chart = plots.build_cost_plot(ranking, cost, score_column, styles)
        against, score, notes = cost.name, score_column.name, [cost.note, score_column.note]
    elif kind == "scenario":
        results = resolve_scenario_score(ranking, scenario, score)
        chart = plots.build_scenario_plot(ranking, results, plots.assign_styles(out, ranking))
        against, score = "level" if results.first.trial.levels else "snr", results.score
        rows, notes = tuple(results.results), [results.describe()]
    elif kind == "training":
        against, score = "epoch", score or "validation_accuracy"
        chart = plots.build_training_plot(ranking, score, plots.assign_styles(out, ranking))
    elif kind == "confusion":
        chart = plots.build_confusion_plot(ranking, snrs)
    else:
        chart = plots.build_embedding_plot(ranking, compute_outputs, snrs, frames)
    points = plot_output.export_points(chart, against or kind, score or "accuracy")
    plot_output.save_plot(chart, points, paths, figure_size)
    sentences = [*plot_output.build_caption(ranking, rows, chart, snrs), *filter(None, notes)]
    log.info("For the caption: %s", sanitize_text(" ".join(dict.fromkeys(sentences))))
    return create_dataframe(points)


@validate_arguments
def compare(
    a: ModelLike,
    b: ModelLike,
    out: PathArgument = DEFAULT_OUT,
    *,
    dataset: DatasetArgument | None = None,
    **selectors: Unpack[Selectors],
) -> Comparison:
    """Test two rows against each other: see the result's `frame` and `verdict`.

    Where several tables hold both, select by `dataset`, `recipe`, `epochs`, `split` or `per_cell`.
    """
    from amcbench.leaderboard.compare import compare_rows
    from amcbench.leaderboard.load import load_leaderboard
    from amcbench.leaderboard.query import Query

    board = load_leaderboard(Path(out))
    selectors.setdefault("trained_on", _get_dataset_name(dataset))
    ranking, rows = Query(Path(out), board.tables).select_table(
        [_to_row_reference(a), _to_row_reference(b)], selectors, "--dataset"
    )
    return compare_rows(ranking, *rows)


def _get_dataset_name(
    dataset: DatasetArgument | None, data: PathArgument | None = None, load_data: bool = False
) -> str | None:
    """Return the name in the records: a file's base name, or the label of the loaded data."""
    if dataset is None:
        return None
    if isinstance(dataset, str | PathLike) and not load_data:
        return Path(dataset).name

    return open_dataset(dataset, data).label


def _to_model_list(models: Any) -> list[ModelLike]:

    if isinstance(models, str | list | tuple):
        return list(split_comma_list(models))
    return [] if models is None else [models]


def _select_rows(
    out: Path,
    board: Leaderboard,
    models: Sequence[ModelLike],
    names: str | Sequence[str],
    baseline: ModelLike | None,
    selectors: Selectors,
) -> RowSelection:
    from amcbench.leaderboard.query import Query
    from amcbench.leaderboard.selection import RowSelection

    return RowSelection(
        Query(out, board.tables),
        [_to_row_reference(model) for model in models],
        [str(name) for name in split_comma_list(names)],
        None if baseline is None else _to_row_reference(baseline),
        selectors,
    )


def _to_row_reference(model: ModelLike) -> RowReference:
    from amcbench.leaderboard.labels import RowReference

    if isinstance(model, str):
        return RowReference.parse(model)
    from amcbench.inference.load import to_row_reference

    return to_row_reference(model)

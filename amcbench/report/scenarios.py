"""The tables and the exported rows of scenarios' results."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from amcbench.leaderboard.evaluations import EvaluationGroup
from amcbench.records.record import ScoreSeries
from amcbench.report.evaluations import get_evaluation_notes
from amcbench.report.text import TextTable, format_measurement, format_percent

BY_SNR_SUFFIX = "_by_snr"
RESERVED_FIELDS = frozenset(
    [
        "model",
        "dataset",
        "seeds",
        "scenario",
        "impairment",
        "level",
        "unit",
        "unimpaired",
        "frames",
        "seen_frames",
        "unanswered",
        "classes",
        "left_out",
        "absent",
        "adaptations",
    ]
)
"""The fields of an exported row that are not scores."""


def export_scenario_levels(result: EvaluationGroup) -> list[dict[str, Any]]:
    """Return the scenario's fields of one exported row per level."""
    rows = []
    for index, level in enumerate(result.trial.levels or [None]):
        row: dict[str, Any] = {"scenario": result.scenario}
        if result.impairment:
            row["impairment"] = result.impairment
        row |= {"level": level, "unit": result.trial.unit}
        for name, series in result.series.items():
            score = result.get_level_scores(name)[index]
            row |= {name: score.mean, f"{name}_sd": score.sd}
            if series.by_snr:
                by_seed = [seed.by_snr[index] for seed in result.get_seed_series(name)]
                row[name + BY_SNR_SUFFIX] = {
                    snr: fmean(scores[snr] for scores in by_seed if snr in scores)
                    for snr in by_seed[0]
                }
        rows.append(row | {"unimpaired": result.get_score("accuracy").mean})
    return rows


def build_scenario_tables(results: Sequence[EvaluationGroup]) -> dict[str, TextTable]:
    """Tabulate one scenario, by title: a table per score if it has levels, or else one table."""
    first = results[0]
    all_series = {name: series for result in results for name, series in result.series.items()}

    def build_table(headings: list[str], scores: list[ScoreSeries], notes: list[str]) -> TextTable:
        rows = [
            [
                result.label,
                format_percent(result.get_score("accuracy").mean, 1),
                *(cell for series in scores for cell in _format_levels(result, series)),
            ]
            for result in results
        ]
        return TextTable(["Model", "Unimpaired %", *headings], rows, notes=notes)

    # The table of all impairments carries their notes.
    notes = [] if first.impairment else get_evaluation_notes(results)
    if names := [name for name, series in all_series.items() if series.higher_is_better is False]:
        notes.append(f"Lower is better for {' and '.join(names)}.")
    if not first.trial.levels:
        headings = list(map(_format_heading, all_series.values()))
        return {first.scenario: build_table(headings, list(all_series.values()), notes)}
    headings = [f"{level:g}" for level in first.trial.levels]
    unit = f" ({first.trial.unit})" if first.trial.unit else ""
    *_, last_name = all_series
    return {
        f"{_format_title(series)} under {first.scenario}{unit}": build_table(
            headings, [series], notes if name == last_name else []
        )
        for name, series in all_series.items()
    }


def _format_heading(series: ScoreSeries) -> str:
    """Append the unit, unless the name ends with it, as `latency_ms` does."""
    return series.name if series.name.endswith(series.unit) else f"{series.name} {series.unit}"


def _format_title(series: ScoreSeries) -> str:
    heading = _format_heading(series).replace("_", " ")
    return heading[0].upper() + heading[1:]


def _format_levels(result: EvaluationGroup, series: ScoreSeries) -> list[str]:
    means: list[float | None] = [score.mean for score in result.get_level_scores(series.name)]
    return [
        format_percent(mean, 1) if series.unit == "%" else format_measurement(mean)
        for mean in means or [None] * (len(result.trial.levels) or 1)
    ]

"""Builds columns from the stored scores of any scenario."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from amcbench.leaderboard.column import Column
from amcbench.leaderboard.evaluations import (
    EvaluationGroup,
    filter_averaged_sweeps,
    group_by_impairment,
    group_complete_sweeps,
    select_scenario_results,
)
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.statistics import compute_mean_std
from amcbench.leaderboard.tables import Table
from amcbench.utils.errors import InputError, suggest_name
from amcbench.utils.logging import format_count
from amcbench.utils.options import (
    format_range,
    parse_list,
    parse_literal,
    parse_range,
    split_options,
)


@dataclass(frozen=True)
class ScenarioScore:
    """One score of one scenario, with the results of a table's rows."""

    score: str
    results: dict[Row, EvaluationGroup]

    @property
    def first(self) -> EvaluationGroup:
        """The first row's result. The others have the same levels, scores and frame count."""
        return next(iter(self.results.values()))

    @property
    def name(self) -> str:
        return f"{self.first.scenario}.{self.score}"

    def build_column(self, name: str, level_range: str | None = None) -> Column:
        """Return the column of the mean over the levels in `level_range`, or over all levels."""
        trial, series = self.first.trial, self.first.series[self.score]
        indices, levels = self._select_levels(level_range), ""
        if trial.levels:
            selected = [trial.levels[index] for index in indices]
            levels = format_range(min(selected), max(selected), trial.unit)
        values = {
            row: compute_mean_std(
                fmean(seed.values[index] for index in indices)
                for seed in result.get_seed_series(self.score)
            )
            for row, result in self.results.items()
        }
        label = f"{self.first.scenario} {self.score.removesuffix(f'_{series.unit}')}"
        unit = series.unit * (series.unit != self.score)
        suffix = f" ({levels})" * (level_range is not None)
        is_whole = all(value.mean == round(value.mean) for value in values.values())
        return Column(
            name=name,
            heading=f"{label} {unit}".rstrip() + suffix,
            axis_label=label + f" ({unit})" * bool(unit),
            note=self.describe(levels * (level_range is None and len(indices) > 1)),
            get_value=values.get,
            is_cost=series.higher_is_better is False,
            has_direction=series.higher_is_better is not None,
            scale=100 if series.unit == "%" else 1,
            decimals=2 if series.unit == "%" else 0 if is_whole else None,
            # A size that is the same for every seed needs no "± 0".
            show_sd=series.unit == "%" or any(value.sd for value in values.values()),
            scenario=self.first.scenario,
        )

    def _select_levels(self, level_range: str | None) -> Sequence[int]:
        levels = self.first.trial.levels
        if level_range is None:
            return range(len(levels) or 1)
        low, high = parse_range(level_range)
        if indices := [index for index, level in enumerate(levels) if low <= level <= high]:
            return indices
        labels = ", ".join(f"{level:g}" for level in levels) or "none"
        raise InputError(f"{self.first.scenario} has no level {level_range}. Its levels: {labels}.")

    def describe(self, averaged_levels: str = "") -> str:
        frames = format_count(self.first.first.frames, "test frame")
        note = f"{self.first.scenario} was scored on {frames}"
        note += f", and is the mean over its levels from {averaged_levels}" * bool(averaged_levels)
        if incomplete := [
            f"{row.name} ({len(result.evaluations)} of {len(row.scored_runs)})"
            for row, result in self.results.items()
            if len(result.evaluations) < len(row.scored_runs)
        ]:
            note += f", with fewer seeds for {', '.join(incomplete)}"
        series = self.first.series.values()
        if any(other.unit == "ms" for other in series):
            machines = {
                evaluation.hardware.name
                for result in self.results.values()
                for evaluation in result.evaluations
            }
            note += f". Its times are from {' and '.join(sorted(machines))}"
            note += ", so they are not comparable" * (len(machines) > 1)
        return f"{note}."


def list_scenario_scores(table: Table) -> list[ScenarioScore]:
    """List the scores that any row has. Each scenario's headline score precedes its others."""
    scores = []
    for groups in select_scenario_results(table.evaluation_groups).values():
        by_label = {group.label: group for group in groups}
        results = {
            row: by_label[row.marked_label] for row in table.rows if row.marked_label in by_label
        }
        scores += [ScenarioScore(score, results) for score in groups[0].series if results]
    return scores


def find_scenario_score(table: Table, name: str) -> ScenarioScore | None:
    """Find `SCENARIO` (its headline score), `SCENARIO.SCORE`, or a `SCORE` of one scenario."""
    scores = list_scenario_scores(table)

    def filter_scenario(scenario: str) -> list[ScenarioScore]:
        key = _get_scenario_key(scenario)
        return [score for score in scores if _get_scenario_key(score.first.scenario) == key]

    if matches := filter_scenario(name):
        return matches[0]
    scenario, _, score_name = name.rpartition(".")
    if by_name := {score.score: score for score in filter_scenario(scenario)}:
        if score_name not in by_name:
            hint = suggest_name(score_name, by_name)
            raise InputError(f"{scenario} has no score {score_name!r}. {hint}")
        return by_name[score_name]
    matches = [score for score in scores if score.score == name]
    if len(matches) > 1:
        names = " or ".join(score.name for score in matches)
        raise InputError(f"Several scenarios have the score {name!r}. Write {names}.")
    return next(iter(matches), None)


def resolve_scenario_score(table: Table, scenario: str | None, score: str | None) -> ScenarioScore:
    """Return `score`, or else the headline, of `scenario`, which may be None if there is one."""
    names = {candidate.first.scenario for candidate in list_scenario_scores(table)}
    if not names:
        raise InputError("These models have no scenario. Run `amcbench evaluate --scenario` first.")
    if scenario is None and len(names) > 1:
        raise InputError(f"Give --scenario with one of: {', '.join(sorted(names))}.")
    scenario = scenario or min(names)
    if match := find_scenario_score(table, f"{scenario}.{score}" if score else scenario):
        return match
    raise InputError(f"These models have no scenario {scenario!r}. {suggest_name(scenario, names)}")


def _get_scenario_key(text: str) -> object:
    """Return a key that ignores the order of options and the notation of their numbers."""
    name, options = split_options(text)
    return name, {
        option: parse_list(value) or parse_literal(value) for option, value in options.items()
    }


def build_impaired_column(table: Table) -> Column | None:
    """Return the mean accuracy under all impairments, or None if no row has it."""
    values = {
        label: compute_mean_std(
            fmean(fmean(series.values) for series in seed_series)
            for seed_series in zip(
                *(sweep.get_seed_series("accuracy") for sweep in sweeps), strict=True
            )
        )
        for label, sweeps in group_complete_sweeps(table.sweeps).items()
    }
    if not any(row.marked_label in values for row in table.rows):
        return None
    frames = format_count(table.sweeps[0].first.frames, "test frame")
    averaged = group_by_impairment(filter_averaged_sweeps(table.sweeps))
    note = (
        f"Impaired is the mean accuracy on {frames} under "
        f"{format_count(len(averaged), 'receiver impairment')}"
    )
    if excluded := sorted(group_by_impairment(table.sweeps).keys() - averaged.keys()):
        note += f", not counting {', '.join(excluded)}"
    return Column(
        name="impaired",
        heading="Impaired %",
        axis_label="Impaired accuracy (%)",
        note=f"{note}.",
        get_value=lambda row: values.get(row.marked_label),
        scale=100,
        decimals=1,
    )

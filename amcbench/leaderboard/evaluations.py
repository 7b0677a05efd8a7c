"""Averages evaluations over seeds, and selects those that are comparable."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from amcbench.leaderboard.labels import group_by
from amcbench.leaderboard.row import ScoreName
from amcbench.leaderboard.statistics import MeanStd, compute_mean_std
from amcbench.records.record import Evaluation, EvaluationSpec, ScoreSeries
from amcbench.utils.files import hash_json


@dataclass(frozen=True)
class EvaluationGroup:
    """One model's evaluations with the same spec, one for each seed."""

    label: str
    evaluations: tuple[Evaluation, ...]

    @property
    def first(self) -> Evaluation:
        """The first seed's evaluation. The others differ only in their predictions."""
        return self.evaluations[0]

    @property
    def trial(self) -> EvaluationSpec:
        return self.first.trial

    @property
    def scenario(self) -> str:
        """The scenario's name with any overridden options, or an empty string."""
        return self.trial.scenario.name if self.trial.scenario else ""

    @property
    def impairment(self) -> str:
        return self.scenario if self.first.is_impairment else ""

    @property
    def series(self) -> dict[str, ScoreSeries]:
        """The first seed's scores by name, which give each score's unit and direction."""
        return {series.name: series for series in self.first.scenario_scores}

    def get_score(self, name: ScoreName) -> MeanStd:
        """Return a score of the same frames without the scenario."""
        return compute_mean_std(getattr(evaluation.scores, name) for evaluation in self.evaluations)

    def get_seed_series(self, name: str) -> list[ScoreSeries]:
        return [
            series
            for evaluation in self.evaluations
            for series in evaluation.scenario_scores
            if series.name == name
        ]

    def get_level_scores(self, name: str) -> list[MeanStd]:
        """Return the scenario's score `name` over the seeds, for each level."""
        by_seed = (series.values for series in self.get_seed_series(name))
        return [compute_mean_std(values) for values in zip(*by_seed, strict=True)]

    def count_predictions(self, class_name: str) -> Counter[str]:
        return sum(
            (Counter(evaluation.answers[class_name]) for evaluation in self.evaluations), Counter()
        )


def filter_averaged_sweeps(sweeps: Sequence[EvaluationGroup]) -> list[EvaluationGroup]:
    return [sweep for sweep in sweeps if sweep.first.is_averaged]


def compute_impaired_accuracy(sweeps: Sequence[EvaluationGroup]) -> float:
    """Average one model's accuracy over each impairment's levels, then over the impairments."""
    return fmean(
        fmean(point.mean for point in sweep.get_level_scores("accuracy")) for sweep in sweeps
    )


def group_by_impairment(sweeps: Sequence[EvaluationGroup]) -> dict[str, list[EvaluationGroup]]:
    return group_by(sweeps, lambda sweep: sweep.impairment)


def group_complete_sweeps(sweeps: Sequence[EvaluationGroup]) -> dict[str, list[EvaluationGroup]]:
    """Group `sweeps` by label, keeping models with every averaged impairment on the same seeds."""
    sweeps = filter_averaged_sweeps(sweeps)
    num_impairments = len({sweep.impairment for sweep in sweeps})
    return {
        label: model_sweeps
        for label, model_sweeps in group_by(sweeps, lambda sweep: sweep.label).items()
        if len(model_sweeps) == num_impairments
        and len(
            {tuple(evaluation.key for evaluation in sweep.evaluations) for sweep in model_sweeps}
        )
        == 1
    }


def select_comparable_sweeps(results: Sequence[EvaluationGroup]) -> list[EvaluationGroup]:
    """Select test-split sweeps with the same frame count and, per impairment, the same version."""
    # A name with a colon has changed options.
    sweeps = [
        result
        for result in results
        if result.trial.test_split and result.impairment and ":" not in result.impairment
    ]
    sweeps = _select_most_common(sweeps, lambda sweep: sweep.first.frames)
    return [
        sweep
        for _, same_impairment in sorted(group_by_impairment(sweeps).items())
        for sweep in _select_most_common(same_impairment, _hash_scenario)
    ]


def select_scenario_results(
    results: Sequence[EvaluationGroup],
) -> dict[str, list[EvaluationGroup]]:
    """Group the test-split results by scenario, keeping those with equal frames and code."""
    candidates = [result for result in results if result.trial.test_split and result.scenario]
    return {
        name: _select_most_common(
            group, lambda result: (result.first.frames, _hash_scenario(result))
        )
        for name, group in sorted(group_by(candidates, lambda result: result.scenario).items())
    }


def _hash_scenario(result: EvaluationGroup) -> str:
    return hash_json([result.trial.scenario, result.trial.levels])


def _select_most_common(
    results: Sequence[EvaluationGroup], key: Callable[[EvaluationGroup], object]
) -> list[EvaluationGroup]:
    """Select each model's newest result with the most common `key`. More frames break a tie."""
    counts = Counter(map(key, results))
    ordered = sorted(results, key=lambda result: result.first.finished)
    best = max(
        reversed(ordered),
        key=lambda result: (counts[key(result)], result.first.frames),
        default=None,
    )
    newest = {
        (result.label, result.scenario): result
        for result in ordered
        if best and key(result) == key(best)
    }
    return [result for result in results if newest.get((result.label, result.scenario)) is result]


def group_by_other_dataset(
    results: Sequence[EvaluationGroup], training_data: str
) -> list[list[EvaluationGroup]]:
    """Group the unimpaired results by dataset, excluding the identity `training_data`."""
    unimpaired = [
        result for result in results if not result.scenario and result.trial.data != training_data
    ]
    datasets = sorted({(result.first.data_label, result.trial.data) for result in unimpaired})
    return [
        _select_most_common(
            [result for result in unimpaired if result.trial.data == data],
            lambda result: result.first.frames,
        )
        for data in dict.fromkeys(identity for _, identity in datasets)
    ]

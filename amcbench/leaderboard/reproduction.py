"""Compares accuracy on generated data with published accuracy on the dataset that it imitates."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import correlation
from typing import NamedTuple

from amcbench.leaderboard.papers import compute_metric
from amcbench.leaderboard.row import Row
from amcbench.leaderboard.tables import Table
from amcbench.plugin.components import Metric, Paper

TOLERANCE = 0.015
_MIN_MODELS_FOR_CORRELATION = 4
"""Three models match the published order by chance with probability 1/6."""


class AccuracyPair(NamedTuple):
    row: Row
    measured: float
    quoted: float
    source: str


@dataclass(frozen=True)
class Reproduction:
    metric: Metric
    pairs: Sequence[AccuracyPair]
    """In descending order of published accuracy."""

    @property
    def num_reproduced(self) -> int:
        return sum(round(pair.quoted - pair.measured, 9) <= TOLERANCE for pair in self.pairs)

    @property
    def rank_correlation(self) -> float | None:
        """Spearman's correlation, or None if there are too few distinct values."""
        samples = [pair.measured for pair in self.pairs], [pair.quoted for pair in self.pairs]
        if min(len(set(sample)) for sample in samples) < _MIN_MODELS_FOR_CORRELATION:
            return None
        # scipy.stats takes longer to import than `leaderboard` takes to run.
        ranks = [[sum((x > y) - (x < y) for y in sample) for x in sample] for sample in samples]
        return correlation(*ranks)


def build_reproductions(table: Table, papers: Sequence[Paper]) -> list[Reproduction]:
    """Build a comparison for each SNR range that `papers` report, the full range first.

    The list is empty unless `table` uses the whole of a dataset that imitates another. Each model
    is compared with its first published accuracy.
    """
    if (
        not table.data.imitates
        or table.per_cell
        or table.setting.option_values
        or not table.recipe.epochs
    ):
        return []
    pairs: dict[Metric, dict[Row, AccuracyPair]] = {}
    for paper, paper_table in (
        (candidate, candidate_table)
        for candidate in papers
        for candidate_table in candidate.tables
        if candidate_table.dataset == table.data.imitates
    ):
        columns = (
            index
            for index, metric in enumerate(paper_table.metrics)
            if metric.quantity == "accuracy"
        )
        if (column := next(columns, None)) is None:
            continue
        metric = Metric("Accuracy", "accuracy", paper_table.metrics[column].snr)
        source = f"{paper.name}, {paper_table.title.partition(':')[0]}"
        for row in (row for row in table.rows if row.model.label in paper_table.published):
            quoted = paper_table.published[row.model.label][column]
            if quoted is not None and (measured := compute_metric(metric, table, row)) is not None:
                pairs.setdefault(metric, {}).setdefault(
                    row, AccuracyPair(row, measured, quoted, source)
                )
    return [
        Reproduction(metric, sorted(pairs[metric].values(), key=lambda pair: -pair.quoted))
        for metric in sorted(pairs, key=lambda metric: metric.snr or ())
    ]

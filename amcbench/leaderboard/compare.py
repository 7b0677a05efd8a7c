"""Tests the accuracy difference between two models on the same test frames."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from amcbench.leaderboard.row import Row
from amcbench.leaderboard.statistics import ALPHA, CorrectMask, compute_difference
from amcbench.leaderboard.tables import Table
from amcbench.utils.errors import InputError
from amcbench.utils.logging import format_count

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class ComparedModel:
    model: str
    seeds: int
    converged: int
    accuracies: list[float]
    """The test accuracy of each converged run, or of every run if none converged."""
    accuracy_sd: float | None


@dataclass(frozen=True)
class BandDifference:
    """A's accuracy minus B's on one SNR band, as fractions, with a 95% interval."""

    band: str
    frames: int
    accuracy_a: float
    accuracy_b: float
    difference: float
    low: float
    high: float
    p_value: float


@dataclass(frozen=True)
class Comparison:
    table: str
    data: str
    a: ComparedModel
    b: ComparedModel
    bands: list[BandDifference]
    """All test frames first, then each SNR band."""
    verdict: str

    @property
    def frame(self) -> pandas.DataFrame:
        """`bands`, indexed by band."""
        import pandas

        return pandas.DataFrame(msgspec.to_builtins(self.bands)).set_index("band")


def compare_rows(table: Table, row_a: Row, row_b: Row) -> Comparison:
    if row_a is row_b:
        raise InputError(f"Both names mean {row_a.label}. Name two different models.")
    for row in (row_a, row_b):
        row.require_scores()
        if row in table.variants:
            raise InputError(
                f"{row.label} is a variant (its options were changed), so its test scores stay "
                "unseen. For an ablation, name it in `amcbench leaderboard --models --baseline`."
            )
    correct_a, correct_b = row_a.get_correct_mask(), row_b.get_correct_mask()
    bands = [_compare_band("all", correct_a, correct_b)]
    _, snr_index = row_a.runs[0].get_test_cells()
    for name, indices in table.snr_bands.items():
        if (in_band := np.isin(snr_index, indices)).any():
            bands.append(_compare_band(name, correct_a[:, in_band], correct_b[:, in_band]))
    model_a, model_b = _summarize_row(row_a), _summarize_row(row_b)
    verdict = _format_verdict(model_a, model_b, bands[0])
    return Comparison(table.title, table.data_description, model_a, model_b, bands, verdict)


def _summarize_row(row: Row) -> ComparedModel:
    accuracies = [run.test.accuracy for run in row.scored_runs]
    return ComparedModel(
        row.marked_label,
        len(row.runs),
        row.num_converged,
        accuracies,
        row.get_test_score("accuracy").sd,
    )


def _compare_band(name: str, a: CorrectMask, b: CorrectMask) -> BandDifference:
    difference = compute_difference(a, b)
    accuracies = float(a.mean()), float(b.mean())
    return BandDifference(
        name,
        difference.num_frames,
        *accuracies,
        difference.estimate,
        *difference.get_interval(),
        difference.compute_p_value(),
    )


def _format_verdict(a: ComparedModel, b: ComparedModel, overall: BandDifference) -> str:
    low, high = overall.low, overall.high
    if overall.difference < 0:
        a, b, low, high = b, a, -high, -low
    p_text = format_p_value(overall.p_value)
    evidence = (
        f"{100 * abs(overall.difference):.2f} points (95% interval {100 * low:+z.2f} to "
        f"{100 * high:+z.2f}, p {'= ' * p_text[0].isdigit()}{p_text})"
    )
    num_seeds_a, num_seeds_b = len(a.accuracies), len(b.accuracies)
    run_prefix = "this run of " * (num_seeds_a == num_seeds_b == 1)
    if overall.p_value < ALPHA:
        finding = f"{run_prefix}{a.model} is more accurate than {run_prefix}{b.model} by {evidence}"
    else:
        finding = (
            f"{run_prefix}{a.model} cannot be told from {run_prefix}{b.model}: "
            f"the gap is {evidence}"
        )

    basis = f"on {format_count(overall.frames, 'test frame')}"
    if run_prefix:
        finding = finding[0].upper() + finding[1:]
        basis += ". With one seed each, this compares two runs, not two architectures"
    elif num_seeds_a == num_seeds_b:
        basis += f" and {num_seeds_a} seeds each"
    else:
        basis += (
            f", {format_count(num_seeds_a, 'seed')} of {a.model} and {num_seeds_b} of {b.model}"
        )
        if 1 in (num_seeds_a, num_seeds_b):
            basis += ", assuming that both vary alike from seed to seed"
    failures = [
        f"{side.converged} of {side.seeds} for {side.model}"
        for side in (a, b)
        if side.converged < side.seeds
    ]
    if failures:
        basis += f"; not every run converged ({', '.join(failures)})"
    return f"{finding}, {basis}."


def format_p_value(p: float) -> str:
    return "< 0.0001" if p < 1e-4 else f"{p:.4f}" if p < 0.1 else f"{p:.2f}"

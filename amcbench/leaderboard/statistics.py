"""Confidence intervals and significance tests for accuracy, over test frames and seeds."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

ALPHA = 0.05
CorrectMask = NDArray[np.bool_]
"""Shape [run, test frame]; True where the prediction is correct."""


@dataclass(frozen=True)
class MeanStd:
    """A mean over seeds, with its sample standard deviation if there are several."""

    mean: float
    sd: float | None


def compute_mean_std(values: Iterable[float]) -> MeanStd:
    # fsum is exact, so the pages are identical on every machine.
    samples = list(values)
    mean = math.fsum(samples) / len(samples)
    if len(samples) == 1:
        return MeanStd(mean, None)
    return MeanStd(
        mean, math.sqrt(math.fsum((x - mean) ** 2 for x in samples) / (len(samples) - 1))
    )


def compute_accuracy_interval(accuracies: Sequence[float], num_frames: int) -> tuple[float, float]:
    """Return Wilson's 95% interval, widened in quadrature by Student's interval over seeds."""
    over_seeds, num_seeds, z = (
        compute_mean_std(accuracies),
        len(accuracies),
        _compute_critical_z(ALPHA),
    )
    mean, weight = over_seeds.mean, z**2 / num_frames
    center = (mean + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    seed_half_width = (
        _compute_t_quantile(z, num_seeds - 1) * over_seeds.sd / math.sqrt(num_seeds)
        if over_seeds.sd
        else 0
    )
    return (
        max(0.0, mean - math.hypot(mean - (center - half_width), seed_half_width)),
        min(1.0, mean + math.hypot(center + half_width - mean, seed_half_width)),
    )


@dataclass(frozen=True)
class Difference:
    """One model's accuracy minus another's, on the same test frames."""

    estimate: float
    num_frames: int
    paired_error: float
    """McNemar's standard error, which ignores the variance between seeds."""
    seed_error: float = 0.0
    seed_degrees_of_freedom: float = 1.0
    frame_error: float = 0.0
    """The standard error due to frames, excluding what `seed_error` includes."""

    def get_interval(self) -> tuple[float, float]:
        margin = self._compute_margin(_compute_critical_z(ALPHA))
        return max(-1.0, self.estimate - margin), min(1.0, self.estimate + margin)

    def is_significant(self, alpha: float = ALPHA) -> bool:
        return abs(self.estimate) > self._compute_margin(_compute_critical_z(alpha))

    def compute_p_value(self) -> float:
        """Return the significance level at which the interval touches zero, so the two agree."""
        from scipy.optimize import brentq  # slow to import, and only `compare` needs it

        def get_excess_margin(z: float) -> float:
            return min(self._compute_margin(z), 2.0) - abs(self.estimate)

        max_z = 37.0  # beyond it, the normal tail underflows
        if get_excess_margin(0) >= 0 or get_excess_margin(max_z) <= 0:
            return 1.0 if get_excess_margin(0) >= 0 else 2 * _compute_normal_tail(max_z)
        return 2 * _compute_normal_tail(brentq(get_excess_margin, 0, max_z))

    def _compute_margin(self, z: float) -> float:
        # Each source keeps its own quantile: pooling their degrees of freedom (Satterthwaite)
        # is overconfident whenever two or three seeds happen to agree.
        seed_margin = (
            _compute_t_quantile(z, self.seed_degrees_of_freedom) * self.seed_error
            if self.seed_error
            else 0.0
        )
        return max(
            math.hypot(seed_margin, z * self.frame_error),
            z * self.paired_error + 1 / self.num_frames,
        )


class _CorrectCounts:
    """Sufficient statistics of a `CorrectMask`. Integer counts are exact and faster than means."""

    def __init__(self, correct: CorrectMask) -> None:
        self.num_seeds, self.num_frames = correct.shape
        self.by_seed = np.array([np.count_nonzero(seed) for seed in correct])
        self.by_frame = correct.sum(axis=0, dtype=np.int32).astype(np.int64)
        self.num_correct, self.sum_of_squares = (
            int(self.by_seed.sum()),
            int(self.by_frame @ self.by_frame),
        )

    def compute_variances(self) -> tuple[float, float]:
        """Return the variance of seed accuracies and the residual mean square of seeds × frames."""
        num_seeds, num_frames = self.num_seeds, self.num_frames
        explained = (
            num_seeds * int(self.by_seed @ self.by_seed)
            + num_frames * self.sum_of_squares
            - self.num_correct**2
        )
        residual = self.num_correct - explained / (num_seeds * num_frames)
        return float((self.by_seed / num_frames).var(ddof=1)), residual / (
            (num_seeds - 1) * (num_frames - 1)
        )


def compute_difference(a: CorrectMask, b: CorrectMask) -> Difference:
    """Use McNemar's test for single seeds, otherwise crossed random effects of seeds and frames."""
    return _compare_counts(_CorrectCounts(a), _CorrectCounts(b))


def _compare_counts(a: _CorrectCounts, b: _CorrectCounts) -> Difference:
    num_frames, num_pairs = a.num_frames, a.num_seeds * b.num_seeds
    estimate = (a.num_correct * b.num_seeds - b.num_correct * a.num_seeds) / (
        num_pairs * num_frames
    )
    # Sum the squared per-frame differences between the two models' means over seeds.
    sum_of_squares = (
        a.sum_of_squares * b.num_seeds**2
        + b.sum_of_squares * a.num_seeds**2
        - 2 * num_pairs * int(a.by_frame @ b.by_frame)
    ) / num_pairs**2
    paired_error = math.sqrt(sum_of_squares) / num_frames
    multi_seed = [counts for counts in (a, b) if counts.num_seeds > 1]
    if not multi_seed or num_frames == 1:
        return Difference(estimate, num_frames, paired_error)

    # Assume that a model with a single seed has the other model's variance.
    (seed_a, noise_a), (seed_b, noise_b) = (
        multi_seed[0].compute_variances(),
        multi_seed[-1].compute_variances(),
    )
    by_frame = (sum_of_squares - num_frames * estimate**2) / (num_frames - 1)
    seed_variance = seed_a / a.num_seeds + seed_b / b.num_seeds
    frame_variance = max(0.0, by_frame - noise_a / a.num_seeds - noise_b / b.num_seeds) / num_frames
    degrees_of_freedom: float = min(counts.num_seeds for counts in multi_seed) - 1
    if len(multi_seed) == 2 and seed_variance:
        # Welch's formula with the smaller seed count, since it is too liberal for unequal groups.
        degrees_of_freedom *= seed_variance**2 / (
            (seed_a / a.num_seeds) ** 2 + (seed_b / b.num_seeds) ** 2
        )
    return Difference(
        estimate,
        num_frames,
        paired_error,
        math.sqrt(seed_variance),
        degrees_of_freedom,
        math.sqrt(frame_variance),
    )


def find_ties_with_leader(masks: Iterable[CorrectMask]) -> list[bool]:
    """Return, for each mask after the first, whether its difference from it is not significant.

    The leader is selected post hoc, so `ALPHA` is divided by the number of pairs (Bonferroni).
    """
    all_counts = map(_CorrectCounts, masks)
    leader = next(all_counts)
    differences = [_compare_counts(leader, counts) for counts in all_counts]
    return [
        not difference.is_significant(ALPHA / math.comb(len(differences) + 1, 2))
        for difference in differences
    ]


def _compute_critical_z(alpha: float) -> float:
    return -NormalDist().inv_cdf(alpha / 2)


def _compute_normal_tail(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


def _compute_t_quantile(z: float, degrees_of_freedom: float) -> float:
    """Return the Student's t quantile with the same tail probability as the normal quantile `z`."""
    from scipy.special import stdtrit  # slow to import, and single seeds never need it

    return abs(float(stdtrit(degrees_of_freedom, _compute_normal_tail(z))))

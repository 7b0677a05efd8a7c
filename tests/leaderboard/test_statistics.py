import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.proportion import proportion_confint

from amcbench.leaderboard.statistics import (
    compute_accuracy_interval,
    compute_difference,
    compute_mean_std,
    find_ties_with_leader,
)

NUM_FRAMES = 400


def simulate_runs(rng, frame_margins, num_seeds, seed_sd, model_sd):
    """Simulate runs of a model with its own per-frame offsets but no overall advantage."""
    model_margins = frame_margins + rng.normal(0, model_sd, len(frame_margins))
    seed_offsets = rng.normal(0, seed_sd, (num_seeds, 1))
    return model_margins + seed_offsets + rng.normal(0, 0.5, (num_seeds, len(frame_margins))) > 0


def test_mean_std_uses_the_sample_standard_deviation():
    values = [0.61, 0.63, 0.58]
    assert compute_mean_std(values).sd == pytest.approx(np.std(values, ddof=1))
    assert compute_mean_std([0.5]).sd is None


@pytest.mark.parametrize(
    ("num_correct", "num_frames"), [(0, 20), (13, 20), (20, 20), (13_543, 22_000)]
)
def test_interval_is_wilson_for_one_seed(num_correct, num_frames):
    expected = proportion_confint(num_correct, num_frames, method="wilson")
    assert compute_accuracy_interval([num_correct / num_frames], num_frames) == pytest.approx(
        expected, abs=1e-12
    )


def test_interval_is_student_for_infinite_frames():
    seeds = [0.60, 0.62, 0.65]
    expected = stats.ttest_1samp(seeds, 0).confidence_interval()
    assert compute_accuracy_interval(seeds, 10**14) == pytest.approx(tuple(expected))


def test_interval_covers_the_true_accuracy():
    rng, num_covered = np.random.default_rng(0), 0
    true_accuracy = stats.norm.cdf(0.3 / np.sqrt(1 + 0.1**2 + 0.5**2))
    for _ in range(500):
        correct = simulate_runs(rng, rng.normal(0.3, 1, NUM_FRAMES), 3, 0.1, 0)
        low, high = compute_accuracy_interval(correct.mean(axis=1), NUM_FRAMES)
        num_covered += low <= true_accuracy <= high
    assert num_covered / 500 >= 0.94


@pytest.mark.parametrize(("only_a", "only_b"), [(30, 12), (5, 9), (400, 250), (0, 8)])
def test_difference_is_mcnemar_for_single_seeds(only_a, only_b):
    outcomes = np.repeat([[1, 1], [1, 0], [0, 1], [0, 0]], [500, only_a, only_b, 200], axis=0)
    difference = compute_difference(*outcomes.T[:, None].astype(bool))
    expected = mcnemar([[500, only_a], [only_b, 200]], exact=False, correction=True)
    assert difference.compute_p_value() == pytest.approx(expected.pvalue)
    assert difference.estimate == pytest.approx((only_a - only_b) / len(outcomes))


def test_difference_is_welch_when_seed_variance_dominates():
    rng = np.random.default_rng(0)
    a = rng.random((4, 50_000)) < np.array([[0.60], [0.66], [0.71], [0.63]])
    b = rng.random((4, 50_000)) < np.array([[0.55], [0.58], [0.57], [0.52]])
    expected = stats.ttest_ind(a.mean(axis=1), b.mean(axis=1), equal_var=False)
    difference = compute_difference(a, b)
    assert difference.compute_p_value() == pytest.approx(expected.pvalue, rel=1e-3)
    assert difference.get_interval() == pytest.approx(
        tuple(expected.confidence_interval()), rel=1e-3
    )


def test_difference_is_unchanged_by_duplicated_runs():
    a, b = np.random.default_rng(1).random((2, 1, NUM_FRAMES)) < [[[0.7]], [[0.6]]]
    copied = compute_difference(a.repeat(5, axis=0), b.repeat(5, axis=0))
    assert copied.compute_p_value() == pytest.approx(compute_difference(a, b).compute_p_value())


@pytest.mark.parametrize(
    ("seeds", "seed_sds", "model_sd"),
    [
        ((1, 1), (0, 0), 0.3),
        ((2, 2), (0.3, 0.3), 0.2),
        ((3, 3), (0, 0), 1.0),
        ((3, 3), (0.3, 0.3), 0.0),
        ((5, 5), (0.1, 0.1), 0.5),
        ((2, 8), (0.3, 0.3), 0.1),
        ((3, 6), (0.3, 0.1), 0.1),
        ((1, 3), (0.3, 0.3), 0.2),
    ],
)
def test_difference_false_positive_rate_is_at_most_alpha(seeds, seed_sds, model_sd):
    rng, false_positives, num_trials = np.random.default_rng(0), 0, 1000
    for _ in range(num_trials):
        frame_margins = rng.normal(0.3, 1, NUM_FRAMES)
        a, b = (
            simulate_runs(rng, frame_margins, *seed_options, model_sd)
            for seed_options in zip(seeds, seed_sds, strict=True)
        )
        false_positives += compute_difference(a, b).is_significant()
    assert 0 < false_positives <= stats.binom.ppf(0.99, num_trials, 0.05)


def test_ties_control_the_familywise_error_rate():
    rng, false_positives, num_trials = np.random.default_rng(0), 0, 200
    for _ in range(num_trials):
        frame_margins = rng.normal(0.3, 1, NUM_FRAMES)
        models = [simulate_runs(rng, frame_margins, 5, 0.3, 0.1) for _ in range(8)]
        false_positives += not all(
            find_ties_with_leader(sorted(models, key=lambda correct: -correct.mean()))
        )
    assert false_positives <= 0.05 * num_trials


def test_ties_exclude_a_real_difference():
    rng = np.random.default_rng(0)
    frame_margins = rng.normal(0.3, 1, 20_000)
    models = [simulate_runs(rng, frame_margins + gain, 3, 0.01, 0.1) for gain in (0.2, 0.2, 0.0)]
    assert find_ties_with_leader(models) == [True, False]


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 30), st.floats(0, 1), st.randoms())
def test_interval_and_p_value_agree_and_are_symmetric(
    num_seeds_a, num_seeds_b, num_frames, rate, source
):
    rng = np.random.default_rng(source.getrandbits(32))
    a, b = rng.random((num_seeds_a, num_frames)) < rate, rng.random((num_seeds_b, num_frames)) < 0.5
    difference, mirrored = compute_difference(a, b), compute_difference(b, a)
    low, high = difference.get_interval()
    assert -1 <= low <= difference.estimate <= high <= 1
    assert (
        (difference.compute_p_value() < 0.05)
        == (not low <= 0 <= high)
        == difference.is_significant()
    )
    assert mirrored.get_interval() == pytest.approx((-high, -low))
    assert compute_difference(a, a).compute_p_value() == 1

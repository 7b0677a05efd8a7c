import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from amcbench import InputError
from amcbench_impairments import amcbench_preprocessors
from amcbench_impairments.frame_rng import sample_uniform
from signals import generate_noise

IMPAIRMENTS = {preprocessor.name: preprocessor for preprocessor in amcbench_preprocessors()}
SIGNALS = 0.006 * generate_noise(np.random.RandomState(0), 200 * 128).reshape(200, 128)
TIME = np.arange(128) - 63.5


def apply_impairment(name, rows=SIGNALS, **options):
    module = IMPAIRMENTS[name].build(**{**IMPAIRMENTS[name].options, **options})
    output = module(torch.tensor(np.stack([rows.real, rows.imag], 1), dtype=torch.float32)).numpy()
    return output[:, 0] + 1j * output[:, 1]


def compute_power(rows):
    return np.mean(abs(rows) ** 2, axis=1)


@given(st.floats(-10, 10))
def test_deterministic_impairments_match_formulas(level):
    gain, skew = 10 ** (level / 40), np.radians(5 * level)
    expected = {
        "carrier_offset": SIGNALS * np.exp(2j * np.pi * level / 100 * TIME),
        "phase_rotation": SIGNALS * np.exp(1j * np.radians(level)),
        "gain": SIGNALS * 10 ** (level / 20),
        "iq_imbalance": gain * SIGNALS.real + 1j * (SIGNALS * np.exp(1j * skew)).imag / gain,
    }
    for name, rows in expected.items():
        actual = apply_impairment(name, **{IMPAIRMENTS[name].impairment.option: level})
        np.testing.assert_allclose(actual, rows, atol=2e-7, err_msg=name)


@pytest.mark.parametrize("percent", [-10, 0, 0.01, 2, 10])
def test_sample_rate_error_scales_tone_frequencies(percent):
    frequencies = np.array([[0.01], [-0.08], [0.3]])
    actual = apply_impairment(
        "sample_rate_error", np.exp(2j * np.pi * frequencies * TIME), percent=percent
    )
    expected = np.exp(2j * np.pi * frequencies * TIME / (1 + percent / 100))
    np.testing.assert_allclose(actual[:, 18:-18], expected[:, 18:-18], atol=2e-3)


def test_dc_offset_is_constant_with_given_power_and_uniform_phase():
    residual = apply_impairment("dc_offset", db=-7) - SIGNALS
    np.testing.assert_allclose(residual, residual[:, :1].repeat(128, 1), atol=1e-8)
    np.testing.assert_allclose(
        compute_power(residual) / compute_power(SIGNALS), 10**-0.7, rtol=1e-4
    )
    assert stats.kstest(np.angle(residual[:, 0]), "uniform", (-np.pi, 2 * np.pi)).pvalue > 0.01


def test_interferer_is_qpsk_with_given_power_on_either_side():
    residual = apply_impairment("interferer", db=-3) - SIGNALS
    np.testing.assert_allclose(
        compute_power(residual) / compute_power(SIGNALS), 10**-0.3, rtol=1e-4
    )
    side = np.sign(np.sum(residual[:, 1:] * residual[:, :-1].conj(), axis=1).imag)
    assert 0.4 < np.mean(side > 0) < 0.6
    baseband = residual * np.exp(-2j * np.pi * 0.2 * side[:, None] * np.arange(128))
    spectrum = (abs(np.fft.fft(baseband * np.hanning(128))) ** 2).sum(axis=0)
    assert spectrum[abs(np.fft.fftfreq(128)) < 1.35 / 16].sum() > 0.999 * spectrum.sum()
    symbols = baseband[:, ::8] / baseband[:, :1]
    np.testing.assert_allclose(symbols**4, 1, atol=2e-3)
    assert len(np.unique(symbols.round(1) + 0)) == 4


@pytest.mark.parametrize("name", IMPAIRMENTS)
def test_impairments_are_batch_independent(name):
    batched = apply_impairment(name)
    np.testing.assert_allclose(apply_impairment(name, SIGNALS[7:8]), batched[7:8], atol=1e-8)
    np.testing.assert_allclose(apply_impairment(name, SIGNALS[::-1]), batched[::-1], atol=1e-8)
    assert not apply_impairment(name, np.zeros((1, 5), complex)).any()


@pytest.mark.parametrize("name", ["dc_offset", "interferer"])
def test_random_impairments_are_determined_by_seed(name):
    assert np.array_equal(apply_impairment(name, seed=1), apply_impairment(name, seed=1))
    assert (
        np.mean(abs(apply_impairment(name, seed=1) - apply_impairment(name, seed=2)) > 1e-4) > 0.9
    )


def test_sample_uniform_is_uniform_and_uncorrelated():
    values = sample_uniform(
        torch.randn(2000, 2, 32, generator=torch.Generator().manual_seed(0)), 8, 0
    )
    assert stats.kstest(values.ravel(), "uniform").pvalue > 0.01
    assert abs(np.corrcoef(values.T) - np.eye(8)).max() < 0.08


@pytest.mark.parametrize(("name", "option"), [("gain", "db"), ("sample_rate_error", "percent")])
def test_impairments_reject_out_of_range_levels(name, option):
    with pytest.raises(InputError, match="must be between"):
        apply_impairment(name, **{option: -1e4})

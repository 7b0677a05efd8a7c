"""Each modulator, checked with an independent textbook receiver."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.random import RandomState
from scipy.signal import fftconvolve, welch

from amcbench_synthetic import modulators
from amcbench_synthetic.channel import filter_rows, sample_path_gains


def create_square_constellation(levels):
    return [complex(i, q) for i in levels for q in levels]


CONSTELLATIONS = {
    "BPSK": [1, -1],
    "QPSK": create_square_constellation([-(0.5**0.5), 0.5**0.5]),
    "8PSK": [1j ** (k / 2) for k in range(8)],
    "PAM4": [-3, -1, 1, 3],
    "QAM16": create_square_constellation([-3, -1, 1, 3]),
    "QAM64": create_square_constellation(range(-7, 8, 2)),
}


def apply_matched_filter(signal):
    """Apply a root-raised-cosine filter with roll-off 0.35, at 8 samples per symbol."""
    frequency = np.abs(np.fft.fftfreq(len(signal), 1 / 8))
    response = np.cos(np.pi / 2 * np.clip((frequency - 0.325) / 0.35, 0, 1))
    return np.fft.ifft(np.fft.fft(signal) * response)


def generate_linear(name, start, length):
    points = modulators.CONSTELLATIONS[name]
    return modulators.modulate_linear(RandomState(0), points, np.array([start]), length)[0]


def generate_fsk(name, start, length, num_rows=1):
    pulse = modulators.FREQUENCY_PULSES[name]
    return modulators.modulate_fsk(RandomState(0), pulse, np.full(num_rows, start), length)


def compute_frequency(signal):
    return np.angle(signal[..., 1:] * signal[..., :-1].conj())


@pytest.mark.parametrize("name", CONSTELLATIONS)
def test_linear_modulation_is_recovered_by_matched_filter(name):
    signal = generate_linear(name, start=1003, length=6000)
    symbols = apply_matched_filter(signal)[5::8][20:-20]
    distances = np.abs(symbols[:, None] - np.array(CONSTELLATIONS[name]))
    assert distances.min(axis=1).max() < 0.01
    assert len(set(distances.argmin(axis=1))) == len(CONSTELLATIONS[name])
    power = np.mean(np.abs(CONSTELLATIONS[name]) ** 2)
    assert np.mean(np.abs(signal) ** 2) == pytest.approx(power, rel=0.08)


def test_linear_modulation_has_352_sample_transient():
    symbols = np.abs(apply_matched_filter(generate_linear("QPSK", start=0, length=1024))[::8])
    assert symbols[15:44].max() < 0.01
    assert symbols[44:100] == pytest.approx(1, abs=0.01)


@given(st.integers(0, 80_000))
def test_cpfsk_rotates_90_degrees_per_symbol_between_axes(start):
    signal = generate_fsk("CPFSK", start, 400)[0]
    assert np.abs(compute_frequency(signal)) == pytest.approx(np.pi / 16)
    symbol_ends = signal[(7 - start) % 8 :: 8]
    assert symbol_ends**4 == pytest.approx(1)
    assert set(np.sign(compute_frequency(symbol_ends))) == {-1, 1}


def test_gfsk_frequency_matches_gaussian_filtered_bits():
    signal = generate_fsk("GFSK", 800, 4000)[0]
    measured = compute_frequency(signal)
    bits = np.sign(measured[2::8])
    sigma = 8 * np.sqrt(np.log(2)) / (2 * np.pi * 0.35)
    gaussian = np.exp(-0.5 * (np.arange(-16, 17) / sigma) ** 2)
    expected = 0.1 * fftconvolve(np.repeat(bits, 8), gaussian / gaussian.sum(), "same")
    assert measured[32:3900] == pytest.approx(expected[34:3902], abs=1e-4)
    assert np.abs(signal) == pytest.approx(1)
    assert abs(bits.mean()) < 0.15


def test_wbfm_deviates_75_khz_at_full_scale():
    audio = np.sin(2 * np.pi * 1000 * np.arange(2205) / 220_500)
    frequencies_hz = (
        compute_frequency(modulators.modulate_wideband_fm(audio)) * 220_500 / (2 * np.pi)
    )
    assert frequencies_hz == pytest.approx(75e3 * audio[1:], abs=1e-3)


def test_pre_emphasis_has_its_corner_at_2122_hz():
    noise = RandomState(0).standard_normal(100_000)
    frequencies_hz, input_psd = welch(noise, 220_500, nperseg=2048)
    _, output_psd = welch(modulators.apply_pre_emphasis(noise), 220_500, nperseg=2048)
    band = (frequencies_hz > 300) & (frequencies_hz < 10e3)
    assert (output_psd / input_psd)[band] == pytest.approx(
        1 + (frequencies_hz[band] / 2122) ** 2, rel=0.05
    )


@given(st.integers(0, 2**32 - 1), st.integers(1, 16))
def test_filter_rows_matches_per_row_convolution(seed, length):
    rng = RandomState(seed)
    rows, taps = (rng.randn(3, n) + 1j * rng.randn(3, n) for n in (40, length))
    expected = [np.convolve(row, tap, "valid") for row, tap in zip(rows, taps, strict=True)]
    assert filter_rows(rows, taps) == pytest.approx(np.array(expected))


def test_path_gains_are_rician_then_rayleigh():
    power = np.abs(sample_path_gains(RandomState(0), 40_000)) ** 2
    assert power.mean(axis=0) == pytest.approx([1, 0.64, 0.09], rel=0.03)
    # The power's relative variance is (2K + 1) / (K + 1)².
    assert power.var(axis=0) / power.mean(axis=0) ** 2 == pytest.approx([9 / 25, 1, 1], rel=0.06)

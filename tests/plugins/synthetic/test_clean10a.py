"""Each fault of synth10a is measurably absent from clean10a."""

import numpy as np
import pytest
from numpy.random import RandomState
from scipy.stats import kstest

from amcbench_synthetic import CLASSES
from amcbench_synthetic.clean10a import ROW_LENGTH, apply_channel, generate_baseband


def assert_uniform_and_independent(angles):
    assert kstest(angles, "uniform", (-np.pi, 2 * np.pi)).pvalue > 0.001
    assert abs(np.exp(1j * np.diff(angles)).mean()) < 3 / np.sqrt(len(angles))


@pytest.mark.parametrize(
    "class_name", [class_name for class_name in CLASSES if class_name != "WBFM"]
)
@pytest.mark.parametrize("snr_label", [0, 10])
def test_clean10a_label_equals_snr(clean, class_name, snr_label):
    assert clean.estimate_snr(class_name, snr_label) == pytest.approx(snr_label, abs=0.5)


@pytest.mark.parametrize("class_name", CLASSES)
def test_clean10a_channel_output_has_unit_power(class_name):
    rng = RandomState(0)
    frames = apply_channel(rng, generate_baseband(rng, class_name, 50))
    assert np.mean(np.abs(frames) ** 2, axis=1) == pytest.approx(1)


@pytest.mark.parametrize("class_name", ["BPSK", "QPSK", "8PSK", "PAM4", "QAM16", "QAM64"])
def test_clean10a_constellations_have_unit_power_without_transients(class_name):
    power = np.mean(np.abs(generate_baseband(RandomState(0), class_name, 1000)) ** 2, axis=1)
    assert power.mean() == pytest.approx(1, abs=0.03)
    assert power.min() > 0.2


def test_clean10a_ssb_has_one_sideband_and_dsb_two(clean):
    def compute_sideband_powers(class_name):
        frequencies, spectra = clean.compute_spectra(class_name, 16)
        frequencies_hz = 200e3 * frequencies
        return [
            spectra[:, (side * frequencies_hz > 1e3) & (side * frequencies_hz < 8e3)].sum()
            for side in (1, -1)
        ]

    # A frame resolves only 1.6 kHz, so some of the upper sideband leaks across zero.
    assert np.divide(*compute_sideband_powers("AM-SSB")) > 4
    assert np.divide(*compute_sideband_powers("AM-DSB")) == pytest.approx(1, abs=0.15)
    phase_steps = np.diff(np.unwrap(np.angle(generate_baseband(RandomState(0), "AM-SSB", 500))))
    assert np.mean(np.median(phase_steps, axis=1) > 0) > 0.95


def test_clean10a_analog_frames_are_neither_silent_nor_overmodulated():
    am_audio = generate_baseband(RandomState(0), "AM-DSB", 1000).real - 1
    fm = generate_baseband(RandomState(0), "WBFM", 1000)
    fm_audio = np.angle(fm[:, 1:] * fm[:, :-1].conj()) * 220.5 / (2 * np.pi * 75)
    for audio in am_audio, fm_audio:
        assert audio.std(axis=1).min() > 0.03
        assert np.median(audio.std(axis=1)) > 0.25
        assert np.abs(audio).max() <= 1


def test_clean10a_wbfm_and_am_dsb_frames_differ(clean):
    def compute_carrier_fraction(class_name):
        frames = clean.select_frames(class_name, 16)
        return np.abs(frames.mean(axis=1)) ** 2 / np.mean(np.abs(frames) ** 2, axis=1)

    assert compute_carrier_fraction("WBFM").max() < compute_carrier_fraction("AM-DSB").min()


@pytest.mark.parametrize(("class_name", "power"), [("AM-DSB", 1), ("BPSK", 2), ("QPSK", 4)])
def test_clean10a_phase_is_independent_per_frame(clean, class_name, power):
    assert_uniform_and_independent(
        np.angle((clean.select_frames(class_name, 12) ** power).mean(axis=1))
    )


def test_clean10a_symbol_timing_is_independent_per_frame(clean):
    clock = np.abs(clean.select_frames("BPSK", 12)) ** 2 @ np.exp(2j * np.pi * np.arange(128) / 8)
    assert_uniform_and_independent(np.angle(clock))
    assert_uniform_and_independent(np.angle(clock**8))  # between samples too


def test_clean10a_carrier_offset_is_independent_per_frame(clean):
    frames = clean.select_frames("AM-DSB", 16)
    phase_difference = np.angle((frames[:, 64:] * frames[:, :64].conj()).sum(axis=1))
    frequencies_hz = phase_difference / 64 * 200e3 / (2 * np.pi)
    assert np.quantile(frequencies_hz, [0.05, 0.25, 0.5, 0.75, 0.95]) == pytest.approx(
        [-450, -250, 0, 250, 450], abs=70
    )
    assert abs(np.corrcoef(frequencies_hz[1:], frequencies_hz[:-1])[0, 1]) < 0.15


def test_clean10a_fading_is_independent_per_frame():
    impulses = np.zeros((1000, ROW_LENGTH), complex)
    impulses[:, 64] = 1
    response = np.abs(np.fft.fft(apply_channel(RandomState(0), impulses)))
    tilt = 20 * np.log10(response[:, 10] / response[:, -10])
    assert abs(tilt.mean()) < 0.4
    assert tilt.std() > 2
    assert abs(np.corrcoef(tilt[1:], tilt[:-1])[0, 1]) < 0.1

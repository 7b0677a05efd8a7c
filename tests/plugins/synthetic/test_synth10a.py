"""synth10a has each fault of RadioML2016.10a, and matches frames from GNU Radio."""

import numpy as np
import pytest
from scipy.stats import ks_2samp, kstest

from amcbench_synthetic import CLASSES
from amcbench_synthetic.synth10a import compute_fading_taps

# Reported for the real file by github.com/mainland/radioml2016; the last four are "about 5".
SNR_OFFSETS = {"BPSK": 5.2, "QPSK": 5.4, "8PSK": 4.9, "PAM4": 12.3, "QAM16": 15.4, "QAM64": 21.6}
SNR_OFFSETS |= dict.fromkeys(["GFSK", "CPFSK", "AM-DSB", "WBFM"], 5.2)
SYMMETRY_ORDERS = {"BPSK": 2, "PAM4": 2, "QPSK": 4, "QAM16": 4, "QAM64": 4, "8PSK": 8}


def compute_mean_phasor(frames, power=1):
    return np.exp(1j * np.angle((frames**power).mean(axis=1))).mean()


def compute_phase_steps(frames):
    return np.angle(frames[:, 1:] * frames[:, :-1].conj())


@pytest.mark.parametrize("class_name", SNR_OFFSETS)
@pytest.mark.parametrize("snr_label", [-2, 4])
def test_synth10a_snr_is_twice_label_plus_class_offset(synth, class_name, snr_label):
    assert synth.estimate_snr(class_name, snr_label) == pytest.approx(
        2 * snr_label + SNR_OFFSETS[class_name], abs=0.7
    )


def test_synth10a_am_ssb_is_white_gaussian_noise_at_high_snr(synth):
    samples = synth.select_frames("AM-SSB", 16).real.ravel()
    assert kstest((samples - samples.mean()) / samples.std(), "norm").statistic < 0.01
    spectrum = synth.compute_spectra("AM-SSB", 10)[1].mean(axis=0)
    assert spectrum.max() / spectrum.min() < 1.3


def test_synth10a_wbfm_is_mostly_unmodulated_like_am_dsb(synth):
    def compute_unmodulated_fraction(class_name):
        frames = synth.select_frames(class_name, 16)
        return np.mean(np.std(frames, axis=1) < 0.03)

    assert 0.55 < compute_unmodulated_fraction("WBFM") < 0.72
    assert compute_unmodulated_fraction("AM-DSB") > 0.95


def test_synth10a_fading_matches_fixed_realization():
    taps = compute_fading_taps(np.arange(0, 80_001, 20_000))
    gain = taps.sum(axis=1)
    assert 20 * np.log10(np.abs(gain)) == pytest.approx([3.2, 5.5, 5.9, 4.5, 1.0], abs=0.15)
    assert np.angle(gain, deg=True) == pytest.approx([-84, -71, -62, -51, -31], abs=1.5)
    assert np.abs(taps[[0, -1], :2]).ravel() == pytest.approx([1.0, 0.8, 1.8, 0.4], abs=0.07)


def test_synth10a_carrier_phase_is_concentrated(synth):
    mean_phasor = compute_mean_phasor(synth.select_frames("AM-DSB", 0))
    assert abs(mean_phasor) > 0.6
    assert -84 < np.angle(mean_phasor, deg=True) < -62


def test_synth10a_has_one_percent_transient_frames(synth):
    frames = np.concatenate(
        [synth.select_frames(class_name, 4, 10) for class_name in SYMMETRY_ORDERS]
    )
    # Only noise changes this much from sample to sample.
    assert 0.004 < np.mean(np.abs(compute_phase_steps(frames)).mean(axis=1) > 0.8) < 0.02


@pytest.mark.parametrize("class_name", CLASSES)
def test_synth10a_matches_gnu_radio_frames(synth, gnuradio, class_name):
    actual, expected = synth.select_frames(class_name, 6), gnuradio.select_frames(class_name, 6)
    for transform in np.abs, compute_phase_steps:
        assert ks_2samp(transform(actual).ravel(), transform(expected).ravel()).statistic < 0.02
    power = SYMMETRY_ORDERS.get(class_name, 1)
    assert abs(compute_mean_phasor(actual, power) - compute_mean_phasor(expected, power)) < 0.15
    actual_db, expected_db = (
        10 * np.log10(analyzer.compute_spectra(class_name, 6)[1]).mean(axis=0)
        for analyzer in (synth, gnuradio)
    )
    assert np.sqrt(np.mean((actual_db - expected_db) ** 2)) < 0.5


def test_synth10a_initial_carrier_phase_matches_radioml(reference_data):
    real = np.load(reference_data / "real" / "real_2016_10a_fragments.npz")
    is_first_frame = np.isin(real["mod"], ["AM-DSB", "WBFM"]) & (real["frame_index"] == 0)
    i, q = real["x"][is_first_frame & (real["snr"] >= 10)].mean(axis=(0, 2))
    actual = np.angle(compute_fading_taps(np.array([275])).sum(), deg=True)
    assert actual == pytest.approx(np.degrees(np.arctan2(q, i)), abs=1.5)

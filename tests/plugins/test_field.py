import numpy as np
import pytest
from numpy.random import RandomState

from amcbench_field import generate_field
from amcbench_field.band import measure_occupied_band
from amcbench_field.generate import TRANSMITTERS
from amcbench_field.receiver import simulate_reception


@pytest.fixture(scope="module")
def field():
    return generate_field(2)


def test_field_has_unit_power_frames_for_every_class_and_snr(field):
    assert field.iq.shape == (22 * 18 * 2, 2, 1024)
    assert len(set(zip(field.labels, field.snr, strict=True))) == 22 * 18
    np.testing.assert_allclose((field.iq**2).sum(axis=1).mean(axis=1), 1, rtol=1e-4)


def test_field_frames_match_pinned_version(field):
    """If the frames must change, increment the dataset's version and retrain the bundled model."""
    assert abs(field.iq).mean(dtype=float) == pytest.approx(0.52031, abs=2e-5)


@pytest.mark.parametrize("name", TRANSMITTERS)
def test_snr_label_matches_snr_over_burst(name):
    for snr in -4, 30:
        waveform, noise, burst = simulate_reception(RandomState(snr + 4), TRANSMITTERS[name], snr)
        assert 20 * np.log10(
            np.linalg.norm(waveform[burst]) / np.linalg.norm(noise[burst])
        ) == pytest.approx(snr, abs=0.01)


def test_signal_occupies_about_a_quarter_of_the_band(field):
    frames = field.iq[(field.snr > 20) & np.isin(field.labels, ["BPSK", "QPSK", "GMSK", "OFDM"])]
    spectra = abs(np.fft.fftshift(np.fft.fft(frames[:, 0] + 1j * frames[:, 1]), axes=1)) ** 2
    cumulative = spectra.cumsum(axis=1) / spectra.sum(axis=1, keepdims=True)
    assert np.median(np.mean((cumulative > 0.05) & (cumulative < 0.95), axis=1)) == pytest.approx(
        0.23, abs=0.04
    )


@pytest.mark.parametrize(
    ("name", "min_kurtosis", "max_kurtosis"),
    [
        *((name, 1, 1.001) for name in ("2FSK", "4FSK", "MFSK", "GMSK", "FM", "chirp")),
        ("QPSK", 1.05, 1.3),
        ("OQPSK", 1.02, 1.25),
        ("ASK", 1.1, 2),
        ("PAM", 1.64, 2.3),
        ("noise", 2, 4),
        ("QAM", 1.35, 1.65),
        ("OFDM", 1.8, 3),
        ("OOK", 1.7, 4),
    ],
)
def test_transmitter_has_expected_envelope_kurtosis(name, min_kurtosis, max_kurtosis):
    rng = RandomState(0)
    powers = abs(np.stack([TRANSMITTERS[name].generate(rng) for _ in range(15)])) ** 2
    kurtosis = (powers**2).mean(axis=1) / powers.mean(axis=1) ** 2
    assert min_kurtosis - 1e-3 < np.median(kurtosis) < max_kurtosis


def test_occupied_band_matches_known_spectra():
    flat = np.roll(np.arange(1000) < 200, 350).astype(float)  # across the edge of the band
    assert measure_occupied_band(flat) == pytest.approx((0.45, 0.18), abs=0.002)
    assert measure_occupied_band(np.eye(1000)[100]) == (pytest.approx(0.1), 0)
    # The carrier counts for a third, so each tail of 5% is 7.5% of the sidebands.
    assert measure_occupied_band(flat + 1e4 * np.eye(1000)[450]) == pytest.approx(
        (0.45, 0.17), abs=0.003
    )

"""The stages of `predict` that need no model."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from amcbench_recordings.background import SearchBand, estimate_background
from amcbench_recordings.bursts import find_bursts
from amcbench_recordings.families import get_family
from amcbench_recordings.symbol_rate import estimate_symbol_rate
from amcbench_recordings.tuning import Band, extract_frames, find_band
from signals import CONSTELLATIONS, generate_burst, generate_noise, generate_scene, shift_frequency

DC_OFFSET = 0.4 - 0.3j


def get_background(samples):
    padded = np.r_[samples, np.zeros(1024)]

    def read(start, stop):
        return padded[start:stop].astype(np.complex64)

    return estimate_background(
        SimpleNamespace(num_samples=len(samples), read=read), SearchBand(), keep_dc=False
    )


def get_dc_offset(samples):
    return get_background(samples).dc


def get_burst_edges(samples):
    return [edge for burst_edges in find_bursts(get_background(samples)) for edge in burst_edges]


def get_band(samples):
    background = get_background(samples)
    ((start, stop),) = find_bursts(background)
    return find_band(background.read(start, stop), background)


def generate_single_burst(modulation, samples_per_symbol, frequency, snr=20, num_samples=30_000):
    sections = [(None, 6000), (modulation, num_samples), (None, 6000)]
    return shift_frequency(
        generate_scene(sections, snr=snr, samples_per_symbol=samples_per_symbol), frequency
    )


@given(st.floats(0.3, 40), st.floats(-0.5, 0.5))
def test_extract_frames_keeps_tone_offset_from_centre(step, centre):
    tone = 3 * shift_frequency(np.ones(round(2000 * step)), centre + 0.05 / step).astype(
        np.complex64
    )
    frames, _ = extract_frames(tone, Band(centre, 0.1), step, 256, 3, 256)
    np.testing.assert_allclose(abs(frames[1]), 3, rtol=0.04)
    assert np.angle(frames[1, 1:] @ frames[1, :-1].conj()) == pytest.approx(0.1 * np.pi, rel=0.01)


def test_extract_frames_rejects_aliases():
    outside = shift_frequency(np.ones(9000), 0.0834).astype(np.complex64)
    assert abs(extract_frames(outside, Band(0, 0.02), 10, 256, 3, 256)[0]).mean() < 0.01


@pytest.mark.parametrize("noise_bandwidth", [1, 0.8, 0.45, 0.12])
@pytest.mark.parametrize("offset", [0, DC_OFFSET, 30j])
def test_find_bursts_ignores_noise_of_any_bandwidth(noise_bandwidth, offset):
    assert (
        get_burst_edges(generate_noise(np.random.RandomState(0), 40_000, noise_bandwidth) + offset)
        == []
    )


def test_find_bursts_ignores_silence_dropouts_spurs_impulses_clipping_and_gain_changes():
    noise_samples = generate_noise(np.random.RandomState(0), 27_000, 0.8)
    assert get_burst_edges(np.zeros(3000)) == []
    assert get_burst_edges(np.full(3000, DC_OFFSET)) == []
    assert (
        get_burst_edges(
            np.r_[
                np.zeros(3000), noise_samples[:9000] + 5, np.zeros(3000), noise_samples[9000:] + 5
            ]
        )
        == []
    )
    assert get_burst_edges(noise_samples * np.repeat([1, 10, 1], 9000)) == []
    assert (
        get_burst_edges(noise_samples + shift_frequency(np.full(len(noise_samples), 0.7), 0.21))
        == []
    )
    assert get_burst_edges(noise_samples.real + 0.3j * noise_samples.imag) == []
    assert get_burst_edges(noise_samples.view(float).clip(-1.6, 1.6).view(complex)) == []
    assert get_burst_edges(noise_samples + 10 * (np.arange(len(noise_samples)) % 1100 == 0)) == []


@pytest.mark.parametrize("modulation", [*CONSTELLATIONS, "CPFSK", "AM-DSB", "PWM", "OFDM", "chirp"])
def test_find_bursts_detects_continuous_signal(modulation):
    assert get_burst_edges(
        generate_scene([(modulation, 30_000)], snr=6) + DC_OFFSET * (modulation != "AM-DSB")
    ) == [0, 30_000]


def test_find_bursts_detects_noncoherent_ook_and_ssb():
    rng = np.random.RandomState(0)
    keyed = (rng.randint(2, size=1000) * np.exp(7j * rng.rand(1000))).repeat(16)
    voice = generate_noise(rng, 16_000, 0.015) * np.exp(0.06j * np.arange(16_000))
    for samples in keyed, voice:
        assert get_burst_edges(samples + 0.05 * generate_noise(rng, 16_000)) == [0, 16_000]


@pytest.mark.parametrize("modulation", ["QPSK", "AM-DSB", "carrier"])
@pytest.mark.parametrize(("noise_bandwidth", "offset"), [(1, 0), (0.8, DC_OFFSET), (0.3, -0.5)])
def test_find_bursts_locates_edges_after_dc_removal(modulation, noise_bandwidth, offset):
    samples = generate_scene(
        [(None, 5000), (modulation, 6000), (None, 3000), ("QPSK", 900), (None, 5000)],
        band=noise_bandwidth,
    )
    assert get_dc_offset(samples + offset) == pytest.approx(offset, abs=0.01)
    assert get_burst_edges(samples + offset) == pytest.approx(
        [5000, 11_000, 14_000, 14_900], abs=200
    )


def test_find_bursts_detects_narrowband_signal_at_negative_snr():
    assert get_burst_edges(generate_single_burst("CPFSK", 200, 0.2, snr=-8)) == pytest.approx(
        [6000, 36_000], abs=600
    )


@pytest.mark.parametrize(("modulation", "chip"), [("PWM", 90), ("PPM", 125), ("PPM", 1200)])
def test_find_bursts_merges_pulses_of_one_transmission(modulation, chip):
    assert (
        len(get_burst_edges(generate_single_burst(modulation, chip, 0.1, num_samples=250_000))) == 2
    )


@pytest.mark.parametrize(("period", "frequency"), [(3, 0.1), (20, -0.49), (300, 0.3)])
def test_find_band_width_of_psk_is_near_symbol_rate(period, frequency):
    band = get_band(generate_single_burst("QPSK", period, frequency, num_samples=60_000))
    assert band.centre == pytest.approx(frequency, abs=0.05 / period)
    # A root raised cosine with an excess of 0.35 holds 90% of its power in 0.94 symbol rates.
    assert band.width == pytest.approx(0.94 / period, rel=0.1)


def test_find_band_includes_both_fsk_tones_and_excludes_adjacent_signal():
    wide = get_band(generate_single_burst("wide FSK", 40, 0.05))
    assert (wide.centre, wide.width) == pytest.approx((0.05, 0.22), abs=0.02)
    rng = np.random.RandomState(1)
    neighbour = shift_frequency(generate_burst(rng, "CPFSK", 42_000, 40), 0.25) * (
        abs(np.arange(42_000) - 21_000) < 15_000
    )
    band = get_band(generate_single_burst("CPFSK", 40, 0.05) + 0.8 * neighbour)
    assert (band.centre, band.width) == pytest.approx((0.05, 0.02), abs=0.005)


def test_find_band_excludes_clipping_harmonics():
    samples = generate_single_burst("PWM", 100, 0.07, snr=40)
    clipped = get_band((5 * samples).view(float).clip(-1, 1).view(complex))
    assert clipped.centre == pytest.approx(0.07, abs=0.002)
    assert clipped.width == pytest.approx(get_band(samples).width, rel=0.4)


@pytest.mark.parametrize("pitch", [0, 1e-5, 1e-4, 1e-3, 1e-2])
def test_dc_offset_excludes_continuous_am_carrier(pitch):
    assert abs(get_dc_offset(shift_frequency(generate_scene([("AM-DSB", 40_000)]), pitch))) < 0.02


def test_dc_offset_excludes_carrier_with_intermittent_audio():
    audio = 0.03 * np.sin(0.03 * np.arange(40_000)) * (np.arange(40_000) > 30_000)
    noise_samples = 0.01 * generate_noise(np.random.RandomState(0), 40_000)
    assert get_dc_offset(1j * (1 + audio) + noise_samples) == 0
    assert get_dc_offset(np.exp(5j * audio) + noise_samples) == 0


def test_dc_offset_excludes_carrier_absent_from_other_signals():
    samples = generate_scene([("QPSK", 20_000), ("carrier", 20_000)]) + 0.1
    assert get_dc_offset(samples) == pytest.approx(0.1, abs=0.06)


@pytest.mark.parametrize("modulation", ["BPSK", "QPSK", "CPFSK"])
def test_dc_offset_is_estimated_at_any_phase_under_continuous_signal(modulation):
    samples = generate_scene([(modulation, 20_000)])
    for offset in 3 * np.exp(1j * np.linspace(0, np.pi, 5)):
        assert get_dc_offset(samples + offset) == pytest.approx(offset, abs=0.1)


def test_get_family_maps_published_class_names():
    names = "OOK 4ASK GFSK GMSK 16PSK OQPSK 128APSK QAM64 AM-SSB-SC AM-DSB WBFM doorbell"
    families = "ook ook fsk fsk psk psk qam qam am am fm None"
    assert [str(get_family(name)) for name in names.split()] == families.split()
    assert [get_family(name) for name in ("B-FM", "DSB-AM", "SSB-AM")] == ["fm", "am", "am"]


@pytest.mark.parametrize("modulation", ["PWM", "QPSK"])
def test_find_bursts_detects_bursts_beside_strong_spur(modulation):
    samples = generate_single_burst(modulation, 40, 0.1)
    samples += shift_frequency(np.full(len(samples), 0.5), -0.3)
    assert get_burst_edges(samples) == pytest.approx([6000, 36_000], abs=300)
    assert get_band(samples).centre == pytest.approx(0.1, abs=0.003)


@pytest.mark.parametrize("frequency", [0, 0.002, 0.02])
@pytest.mark.parametrize("scale", [1, 2, 3, 6])
def test_dc_offset_is_estimated_under_sparse_pulses(frequency, scale):
    samples = generate_single_burst("PPM", 100, frequency) + scale * DC_OFFSET
    assert get_dc_offset(samples) == pytest.approx(scale * DC_OFFSET, abs=0.02)


def test_find_band_excludes_signal_beyond_narrow_guard_band():
    band = get_band(
        generate_single_burst("QPSK", 10, 0.1) + 0.9 * generate_single_burst("BPSK", 10, -0.15)
    )
    assert (band.centre, band.width) == pytest.approx((0.1, 0.1), abs=0.015)


def generate_fsk_with_echo(seed, snr):
    """Generate FSK at 40 samples per symbol whose echo nearly cancels both tones."""
    rng = np.random.RandomState(seed)
    waveform = generate_burst(rng, "wide FSK", 40_000, 40)
    waveform += 0.8 * np.roll(waveform, 5)
    return waveform + 10 ** (-snr / 20) * generate_noise(rng, len(waveform))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("num_zeros", [0, 16_000])
def test_find_bursts_detects_ofdm_packet_without_noise_around_it(seed, num_zeros):
    grid = np.zeros((14, 1024), complex)
    grid[:, -300:] = np.random.RandomState(seed).choice(CONSTELLATIONS["QAM16"], (14, 300))
    grid[:, 1:301] = np.random.RandomState(seed + 9).choice(CONSTELLATIONS["QAM16"], (14, 300))
    symbols = np.fft.ifft(grid)
    packet = np.c_[symbols[:, -72:], symbols].ravel()
    assert get_burst_edges(np.pad(packet, num_zeros)) == pytest.approx(
        [num_zeros, num_zeros + len(packet)], abs=260
    )


@pytest.mark.parametrize("seed", range(3))
def test_find_bursts_detects_continuous_fsk_with_echo(seed):
    assert get_burst_edges(generate_fsk_with_echo(seed, snr=12)) == [0, 40_000]


@pytest.mark.parametrize("seed", range(3))
def test_symbol_rate_is_never_beat_of_echo(seed):
    samples = generate_fsk_with_echo(seed, snr=20).astype("c8")
    frames, _ = extract_frames(samples, Band(0, 0.25), 1, 1024, 16, 512)
    assert estimate_symbol_rate(frames, "fsk", 0.25) in (None, pytest.approx(1 / 40, rel=0.05))


@pytest.mark.parametrize("seed", range(3))
def test_symbol_rate_is_never_line_of_repeated_preamble(seed):
    samples = generate_burst(np.random.RandomState(seed), "BPSK", 16_384, 4)
    phases = np.arange(len(samples)) % 180
    frames = np.where(phases < 60, samples[phases], samples).reshape(16, -1)
    assert estimate_symbol_rate(frames, "psk", 0.25) in (None, pytest.approx(1 / 4, rel=0.05))

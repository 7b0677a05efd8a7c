"""The bundled model on signals that resemble another family, and on unknown modulations."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import signal

from amcbench import api
from amcbench_field import PRETRAINED
from amcbench_recordings.context import fill_pauses
from amcbench_recordings.cyclic_prefix import has_cyclic_prefix
from amcbench_recordings.open_set import NoveltyDetector, load_detector
from benchmarks.air import get_dominant_family
from signals import CONSTELLATIONS, generate_burst, generate_noise, generate_scene, write_raw

RELEASED_SCOUT = Path(__file__).parents[2] / "released/f20e571_scout"
TIME = np.arange(24_000)


def generate_qam_packets(rng):
    points = np.r_[np.tile([3 + 3j, -3 - 3j], 10), rng.choice(CONSTELLATIONS["QAM16"], 150)]
    return np.tile(np.r_[signal.resample_poly(points, 6, 1), np.zeros(900)], 4)


def generate_apsk(rng):
    rings = 1j ** (np.arange(4) + 0.5), 2.7 * 1j ** ((np.arange(12) + 0.5) / 3)
    return signal.resample_poly(rng.choice(np.concatenate(rings), 3000), 8, 1)


def generate_vowels(rng):
    """Generate the upper sideband of six vowels at 12 kHz, each with one strong formant."""
    vowels = []
    for _ in range(6):
        pitch_hz = np.linspace(*rng.uniform(100, 140, 2), 3500)
        harmonics = np.arange(2, 20)[:, None]
        gains = 1 / (1 + ((harmonics * pitch_hz - rng.uniform(400, 700)) / 100) ** 2)
        vowel = (gains * np.exp(2j * np.pi * harmonics * pitch_hz.cumsum() / 12e3)).sum(axis=0)
        vowels += [vowel * signal.windows.tukey(3500), np.zeros(2500)]
    return np.concatenate(vowels)


def generate_fm_with_pauses(rng):
    audio = generate_noise(rng, len(TIME), 0.04).real * (TIME % 12_000 < 4000)
    return np.exp(0.1j * audio.cumsum())


def generate_offset_qpsk(rng):
    waveform = signal.resample_poly(rng.choice(CONSTELLATIONS["QPSK"], 3000), 8, 1)
    return waveform.real + 1j * np.roll(waveform.imag, 4)


def predict_burst(directory, burst, rng, **options):
    samples = np.pad(burst / abs(burst).max(), 5000)
    samples = samples * np.exp(0.7j * np.arange(len(samples)))
    path = write_raw(samples + 0.02 * generate_noise(rng, len(samples)), directory / "in.cf32")
    return api.predict(path, out=directory, **options)


@pytest.mark.parametrize(
    ("generate", "family"),
    [
        (generate_qam_packets, "qam"),
        (generate_apsk, "qam"),
        (lambda rng: np.exp(1j * rng.choice([-1, 1], 2000).repeat(12)), "psk"),
        (generate_vowels, "am"),
        (lambda rng: generate_burst(rng, "AM-DSB", len(TIME)), "am"),
        (generate_offset_qpsk, "psk"),
        (lambda rng: np.exp(3j * np.sin(TIME / 9)), "fm"),
        (lambda rng: 1 - 0.3 * rng.randint(2, size=2000).repeat(12), "ook"),
        (lambda rng: 1 + rng.randint(4, size=2000).repeat(12), "ook"),
        (lambda rng: generate_burst(rng, "PAM4", len(TIME)), "qam"),
    ],
    ids=[
        "packets",
        "rings",
        "residual",
        "vowels",
        "audio",
        "offset",
        "tone",
        "shallow",
        "multi-level",
        "bipolar",
    ],
)
def test_bundled_model_names_family_of_confusable_signal(tmp_path, generate, family):
    rng = np.random.RandomState(0)
    assert set(predict_burst(tmp_path, generate(rng), rng).family.dropna()) == {family}


def test_shallow_ask_has_its_symbol_rate(tmp_path):
    rng = np.random.RandomState(0)
    segments = predict_burst(tmp_path, 1 - 0.4 * rng.randint(2, size=1200).repeat(20), rng)
    assert segments.symbol_rate[1] == pytest.approx(1 / 20, rel=0.02)


def test_weak_fm_with_pauses_gets_no_other_family(tmp_path):
    rng = np.random.RandomState(0)
    _, segment, _ = predict_burst(tmp_path, generate_fm_with_pauses(rng), rng).itertuples()
    assert segment.label in ("FM", "unsure")


def test_continuous_fm_of_a_tone_is_not_split_into_carriers(tmp_path):
    noise = 0.05 * generate_noise(np.random.RandomState(0), len(TIME))
    path = write_raw(np.exp(2j * np.sin(TIME / 7)) + noise, tmp_path / "in.cf32")
    assert list(api.predict(path, out=tmp_path).label) == ["FM"]


def test_predict_is_unsure_of_band_limited_noise(tmp_path):
    rng = np.random.RandomState(0)
    _, segment, _ = predict_burst(tmp_path, generate_noise(rng, len(TIME), 0.1), rng).itertuples()
    assert (segment.label, segment.reason) == ("unsure", "like noise")


def test_predict_names_no_family_in_noise_under_gain_control(tmp_path):
    rng = np.random.RandomState(0)
    gain = 1 + 30 * np.exp(-((np.arange(100_000) + 15_000) % 25_000) / 1500)
    samples = gain * generate_noise(rng, len(gain), 0.4) + 0.03 * generate_noise(rng, len(gain))
    segments = api.predict(write_raw(samples, tmp_path / "in.cf32"), out=tmp_path)
    assert set(segments.label) == {"no signal"}


@pytest.mark.parametrize(
    "generate",
    [
        lambda rng: signal.hilbert(signal.resample_poly(rng.randint(8, size=6000) - 2.25, 4, 1)),
        lambda rng: (
            rng.choice([0.4, 1], 1000).repeat(24)
            * np.exp(0.3j * rng.choice([-1, 1], 1000).repeat(24).cumsum())
        ),
    ],
    ids=["8-VSB", "FSK with ASK"],
)
def test_predict_is_unsure_of_unknown_modulation_unless_min_confidence_is_zero(tmp_path, generate):
    rng = np.random.RandomState(0)
    segments = predict_burst(tmp_path, burst := generate(rng), rng)
    assert get_dominant_family(segments) == "unsure"
    assert "unknown modulation" in set(segments.reason)
    assert "unsure" not in set(predict_burst(tmp_path, burst, rng, min_confidence=0).label)


@pytest.mark.parametrize(
    ("modulation", "label", "reason"), [("QAM16", "unsure", "clipped"), ("QPSK", "QPSK", None)]
)
def test_clipped_qam_is_not_taken_for_psk(tmp_path, modulation, label, reason):
    samples = generate_scene([(None, 5000), (modulation, 24_000), (None, 5000)], snr=30)
    samples = samples * np.exp(0.4j * np.arange(len(samples)))
    path = write_raw((5 * samples).view(float).clip(-1, 1).view(complex), tmp_path / "in.cf32")
    _, segment, _ = api.predict(path, out=tmp_path).itertuples()
    assert (segment.label, segment.reason) == (label, reason)


@pytest.mark.parametrize(
    ("name", "pulse_length"), [("pt2262.cu8", 123.5), ("lacrosse_ws.cu8", 29), ("urh_wsp.cf32", 20)]
)
def test_ook_symbol_rate_matches_pulses_of_real_capture(
    reference_data, tmp_path, name, pulse_length
):
    """`pulse_length` was counted in samples on the envelope. The sources state other rates."""
    segments = api.predict(reference_data / "air" / name, out=tmp_path)
    np.testing.assert_allclose(segments.symbol_rate.dropna().astype(float), 1 / pulse_length, 0.01)


@pytest.mark.parametrize("seed", range(3))
def test_cyclic_prefix_is_found_in_ofdm_and_not_in_noise(seed):
    rng = np.random.RandomState(seed)
    ofdm = generate_scene([("OFDM", 8000)], seed, snr=3, samples_per_symbol=3)
    noise = generate_noise(rng, 8000, 0.27) * np.exp(-np.arange(8000) / 3000)
    assert has_cyclic_prefix(ofdm, 0, 0.25)
    assert not has_cyclic_prefix(noise, 0, 0.25)
    assert not has_cyclic_prefix(ofdm[:100], 0, 0.25)


def test_fill_pauses_changes_only_carriers_beside_audio():
    classes = ("carrier", "FM", "BPSK")
    carrier, fm, bpsk = np.eye(3)
    np.testing.assert_allclose(fill_pauses(np.array([carrier] * 6 + [fm] * 2), classes), [fm] * 8)
    for frames in [carrier] * 6 + [bpsk] * 2, [carrier] * 7 + [fm]:
        np.testing.assert_array_equal(fill_pauses(np.array(frames), classes), frames)


def test_novelty_detector_accepts_99_percent_and_rejects_a_new_direction():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(1000) % 2
    training, validation = torch.eye(4)[labels] + 0.05 * torch.randn(
        2, 1000, 4, generator=generator
    )
    detector = NoveltyDetector.from_embeddings(training, labels, validation)
    assert (detector.compute_novelty(10 * validation) > 1).sum() == 10
    assert detector.compute_novelty(torch.eye(4)[2:]).min() > 2


def test_detector_belongs_to_bundled_weights_only():
    model = api.load("scout", out=PRETRAINED)
    assert load_detector(model)
    model.temperature += 1e-3
    assert not load_detector(model)


def test_released_bundled_model_opens_and_predicts(tmp_path):
    assert len(api.load("scout", out=RELEASED_SCOUT).classes) == 14
    path = write_raw(generate_scene([(None, 5000), ("QPSK", 9000)]), tmp_path / "in.cf32")
    assert list(api.predict(path, "scout", out=RELEASED_SCOUT).label) == ["no signal", "QPSK"]

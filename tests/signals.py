"""Signals with known modulations, generated without any amcbench code."""

import json
from pathlib import Path

import numpy as np
from scipy import signal

from toys import ToyDataset

MODEL = "net.py:Moments"
CLASSES = ["AM-DSB", "AM-SSB", "BPSK", "CPFSK", "QAM16"]
CONSTELLATIONS = {
    "BPSK": np.array([-1, 1]),
    "QPSK": np.exp(1j * np.pi * (np.arange(4) + 0.5) / 2),
    "8PSK": np.exp(1j * np.pi * np.arange(8) / 4),
    "PAM4": np.array([-3, -1, 1, 3]),
    "QAM16": np.add.outer(np.arange(-3, 4, 2), 1j * np.arange(-3, 4, 2)).ravel(),
    "QAM64": np.add.outer(np.arange(-7, 8, 2), 1j * np.arange(-7, 8, 2)).ravel(),
}
FSK_DEVIATIONS = {"CPFSK": [-0.25, 0.25], "wide FSK": [-4, 4], "4FSK": [-1.5, -0.5, 0.5, 1.5]}
PULSE_CODES = {"PWM": ([1, 0, 0, 0], [1, 1, 1, 0]), "PPM": ([1, 0, 0, 0, 0], [1] + [0] * 8)}


def generate_noise(rng, num_samples, band=1.0):
    """Generate unit-power noise whose bandwidth is `band` cycles per sample."""
    white = rng.standard_normal((num_samples + 200, 2)) @ [1, 1j] / 2**0.5
    if band == 1:
        return white[:num_samples]
    return signal.fftconvolve(white, signal.firwin(201, band), "valid") / band**0.5


def generate_burst(rng, modulation, num_samples, samples_per_symbol=8):
    """Generate a unit-power burst with a random phase."""
    num_symbols = num_samples // samples_per_symbol + 1
    if modulation in CONSTELLATIONS:
        impulses = np.kron(
            rng.choice(CONSTELLATIONS[modulation], num_symbols), np.eye(samples_per_symbol)[0]
        )
        rolloff_position = (abs(np.fft.fftfreq(len(impulses))) * samples_per_symbol - 0.325) / 0.35
        waveform = np.fft.ifft(
            np.fft.fft(impulses) * np.cos(np.pi / 2 * rolloff_position.clip(0, 1))
        )
    elif modulation in FSK_DEVIATIONS:
        shifts = rng.choice(FSK_DEVIATIONS[modulation], num_symbols).repeat(samples_per_symbol)
        waveform = np.exp(2j * np.pi * shifts.cumsum() / samples_per_symbol)
    elif modulation in PULSE_CODES:
        chips = np.concatenate(
            [PULSE_CODES[modulation][bit] for bit in rng.randint(2, size=num_symbols)]
        )
        waveform = chips[:num_symbols].repeat(samples_per_symbol)
    elif modulation == "OFDM":
        grid = np.zeros((num_symbols // 80 + 1, 64 * samples_per_symbol), complex)
        grid[:, np.r_[1:27, -26:0]] = rng.choice(CONSTELLATIONS["QPSK"], (len(grid), 52))
        ofdm_symbols = np.fft.ifft(grid)
        waveform = np.hstack([ofdm_symbols[:, -16 * samples_per_symbol :], ofdm_symbols]).ravel()
    elif modulation == "chirp":
        sweep = np.arange(num_samples) / (128 * samples_per_symbol) % 1 - 0.5
        waveform = np.exp(2j * np.pi * sweep.cumsum() / samples_per_symbol)
    else:
        audio_bandwidth = 0.12 / samples_per_symbol
        audio = np.fft.ifft(
            np.fft.fft(generate_noise(rng, num_samples))
            * (abs(np.fft.fftfreq(num_samples)) < audio_bandwidth)
        )
        audio = audio.real / audio.real.std()
        waveform = {
            "AM-DSB": 1 + 0.2 * audio,
            "FM": np.exp(3j * np.pi * audio_bandwidth * audio.cumsum()),
            "carrier": np.ones(num_samples),
        }[modulation]
    waveform = waveform[:num_samples] * np.exp(2j * np.pi * rng.random())
    return waveform / np.sqrt(np.mean(abs(waveform) ** 2))


def generate_scene(sections, seed=0, snr=20, band=1.0, samples_per_symbol=8):
    """Concatenate `sections`, each (modulation or None, num_samples), and add stationary noise."""
    rng = np.random.RandomState(seed)
    waveform = np.concatenate(
        [
            generate_burst(rng, modulation, num_samples, samples_per_symbol)
            if modulation
            else np.zeros(num_samples)
            for modulation, num_samples in sections
        ]
    )
    return waveform + 10 ** (-snr / 20) * generate_noise(rng, len(waveform), band)


def generate_frames(seed, per_class=200, length=128):
    """Generate frames scaled as in RadioML, whose AM-SSB class is also pure noise."""
    sections = [(None if name == "AM-SSB" else name, per_class * length) for name in CLASSES]
    complex_frames = generate_scene(sections, seed, snr=17).reshape(-1, length)
    complex_frames *= np.exp(2j * np.pi * np.random.RandomState(seed).rand(len(complex_frames), 1))
    complex_frames /= abs(complex_frames).sum(axis=1, keepdims=True)
    iq = np.stack([complex_frames.real, complex_frames.imag], axis=1).astype(np.float32)
    return ToyDataset(iq, np.repeat(CLASSES, per_class), np.full(len(iq), 17))


def shift_frequency(samples, frequency):
    return samples * np.exp(2j * np.pi * frequency * np.arange(len(samples)))


def write_raw(samples, name="in.cf32"):
    samples.astype("<c8").tofile(name)
    return name


def write_sigmf(
    samples,
    annotations=(),
    captures=({"sample_start": 0, "frequency": 433e6},),
    stem="in",
    **fields,
):
    def add_core_prefix(values):
        return {f"core:{name}": value for name, value in values.items()}

    write_raw(samples, f"{stem}.sigmf-data")
    fields = {"datatype": "cf32_le", "version": "1.2.0", "sample_rate": 2e5} | fields
    metadata = {
        "global": add_core_prefix(fields),
        "captures": list(map(add_core_prefix, captures)),
        "annotations": annotations,
    }
    Path(f"{stem}.sigmf-meta").write_text(json.dumps(metadata), encoding="utf-8-sig")
    return f"{stem}.sigmf-meta"

"""The transmitters of synth10a without its faults: frames are sampled independently."""

import numpy as np
from numpy.random import RandomState

from amcbench import Frames
from amcbench_synthetic import modulators
from amcbench_synthetic.audio import sample_voice_rows
from amcbench_synthetic.cells import FRAME_LENGTH, SAMPLE_RATE, SEED, Signal, generate_cells
from amcbench_synthetic.channel import (
    PATH_DELAYS,
    filter_rows,
    sample_complex_normal,
    sample_path_gains,
)

NUM_CHANNEL_TAPS = 16
CENTER_TAP = 6  # leaves room on both sides of the paths for their interpolation
ROW_LENGTH = FRAME_LENGTH + NUM_CHANNEL_TAPS - 1
MAX_CARRIER_OFFSET = 500  # Hz
AUDIO_PEAK_RANGE = (0.5, 1.0)  # of full scale


def generate_clean10a(frames_per_cell: int = 1000, seed: int = SEED) -> Frames:
    """Generate frames ordered by class, then SNR label."""
    return generate_cells(_generate_cell, 1, frames_per_cell, seed)


def _generate_cell(rng: RandomState, class_name: str, snr: int, num_frames: int) -> Signal:
    received = apply_channel(rng, generate_baseband(rng, class_name, num_frames))
    return received + 10 ** (-snr / 20) * sample_complex_normal(rng, num_frames, FRAME_LENGTH)


def generate_baseband(rng: RandomState, class_name: str, num_frames: int) -> Signal:
    """Return rows of ROW_LENGTH samples, each from an independent transmission."""
    transient_length = modulators.PULSE_SYMBOLS * modulators.SAMPLES_PER_SYMBOL
    starts = transient_length + rng.randint(
        modulators.SAMPLES_PER_SYMBOL, size=num_frames, dtype=np.int32
    )
    if class_name in modulators.CONSTELLATIONS:
        constellation = modulators.CONSTELLATIONS[class_name]
        constellation = constellation / np.sqrt(np.mean(np.abs(constellation) ** 2))
        return modulators.modulate_linear(rng, constellation, starts, ROW_LENGTH)
    if class_name in modulators.FREQUENCY_PULSES:
        pulse = modulators.FREQUENCY_PULSES[class_name]
        return modulators.modulate_fsk(rng, pulse, starts, ROW_LENGTH)

    voice = sample_voice_rows(
        rng, num_frames, ROW_LENGTH, modulators.FM_RATE if class_name == "WBFM" else SAMPLE_RATE
    )
    if class_name == "AM-SSB":
        return voice  # an analytic signal is its own upper sideband
    audio = modulators.apply_pre_emphasis(voice.real) if class_name == "WBFM" else voice.real
    audio = (
        audio * rng.uniform(*AUDIO_PEAK_RANGE, (num_frames, 1)) / np.abs(audio).max(axis=1)[:, None]
    )
    if class_name == "WBFM":
        return modulators.modulate_wideband_fm(audio)
    return 1 + audio.astype(complex)


def apply_channel(rng: RandomState, rows: Signal) -> Signal:
    """Apply random fading, phase, delay and carrier offset to each row, at unit power."""
    num_frames = len(rows)
    delays = CENTER_TAP + PATH_DELAYS + rng.random_sample((num_frames, 1))
    path_responses = np.sinc(np.arange(NUM_CHANNEL_TAPS) - delays[..., None])
    frames = filter_rows(
        rows, np.einsum("np,npt->nt", sample_path_gains(rng, num_frames), path_responses)
    )
    offsets = rng.uniform(-MAX_CARRIER_OFFSET, MAX_CARRIER_OFFSET, (num_frames, 1))
    frames *= np.exp(2j * np.pi * offsets / SAMPLE_RATE * np.arange(FRAME_LENGTH))
    # Normalized after fading, so that the label is each frame's SNR and not only the mean SNR.
    return frames / np.sqrt(np.mean(np.abs(frames) ** 2, axis=1, keepdims=True))

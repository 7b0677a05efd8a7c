"""The signal chain of RadioML2016.10a, faults included."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import RandomState

from amcbench import Frames
from amcbench_synthetic import modulators
from amcbench_synthetic.audio import synthesize_quiet_clip
from amcbench_synthetic.cells import (
    FRAME_LENGTH,
    SAMPLE_RATE,
    SEED,
    Real,
    SampleIndices,
    Signal,
    generate_cells,
)
from amcbench_synthetic.channel import PATH_DELAYS, filter_rows, sample_complex_normal

FAULTS = (
    "The label is not the SNR, which is about twice the label plus 5 dB, and 7, 10 and 16 dB "
    "more for PAM4, QAM16 and QAM64. So the noise level gives away the class.",
    "AM-SSB is noise at every label.",
    "The audio is one quiet clip, 60% silent, so most WBFM and AM-DSB frames are the same bare "
    "carrier.",
    "One fading realisation serves every transmission: training and test frames share the "
    "channel, and absolute phase can be learned.",
    "About 1% of the PSK, PAM and QAM frames fall in the filter's start-up and hold almost no "
    "signal.",
)

TRANSMISSION_SAMPLES = {
    **dict.fromkeys(("BPSK", "CPFSK", "GFSK"), 80_000),
    **dict.fromkeys(("PAM4", "QAM16", "QAM64", "QPSK"), 40_000),
    **dict.fromkeys(("AM-DSB", "AM-SSB"), 45_000),
    "8PSK": 26_600,
    "WBFM": 50_000,
}
NUM_CHANNEL_TAPS = 8
ROW_LENGTH = FRAME_LENGTH + NUM_CHANNEL_TAPS - 1
DRIFT_STEP = 2 * np.pi * 0.01 / SAMPLE_RATE  # 0.01 Hz, in radians per sample
NOISE_MEAN = -0.019 - 0.006j  # measured: GNU Radio draws its noise from a small, fixed pool

# The one fading realisation: the three paths' gains at these samples of a transmission,
# from a sum-of-sinusoids fader with 1 Hz of Doppler and RadioML's channel seed.
FADING_SAMPLES = np.array([0, 20_000, 40_000, 60_000, 80_000])
FADING_GAINS = np.array(
    [
        [-0.53 - 0.83j, 0.62 - 0.58j, 0.07 - 0.01j],
        [0.00 - 1.33j, 0.62 - 0.52j, -0.06 + 0.18j],
        [0.47 - 1.62j, 0.51 - 0.28j, -0.14 + 0.34j],
        [0.81 - 1.62j, 0.31 + 0.10j, -0.17 + 0.44j],
        [1.00 - 1.33j, 0.04 + 0.53j, -0.15 + 0.43j],
    ]
)


def generate_synth10a(frames_per_cell: int = 1000, seed: int = SEED) -> Frames:
    """Generate frames ordered by class, then SNR label."""
    return generate_cells(_generate_cell, 0, frames_per_cell, seed)


def _generate_cell(rng: RandomState, class_name: str, snr: int, num_frames: int) -> Signal:
    starts, carrier_phase = _sample_frame_starts(rng, TRANSMISSION_SAMPLES[class_name], num_frames)
    received = filter_rows(_generate_baseband(rng, class_name, starts), compute_fading_taps(starts))
    noise = NOISE_MEAN + sample_complex_normal(rng, num_frames, FRAME_LENGTH)
    # The label sets the noise's amplitude as if it were a power.
    return received * np.exp(1j * carrier_phase) + 10 ** (-snr / 10) * noise


def _sample_frame_starts(
    rng: RandomState, num_samples: int, num_frames: int
) -> tuple[SampleIndices, Real]:
    """Return each frame's start index in its transmission, and its carrier phase per sample."""
    # A transmission yields about 38 frames. Sampling from many keeps small cells representative.
    shape = (32 + num_frames // 16, 64)
    gaps = rng.randint(FRAME_LENGTH, num_samples // 20, shape, dtype=np.int32)
    gaps[:, 0] = rng.randint(50, 501, len(gaps), dtype=np.int32)
    starts = gaps.cumsum(axis=1)
    frequency_step = DRIFT_STEP * np.sqrt(gaps) * rng.standard_normal(shape)
    frequency = frequency_step.cumsum(axis=1)
    phase = ((frequency - frequency_step / 2) * gaps).cumsum(axis=1)
    selected = rng.permutation(np.flatnonzero(starts + ROW_LENGTH <= num_samples))[:num_frames]
    phase_ramp = np.outer(frequency.take(selected), np.arange(FRAME_LENGTH))
    return starts.take(selected), phase.take(selected)[:, None] + phase_ramp


def compute_fading_taps(starts: SampleIndices) -> Signal:
    """Return the channel's impulse response at the sample indices `starts` of a transmission."""
    coefficients = np.polynomial.polynomial.polyfit(
        FADING_SAMPLES, FADING_GAINS, len(FADING_GAINS) - 1
    )
    # GNU Radio's frames show each path spread by a sinc of half the usual width.
    path_responses = np.sinc(2 * (np.arange(NUM_CHANNEL_TAPS) - PATH_DELAYS[:, None]))
    return np.polynomial.polynomial.polyval(starts, coefficients).T @ path_responses


def _generate_baseband(rng: RandomState, class_name: str, starts: SampleIndices) -> Signal:
    if class_name in modulators.CONSTELLATIONS:
        return modulators.modulate_linear(
            rng, modulators.CONSTELLATIONS[class_name], starts, ROW_LENGTH
        )
    if class_name in modulators.FREQUENCY_PULSES:
        pulse = modulators.FREQUENCY_PULSES[class_name]
        return modulators.modulate_fsk(rng, pulse, starts, ROW_LENGTH)
    return sliding_window_view(_create_analog_transmissions()[class_name], ROW_LENGTH)[starts]


@cache
def _create_analog_transmissions() -> dict[str, Signal]:
    return {
        "AM-DSB": 1 + synthesize_quiet_clip(SAMPLE_RATE).astype(complex),
        "AM-SSB": np.zeros(TRANSMISSION_SAMPLES["AM-SSB"], complex),  # mixed with a sine of 0 Hz
        "WBFM": modulators.modulate_wideband_fm(
            modulators.apply_pre_emphasis(synthesize_quiet_clip(modulators.FM_RATE))
        ),
    }

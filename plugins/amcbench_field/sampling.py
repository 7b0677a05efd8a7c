"""Random draws and pulse shaping shared by the transmitters and the receiver."""

import math

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from scipy import fft

from amcbench_field.band import ComplexArray, RealArray

TRANSMISSION_LENGTH = 4096
"""In samples. Each transmitter targets a bandwidth of about 1/8 cycle per sample."""
SAMPLE_INDICES = np.arange(TRANSMISSION_LENGTH)
FREQUENCIES = fft.fftfreq(TRANSMISSION_LENGTH).astype(np.float32)
_RFFT_FREQUENCIES = fft.rfftfreq(TRANSMISSION_LENGTH).astype(np.float32)


def draw_bernoulli(rng: RandomState, probability: float) -> bool:
    return rng.random_sample() < probability


def draw_log_uniform(rng: RandomState, low: float, high: float) -> float:
    return low * math.pow(high / low, rng.random_sample())


def draw_gain(rng: RandomState, low_db: float, high_db: float) -> float:
    """Draw an amplitude gain that is uniform in dB between `low_db` and `high_db`."""
    return 10 ** (rng.uniform(low_db, high_db) / 20)


def draw_complex_normal(rng: RandomState, length: int) -> ComplexArray:
    return (rng.standard_normal(2 * length) * 0.5**0.5).astype(np.float32).view(np.complex64)


def draw_slow_process(
    rng: RandomState, num_knots: int, length: int = TRANSMISSION_LENGTH
) -> RealArray:
    """Draw a piecewise linear process with unit-variance Gaussian knots."""
    knots = rng.standard_normal(num_knots + 2)
    return np.interp(
        np.arange(length) * ((num_knots + 1) / length), np.arange(num_knots + 2), knots
    )


def draw_symbols(rng: RandomState, length: int, order: int) -> NDArray[np.intp]:
    """Draw whitened symbols, or packet data with preambles, constant runs and line codes."""
    data = rng.randint(order, size=length)
    if order == 2 and draw_bernoulli(rng, 0.2):
        data = np.stack([data, 1 - data], axis=1).ravel()[:length]  # Manchester
    if draw_bernoulli(rng, 0.5 if order == 2 else 0.7):
        return data
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(length)
        span = data[start : start + int(length * draw_log_uniform(rng, 0.03, 0.4))]
        patterns = ([0, order - 1], [0, order - 1], [0] * 7 + [order - 1], data[:8].copy())
        pattern = patterns[rng.randint(4)] if len(span) > 24 else data[:1].copy()
        span[:] = np.tile(pattern, len(span))[: len(span)]
    return data


def hold_levels(levels: RealArray, durations: RealArray | float) -> RealArray:
    """Hold each level for its duration. An edge between two samples is interpolated."""
    durations = np.broadcast_to(durations, levels.shape)
    edges, integral = np.cumsum(durations), np.cumsum(levels * durations)
    return np.diff(np.interp(np.arange(TRANSMISSION_LENGTH + 1) + edges[0], edges, integral))


def apply_gaussian_filter(waveform: RealArray, cutoff: float) -> RealArray:
    """Apply a Gaussian low-pass filter with its 3 dB point at `cutoff`."""
    gain = np.exp(-np.minimum(np.float32(0.3466 / cutoff**2) * _RFFT_FREQUENCIES**2, 40))
    return fft.irfft(fft.rfft(waveform.astype(np.float32)) * gain)

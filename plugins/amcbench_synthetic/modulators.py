"""Baseband transmitters. Each works on many short rows at once, never on a whole transmission."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import RandomState

from amcbench_synthetic.cells import Real, SampleIndices, Signal

SAMPLES_PER_SYMBOL = 8
ROLL_OFF = 0.35
PULSE_SYMBOLS = 88
FM_RATE = 220.5e3
FM_DEVIATION = 75e3
PRE_EMPHASIS_SECONDS = 75e-6


def _create_square_constellation(side: int) -> Signal:
    levels = np.arange(1 - side, side, 2)
    return (levels[:, None] + 1j * levels).ravel()


def _create_gaussian_pulse(bandwidth_time: float, num_symbols: int) -> Real:
    num_taps = num_symbols * SAMPLES_PER_SYMBOL
    time = (np.arange(1, num_taps + 1) - num_taps / 2) / SAMPLES_PER_SYMBOL
    gaussian = np.exp(-2 * (np.pi * bandwidth_time * time) ** 2 / np.log(2))
    return np.convolve(gaussian / gaussian.sum(), np.ones(SAMPLES_PER_SYMBOL))


CONSTELLATIONS: dict[str, Signal] = {
    "BPSK": np.array([-1, 1], complex),
    "QPSK": _create_square_constellation(2) / np.sqrt(2),
    "8PSK": np.exp(2j * np.pi * np.arange(8) / 8),
    "PAM4": np.array([-3, -1, 1, 3], complex),
    "QAM16": _create_square_constellation(4),
    "QAM64": _create_square_constellation(8),
}
# The frequency that one bit adds, in radians per sample.
FREQUENCY_PULSES: dict[str, Real] = {
    "CPFSK": np.full(SAMPLES_PER_SYMBOL, np.pi / 2 / SAMPLES_PER_SYMBOL),
    "GFSK": 0.1 * _create_gaussian_pulse(bandwidth_time=0.35, num_symbols=4),
}


@cache
def create_root_raised_cosine() -> Real:
    """Return the pulse, scaled so that unit-power symbols give a unit-power signal."""
    half_length = PULSE_SYMBOLS * SAMPLES_PER_SYMBOL // 2
    time = np.arange(-half_length, half_length + 1) / SAMPLES_PER_SYMBOL
    edge = 4 * ROLL_OFF * time  # never ±1 at this roll-off and rate
    pulse = (1 - ROLL_OFF) * np.sinc((1 - ROLL_OFF) * time)
    pulse += 4 * ROLL_OFF / np.pi * np.cos(np.pi * (1 + ROLL_OFF) * time)
    return pulse / (1 - edge**2)


def slice_rows(rows: Signal, starts: SampleIndices, length: int) -> Signal:
    """Return `length` samples of each row, from that row's index in `starts`."""
    return sliding_window_view(rows, length, axis=1)[np.arange(len(rows)), starts]


def shape_pulses(symbols: Real, pulse: Real, num_lead_symbols: int) -> Real:
    """Filter each row of `symbols` with `pulse`, omitting the first `num_lead_symbols` periods."""
    onsets = SAMPLES_PER_SYMBOL * np.arange(symbols.shape[1])
    lag = np.arange(onsets[num_lead_symbols], onsets[-1] + SAMPLES_PER_SYMBOL) - onsets[:, None]
    in_support = (lag >= 0) & (lag < len(pulse))
    return symbols @ np.where(in_support, pulse.take(lag, mode="clip"), 0)


def modulate_linear(
    rng: RandomState, constellation: Signal, starts: SampleIndices, length: int
) -> Signal:
    """Return rows that begin `starts` samples into transmissions of random symbols."""
    first_symbol, offset = np.divmod(starts, SAMPLES_PER_SYMBOL)
    index = first_symbol[:, None] + np.arange(-PULSE_SYMBOLS, length // SAMPLES_PER_SYMBOL + 2)
    symbols = constellation[rng.randint(len(constellation), size=index.shape, dtype=np.int32)]
    symbols[index < 0] = 0
    i, q = (
        shape_pulses(component, create_root_raised_cosine(), PULSE_SYMBOLS)
        for component in (symbols.real, symbols.imag)
    )
    return slice_rows(i + 1j * q, offset, length)


def modulate_fsk(rng: RandomState, pulse: Real, starts: SampleIndices, length: int) -> Signal:
    """Return rows that begin `starts` samples into continuous-phase FSK of random bits."""
    first_symbol, offset = np.divmod(starts, SAMPLES_PER_SYMBOL)
    num_lead_symbols = len(pulse) // SAMPLES_PER_SYMBOL
    size = (len(starts), num_lead_symbols + length // SAMPLES_PER_SYMBOL + 2)
    bits = 2.0 * rng.randint(2, size=size, dtype=np.int32) - 1
    # The bits sent before a row matter only through the phase that they leave.
    initial_phase = pulse.sum() * (2 * rng.binomial(first_symbol, 0.5) - first_symbol)
    phase = initial_phase[:, None] + shape_pulses(bits, pulse, num_lead_symbols).cumsum(axis=1)
    return slice_rows(np.exp(1j * phase), offset, length)


def apply_pre_emphasis(audio: Real) -> Real:
    """Apply the response 1 + sτ to `audio` sampled at FM_RATE."""
    return audio + PRE_EMPHASIS_SECONDS * FM_RATE * np.gradient(audio, axis=-1)


def modulate_wideband_fm(audio: Real) -> Signal:
    return np.exp(2j * np.pi * FM_DEVIATION / FM_RATE * audio.cumsum(axis=-1))

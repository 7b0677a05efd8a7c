"""Symbol rate estimation from the spectral line that symbol transitions produce."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from amcbench_field.band import ComplexArray, RealArray, compute_lowpass_gain, make_phasor
from amcbench_recordings.spectra import compute_power, compute_quantile

_MAX_FRAMES = 32
_ZERO_PADDING_FACTOR = 4
_MIN_DOMINANCE = 1.5
"""How far a clock's line must stand out, relative to any line that is no harmonic of it."""
_MIN_RUNS, _MIN_COHERENCE = 8, 0.2
_MAX_GLITCH_RATIO = 2.5
"""Runs are glitches if those that fill the time are longer by more than this factor."""


def estimate_symbol_rate(frames: ComplexArray, family: str | None, width: float) -> float | None:
    """Estimate the symbol rate. The result and `width` are in cycles per sample of `frames`.

    Preambles and line codes add lines below the symbol rate, and sharp edges add harmonics. So the
    search is near a coarse estimate, from `width` or from the shortest pulses.
    """
    if family not in ("ook", "fsk", "psk", "qam") or not width:
        return None
    frames = frames[:: -(-len(frames) // _MAX_FRAMES)] / np.abs(frames).max()
    frames = fft.ifft(fft.fft(frames) * _get_passband(frames.shape[1], round(width, 3)))
    envelope = np.abs(frames)
    if family in ("psk", "qam"):
        # Only unshaped pulses are much wider than their rate, and their line is unmistakable.
        rate = _find_spectral_line(envelope**2, 0.75 * width, 2.2 * width)
        return _find_spectral_line(envelope**2, 0.35 * width, 2.2 * width, 10) or rate
    is_on = envelope > compute_quantile(envelope, 0.97) / 2
    if family == "fsk":
        return _estimate_fsk_rate(frames, is_on)
    lengths = _get_run_lengths(is_on)
    if not (chip_length := _get_shortest_length(lengths)):
        return None
    line = _find_spectral_line(np.diff(envelope) ** 2, 0.8 / chip_length, 1.25 / chip_length, 1)
    # Pulses whose lengths are no multiples of one chip leave no line.
    is_chip = np.abs(lengths - chip_length) < max(0.15 * chip_length, 1)
    has_one_length = is_chip.sum() > 0.85 * np.sum(lengths < 1.6 * chip_length)
    return line or (1 / chip_length if has_one_length else None)


@lru_cache(16)
def _get_passband(frame_length: int, width: float) -> RealArray:
    return compute_lowpass_gain(fft.fftfreq(frame_length), 0.7 * width, 0.5 * width + 1e-6)


def _estimate_fsk_rate(frames: ComplexArray, is_on: NDArray[np.bool_]) -> float | None:
    frequencies = np.angle(frames[:, 1:] * frames[:, :-1].conj()) * (is_on[:, 1:] & is_on[:, :-1])
    states = ndimage.uniform_filter1d(frequencies, 3) > 0
    if not (symbol_length := _get_shortest_length(lengths := _get_run_lengths(states))):
        return None
    if (window := _get_typical_length(lengths)) > _MAX_GLITCH_RATIO * symbol_length:
        # An echo beats with the other tone, at the shift and not at the symbol rate.
        products = ndimage.uniform_filter1d(frames[:, 1:] * frames[:, :-1].conj(), window)
        states = ndimage.uniform_filter1d(np.angle(products), window // 2) > 0
        lengths = _get_run_lengths(states)
        if len(lengths) < _MIN_RUNS:
            return None
        symbol_length = _get_typical_length(lengths)
        changes, tolerance = np.diff(states).astype(np.float32), 1.25
    elif _has_longer_symbols(frequencies, symbol_length):
        return None
    else:
        changes = np.diff(frequencies) ** 2 * (is_on[:, 2:] & is_on[:, :-2])
        changes, tolerance = np.minimum(changes, compute_quantile(changes, 0.98)), 1.5
    rate = _find_spectral_line(changes, 1 / (tolerance * symbol_length), tolerance / symbol_length)
    return rate if rate and _is_synchronous(states, rate) else None


def _has_longer_symbols(frequencies: RealArray, symbol_length: float) -> bool:
    """Return whether `frequencies` barely averages out over 12 symbols, as random data would."""
    short, long = (
        ndimage.uniform_filter1d(frequencies, round(count * symbol_length)).std()
        for count in (1, 12)
    )
    return bool(long > 0.7 * short)


def _is_synchronous(states: NDArray[np.bool_], rate: float) -> bool:
    """Return whether the transitions in each row of `states` fall on a clock of `rate`."""
    transitions = (states[:, 1:] != states[:, :-1]).astype(np.float32)
    sums = np.abs(transitions @ make_phasor(rate * np.arange(transitions.shape[1])))
    return bool(sums.sum() > _MIN_COHERENCE * transitions.sum())


def _get_typical_length(lengths: NDArray[np.intp]) -> int:
    """Return the length up to which runs fill 15% of the time. Single symbols fill 25% of it."""
    lengths = np.sort(lengths)
    return int(lengths[np.searchsorted(lengths.cumsum(), 0.15 * lengths.sum())])


def _get_run_lengths(states: NDArray[np.bool_]) -> NDArray[np.intp]:
    rows, transitions = np.nonzero(states[:, 1:] != states[:, :-1])
    return (transitions[1:] - transitions[:-1])[rows[1:] == rows[:-1]]


def _get_shortest_length(lengths: NDArray[np.intp]) -> float | None:
    """Return the mean length of the shortest runs, or None if there are too few runs."""
    if len(lengths) < _MIN_RUNS:
        return None
    return float(lengths[lengths <= 1.5 * compute_quantile(lengths, 0.2)].mean())


def _find_spectral_line(
    changes: RealArray, low: float, high: float, min_dominance: float = _MIN_DOMINANCE
) -> float | None:
    """Return the frequency of the significant line between `low` and `high`, if one dominates."""
    fft_size = fft.next_fast_len(_ZERO_PADDING_FACTOR * changes.shape[1], real=True)
    changes = changes - ndimage.uniform_filter1d(changes, changes.shape[1] // 8)
    spectrum = compute_power(fft.rfft(changes, fft_size)).sum(axis=0)
    medians = ndimage.median_filter(spectrum[::_ZERO_PADDING_FACTOR], 61, mode="mirror")
    bins = np.arange(int(low * fft_size) + 1, min(int(high * fft_size) + 1, len(spectrum)))
    medians = medians[bins // _ZERO_PADDING_FACTOR]
    is_line = spectrum[bins] > medians * (2 + 14 / len(changes) ** 0.75)
    if not is_line.any():
        return None
    # The added level keeps faint lines in the stopband from ranking first.
    bins, contrasts = bins[is_line], (spectrum[bins] / (medians + 0.5 * medians.max()))[is_line]
    best_bin = bins[contrasts.argmax()]
    # A repeated preamble or slot adds a comb of lines, of which the clock's may not be the highest.
    distances = np.abs(bins - best_bin * np.rint(bins / best_bin))
    is_other = distances > 0.02 * best_bin + 2 * _ZERO_PADDING_FACTOR
    if contrasts.max() < min_dominance * contrasts[is_other].max(initial=0):
        return None
    return float(best_bin / fft_size)

"""Burst detection. It uses no model, because one trained on RadioML labels noise as AM-SSB.

A cell (one hop of the spectrogram) is active if part of its spectrum exceeds the shape of the
background. Total power has little weight, since automatic gain control changes it.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, sparse

from amcbench_field.band import RealArray, make_phasor, wrap_frequency
from amcbench_recordings.background import Background
from amcbench_recordings.spectra import compute_periodograms

_CHUNK_SAMPLES = 1 << 17
_SMOOTHING_RADIUS = 4
"""Each cell is averaged with this many cells on each side."""
_LOOKAHEAD = _SMOOTHING_RADIUS + 1
_THRESHOLDS = {1: 5.5, 4: 3.6, 16: 2.4}
"""Maps a number of pooled bins to a ratio to the noise spectrum that noise almost never reaches."""
_HYSTERESIS_RATIO = 0.65
"""A detected signal continues while it stays above this fraction of the threshold."""
_MAX_NOISE_GAIN = 300
_STOPBAND_RATIO = 0.3
_ECHO_POWER_RATIO = 0.01
"""A pulse below this fraction of an adjacent burst's power is an echo in the receiver."""
_MAX_GAP_SYMBOLS = 100
MAX_GAP_SAMPLES = 1 << 18
_MIN_BURST_CELLS = 3
_MAX_BURST_SAMPLES = 1 << 20


class Burst(NamedTuple):
    start: int
    stop: int
    power: float
    centre: float
    width: float
    symbol_length: float
    """The approximate number of samples per symbol or pulse."""
    is_confirmed: bool
    """Whether the score reached the full threshold."""


class BurstDetector:
    """Finds the bursts of a growing sequence of samples, merging the pulses of each."""

    def __init__(self) -> None:
        self.position = 0
        """The number of samples searched so far."""
        self.open_burst: Burst | None = None
        """The burst that later pulses may extend."""
        self.num_active = 0
        """The number of samples in the pulses of the last `detect_bursts` call."""

    def detect_bursts(self, background: Background, is_final: bool) -> list[Burst]:
        """Search the new samples of `background.capture`, and return the bursts that have ended."""
        cell_length, num_samples = len(background.noise) // 2, background.capture.num_samples
        num_cells = (num_samples - self.position) // cell_length
        # A cell's score depends on the cells after it.
        num_cells = max(num_cells, int(not self.position)) if is_final else num_cells - _LOOKAHEAD
        stop, ended = self.position + cell_length * max(num_cells, 0), []
        self.num_active = 0
        for start in range(self.position, stop, step := max(_CHUNK_SAMPLES, 64 * cell_length)):
            for pulse in _detect_pulses(background, start, min(start + step, stop)):
                self.num_active += pulse.stop - pulse.start
                current = self.open_burst
                merged = current and _merge_pulse(current, pulse, cell_length)
                if current and not merged:
                    ended.append(current)
                self.open_burst = merged or pulse
        self.position = stop
        if (burst := self.open_burst) and (
            is_final or stop - burst.stop > _get_max_gap(burst.symbol_length, cell_length)
        ):
            is_at_end = num_samples - burst.stop < cell_length
            ended.append(burst._replace(stop=num_samples) if is_at_end else burst)
            self.open_burst = None
        min_length = min(_MIN_BURST_CELLS * cell_length, num_samples)
        return [b for b in ended if b.is_confirmed and b.stop - b.start >= min_length]


def find_bursts(background: Background) -> list[tuple[int, int]]:
    """Return the start and stop of each transmission in a complete capture."""
    return [(b.start, b.stop) for b in BurstDetector().detect_bursts(background, is_final=True)]


def split_long_bursts(bursts: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Split bursts longer than `_MAX_BURST_SAMPLES` into equal chunks, to bound memory."""
    for start, stop in bursts:
        num_chunks = -((start - stop) // _MAX_BURST_SAMPLES)
        yield from pairwise(
            start + (stop - start) * index // num_chunks for index in range(num_chunks + 1)
        )


def _get_max_gap(symbol_length: float, cell_length: int) -> float:
    return max(
        _SMOOTHING_RADIUS * cell_length, min(_MAX_GAP_SYMBOLS * symbol_length, MAX_GAP_SAMPLES)
    )


def _merge_pulse(current: Burst, pulse: Burst, cell_length: int) -> Burst | None:
    """Return `current` after `pulse`, or None if `pulse` starts another burst."""
    gap = pulse.start - current.stop
    if gap > _get_max_gap(min(current.symbol_length, pulse.symbol_length), cell_length):
        return None
    is_adjacent = gap <= _SMOOTHING_RADIUS * cell_length
    is_echo = (
        pulse.power < _ECHO_POWER_RATIO * current.power
        and pulse.stop - pulse.start < _CHUNK_SAMPLES
    )
    # Echoes and noise spikes neither end nor extend a pulse train.
    if is_echo or not (pulse.is_confirmed or is_adjacent):
        return current
    is_same_band = abs(wrap_frequency(pulse.centre - current.centre)) < max(
        pulse.width, current.width
    )
    is_continuation = is_adjacent or (is_same_band and current.is_confirmed)
    if not is_continuation or current.power < _ECHO_POWER_RATIO * pulse.power:
        return None
    return pulse._replace(
        start=current.start,
        is_confirmed=current.is_confirmed or pulse.is_confirmed,
        power=(current.power * pulse.power) ** 0.5,
    )


def _detect_pulses(background: Background, start: int, stop: int) -> list[Burst]:
    """Return the runs of active cells from sample `start` to `stop`."""
    fft_size, num_samples = len(background.noise), background.capture.num_samples
    cell_length = fft_size // 2
    num_cells = (stop - start) // cell_length
    num_before = min(start // cell_length, _SMOOTHING_RADIUS)
    num_after = min(max((num_samples - stop) // cell_length, 0), _SMOOTHING_RADIUS)
    # Keep windows inside the capture, since truncation would cause spectral leakage.
    begin = max(start - num_before * cell_length - cell_length // 2, 0)
    end = max(min(stop + num_after * cell_length + cell_length // 2, num_samples), begin + fft_size)
    spectra = compute_periodograms(background.read(begin, end), fft_size, cell_length)
    if num_missing := num_before + num_cells + num_after - len(spectra):
        spectra = np.pad(spectra, ((0, num_missing), (0, 0)), "edge")
    inner = slice(num_before, num_before + num_cells)
    score, gain = (values[inner] for values in _score_cells(spectra, background))
    if not len(cells := np.flatnonzero(score > _HYSTERESIS_RATIO)):
        return []
    excess = spectra[inner][cells] - 2 * gain[cells, None] * background.noise.astype(np.float32)
    excess = np.maximum(excess, 0) * background.search_band.get_mask(fft_size)
    strength, firsts = excess.sum(axis=1), _find_run_starts(cells)
    run_peaks = np.maximum.reduceat(strength, firsts).repeat(np.diff(firsts, append=len(cells)))
    is_strong = strength >= _ECHO_POWER_RATIO * run_peaks
    cells, strength, excess = cells[is_strong], strength[is_strong], excess[is_strong]
    firsts = _find_run_starts(cells)
    starts, lengths = start + cell_length * cells[firsts], np.diff(firsts, append=len(cells))
    # The product with a sparse matrix is many times faster than `np.add.reduceat` along rows.
    membership = sparse.csr_array(
        (np.ones(len(cells), np.float32), np.arange(len(cells)), np.r_[firsts, len(cells)])
    )
    run_spectra = membership @ excess
    peaks = run_spectra.max(axis=1, keepdims=True)
    squared = np.square(run_spectra / np.where(peaks > 0, peaks, 1)) + 1e-12
    num_bins = np.sqrt(squared).sum(axis=1) ** 2 / squared.sum(axis=1)
    columns = (
        starts,
        np.minimum(starts + cell_length * lengths, num_samples),
        np.maximum.reduceat(strength, firsts),
        np.angle(squared @ make_phasor(np.arange(fft_size) / fft_size)) / (2 * np.pi),
        np.maximum(num_bins, 4) / fft_size,
        # The window alone spreads a tone over about two bins.
        np.minimum(cell_length * lengths, fft_size / np.sqrt(np.maximum(num_bins**2 - 5, 1e-9))),
        np.maximum.reduceat(score[cells], firsts) > 1,
    )
    return list(map(Burst._make, zip(*(column.tolist() for column in columns), strict=True)))


def _find_run_starts(cells: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return the indices in the sorted `cells` at which a run of consecutive values starts."""
    return np.flatnonzero(np.diff(cells, prepend=-2) > 1)


def _score_cells(spectra: RealArray, background: Background) -> tuple[RealArray, RealArray]:
    """Return each cell's detection score, whose threshold is 1, and its noise gain."""
    if background.has_continuous_signal:
        return np.where(spectra.any(axis=1), 2.0, 0), np.ones(len(spectra), np.float32)
    # A filter's stopband contains mostly leakage and rounding error, so clamp its level.
    stopband_level = max(float(_STOPBAND_RATIO * background.floor.mean()), 1e-37)
    ratios: RealArray = spectra / np.maximum(background.noise, stopband_level, dtype=np.float32)
    averaged = _smooth_over_time(ratios)
    # Spurs are overstated in the noise spectrum and may not follow the gain, so they are left out.
    is_noise = (background.floor > stopband_level) & (background.noise < 3 * background.floor)
    passband = is_noise.reshape(-1, 4).all(axis=1)
    groups = _pool_bins(averaged, 4)[:, passband if passband.any() else slice(None)]
    rank = groups.shape[1] // 5
    gain = np.clip(np.partition(groups, rank, axis=1)[:, rank] / 0.8, 1, _MAX_NOISE_GAIN)
    mask = background.search_band.get_mask(spectra.shape[1])
    score, unsmoothed_score = (
        _score_peaks(cell_ratios * mask, gain) for cell_ratios in (averaged, ratios)
    )
    # Smoothing spreads a strong signal into adjacent empty cells, so mask those.
    return np.where(
        unsmoothed_score
        > ndimage.maximum_filter1d(unsmoothed_score, 2 * _SMOOTHING_RADIUS + 1) / 4,
        score,
        0,
    ), gain


def _smooth_over_time(ratios: RealArray) -> RealArray:
    padded = np.pad(ratios, ((_SMOOTHING_RADIUS, _SMOOTHING_RADIUS), (0, 0)), "symmetric")
    triple_sums = padded[:-2] + padded[1:-1] + padded[2:]
    return (triple_sums[:-6] + triple_sums[3:-3] + triple_sums[6:]) / 9


def _pool_bins(ratios: RealArray, num_bins: int) -> RealArray:
    return (ratios.reshape(-1, num_bins) @ np.full(num_bins, 1 / num_bins, np.float32)).reshape(
        len(ratios), -1
    )


def _score_peaks(ratios: RealArray, gain: RealArray) -> RealArray:
    peaks = (
        ((ratios if num_bins == 1 else _pool_bins(ratios, num_bins)).max(axis=1) / gain - 1)
        / (threshold - 1)
        for num_bins, threshold in _THRESHOLDS.items()
    )
    return np.maximum.reduce(list(peaks))

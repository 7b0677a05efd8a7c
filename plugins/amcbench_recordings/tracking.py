"""A background estimate that follows the receiver's drift."""

from dataclasses import replace

import numpy as np

from amcbench_field.band import ComplexArray
from amcbench_recordings.background import Background, SearchBand, estimate_background
from amcbench_recordings.recording import Capture, SampleSource
from amcbench_recordings.spectra import compute_periodograms, compute_power, compute_quantile

_WINDOW_SAMPLES = 1 << 18
_UPDATE_SECONDS, _MAX_UPDATE_SAMPLES = 2.0, 1 << 22
_MIN_UPDATE_FRACTION = 1 / 4
"""The fraction of the update interval after which a drop in power causes an early update."""
_MAX_POWER_DROP = 0.5
_MAX_FLOOR_RISE = 3
"""A floor that rises by more than this in part of the band, relative to the rest, is a signal."""
_MIN_ACTIVE_FRACTION = 0.05
_BLOCK_LENGTH, _MIN_BLOCKS, _MAX_BLOCKS = 1024, 8, 32


class BackgroundTracker:
    """Follows the DC offset in every block, and estimates the rest again at intervals."""

    def __init__(
        self,
        samples: SampleSource,
        search_band: SearchBand,
        keep_dc: bool,
        sample_rate: float | None,
    ) -> None:
        self._samples, self._keep_dc = samples, keep_dc
        self._interval = min(_UPDATE_SECONDS * (sample_rate or np.inf), _MAX_UPDATE_SAMPLES)
        self._update_position, self._num_active = samples.num_samples, 0
        self.background = estimate_background(samples, search_band, keep_dc)
        self._noise_like_balance = 0
        """The samples classified as noise since the last update, less those of signals."""

    def count_active(self, num_samples: int) -> None:
        """Record that the detector found a signal in `num_samples` more samples."""
        self._num_active += num_samples

    def count_labelled(self, num_samples: int, is_noise_like: bool) -> None:
        """Record that `num_samples` active samples were classified, as noise or as a signal."""
        self._noise_like_balance += num_samples if is_noise_like else -num_samples

    def update(self, block: ComplexArray) -> None:
        """Adapt to `block`, the latest samples, before they are searched for signals."""
        elapsed = self._samples.num_samples - self._update_position
        rows = block[: len(block) // _BLOCK_LENGTH * _BLOCK_LENGTH].reshape(-1, _BLOCK_LENGTH)
        rows = rows[:: max(len(rows) // _MAX_BLOCKS, 1)]
        self._track_dc_offset(rows)
        # The first estimate of a live stream may rest on few samples.
        is_due = elapsed >= self._interval or elapsed >= self._update_position < _WINDOW_SAMPLES
        if is_due or (
            elapsed >= _MIN_UPDATE_FRACTION * self._interval and self._has_dropped(block)
        ):
            estimate = self._estimate_background(self.background.search_band)
            if self._is_acceptable(estimate, self._num_active / max(elapsed - len(block), 1)):
                self.background = estimate
            self._update_position, self._num_active = self._samples.num_samples, 0
            self._noise_like_balance = 0

    def set_search_band(self, search_band: SearchBand) -> None:
        self.background = self._estimate_background(search_band)

    def get_window(self) -> Capture:
        """Return the latest samples."""
        num_samples = min(self._samples.num_samples, _WINDOW_SAMPLES)
        return Capture(self._samples, self._samples.num_samples - num_samples, num_samples)

    def _estimate_background(self, search_band: SearchBand) -> Background:
        estimate = estimate_background(self.get_window(), search_band, self._keep_dc)
        return replace(estimate, capture=self._samples)

    def _track_dc_offset(self, rows: ComplexArray) -> None:
        """Take the median of the rows that hold only noise. A large step is a carrier instead."""
        background = self.background
        if self._keep_dc or background.has_continuous_signal or not len(rows):
            return
        means, noise_power = rows.mean(axis=1), background.floor.mean()
        variances = compute_power(rows).mean(axis=1) - compute_power(means)
        is_noise = (variances > 0) & (variances < 4 * noise_power)
        means = means[is_noise & (compute_power(means - background.dc) < noise_power)]
        if len(means) >= min(_MIN_BLOCKS, len(rows)):
            dc = complex(np.median(means.real), np.median(means.imag))
            self.background = replace(background, dc=dc)

    def _has_dropped(self, block: ComplexArray) -> bool:
        """Return whether the noise has become weaker, or a continuous signal has ended."""
        background = self.background
        fft_size, quiet = len(background.noise), background.quiet_spectrum
        row_length = 8 * fft_size
        rows = block[: len(block) // row_length * row_length].reshape(-1, row_length)
        rows = rows[:: max(len(rows) // _MAX_BLOCKS, 1)]
        if not len(rows := rows[rows.any(axis=1)]):
            return False
        weights = quiet * background.search_band.get_mask(fft_size)
        spectra = compute_periodograms(rows - np.complex64(background.dc), fft_size).mean(axis=1)
        return bool(compute_quantile(spectra @ weights, 0.1) < _MAX_POWER_DROP * (quiet @ weights))

    def _is_acceptable(self, estimate: Background, active_fraction: float) -> bool:
        """Reject an estimate from a window that a signal fills, if the noise is already known."""
        current = self.background
        if current.has_continuous_signal or active_fraction < _MIN_ACTIVE_FRACTION:
            return True
        if estimate.has_continuous_signal:
            return False
        if self._noise_like_balance > 0:
            return True
        old_floor = np.interp(
            np.linspace(0, 1, len(estimate.floor)),
            np.linspace(0, 1, len(current.floor)),
            np.maximum(current.floor, 0.3 * current.floor.mean()),
        )
        ratios = estimate.floor / old_floor
        return bool(ratios.max() < _MAX_FLOOR_RISE * max(compute_quantile(ratios, 0.3), 1))

"""Background estimation for a capture: DC offset, noise spectrum and spurs."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from amcbench_field.band import CARRIER_BINS, ComplexArray, RealArray, wrap_frequency
from amcbench_recordings.dc_offset import (
    DC_RELATIVE_TOLERANCE,
    estimate_dc_offset,
    get_low_power_mask,
)
from amcbench_recordings.recording import SampleSource
from amcbench_recordings.spectra import (
    compute_periodograms,
    compute_power,
    get_bin_offsets,
    resample_spectrum,
)

_MIN_FFT_SIZE = 256
_MAX_BACKGROUND_SAMPLES = 1 << 19
_MIN_DROPOUT_LENGTH = 32
_MAX_RESOLUTION_FACTOR = 16
_MAX_CORRELATION_SAMPLES = 1 << 16
_MIN_NOISE_BANDWIDTH = 0.07
"""In cycles per sample. A narrower band is a signal, such as SSB, and not filtered noise."""
_MIN_NOISE_KURTOSIS = 1.72
"""The minimum kurtosis of noise that is clipped by a receiver at full gain."""
_MIN_SPUR_RATIO = 2.5
"""The minimum ratio of a spur to the noise floor in its bin."""
_MAX_SPUR_POWER = 3
"""Relative to the total noise. A stronger line is a carrier, unless bursts are as strong."""


@dataclass(frozen=True)
class SearchBand:
    """The frequency range in which to search for signals, in cycles per sample."""

    centre: float = 0.0
    half_width: float = 0.5

    def contains(self, frequency: float) -> bool:
        return abs(wrap_frequency(frequency - self.centre)) <= self.half_width

    def get_mask(self, fft_size: int) -> NDArray[np.bool_]:
        if self.half_width >= 0.5:
            return np.ones(fft_size, bool)
        return np.abs(get_bin_offsets(fft_size, self.centre)) <= max(
            self.half_width, 1.5 / fft_size
        )


@dataclass(frozen=True)
class Background:
    capture: SampleSource
    search_band: SearchBand
    dc: complex
    noise: RealArray
    """The noise spectrum, with spurs scaled up to allow for their fluctuation."""
    floor: RealArray
    """The noise spectrum without spurs."""
    quiet_spectrum: RealArray
    """The mean spectrum of the quietest blocks, including any continuous signal."""
    has_continuous_signal: bool = False
    """If true, the noise was never observed alone and is assumed to be white."""
    _resampled: dict[int, tuple[RealArray, NDArray[np.bool_]]] = field(
        default_factory=dict, init=False
    )

    def resample_noise(self, fft_size: int) -> tuple[RealArray, NDArray[np.bool_]]:
        """Return the noise spectrum in `fft_size` bins, and a mask of the receiver's passband."""
        if cached := self._resampled.get(fft_size):
            return cached
        noise, floor = (resample_spectrum(values, fft_size) for values in (self.noise, self.floor))
        # A spur's peak grows with the FFT size.
        noise[noise > 3 * floor] *= max(fft_size / len(self.noise), 1)
        result = noise, floor > 0.03 * floor.mean()
        if fft_size.bit_count() == 1:  # the other sizes come from bursts' lengths, and are many
            self._resampled[fft_size] = result
        return result

    def read(self, start: int, stop: int) -> ComplexArray:
        return _subtract_dc(self.dc, self.capture.read(start, stop))


def _subtract_dc(dc: complex, samples: ComplexArray) -> ComplexArray:
    if not dc:
        return samples
    is_zero, samples = samples == 0, samples - np.complex64(dc)
    samples[np.abs(samples) < DC_RELATIVE_TOLERANCE * abs(dc)] = 0
    # A dropout has no DC offset, and subtracting one from it would create a carrier.
    if is_zero[..., ::_MIN_DROPOUT_LENGTH].any():
        filter_size = (1,) * (samples.ndim - 1) + (_MIN_DROPOUT_LENGTH + 1,)
        samples[
            ndimage.maximum_filter(ndimage.minimum_filter(is_zero, filter_size), filter_size)
        ] = 0
    return samples


def sample_blocks(capture: SampleSource, block_length: int) -> ComplexArray:
    """Return evenly spaced blocks of `capture` as rows, excluding those that touch a dropout."""
    max_blocks = max(capture.num_samples // block_length, 1)
    num_blocks = min(max_blocks, max(_MAX_BACKGROUND_SAMPLES // block_length, 16))
    starts = (block_length * (index * max_blocks // num_blocks) for index in range(num_blocks))
    blocks = np.stack(
        [capture.read(start, start + block_length) for start in starts], dtype=complex
    )
    is_complete = blocks[:, :_MIN_DROPOUT_LENGTH].any(axis=1) & blocks[
        :, -_MIN_DROPOUT_LENGTH:
    ].any(axis=1)
    return blocks[is_complete] if is_complete.any() else blocks


def estimate_background(
    capture: SampleSource, search_band: SearchBand, keep_dc: bool
) -> Background:
    fft_size = _MIN_FFT_SIZE
    while fft_size * search_band.half_width < 4 and fft_size < min(capture.num_samples / 32, 8192):
        fft_size *= 2
    blocks = sample_blocks(capture, 2 * fft_size)
    dc = 0 if keep_dc else estimate_dc_offset(blocks)
    blocks = _subtract_dc(dc, blocks)
    if not len(blocks := blocks[blocks.any(axis=1)]):
        ones = np.ones(fft_size)
        return Background(capture, search_band, dc, ones, ones, ones)
    spectra, mask = (
        compute_periodograms(blocks, fft_size).mean(axis=1),
        search_band.get_mask(fft_size),
    )
    noise_mask, mean_spectrum = _get_noise_mask(spectra[:, mask]), spectra.mean(axis=0, dtype=float)
    noise = spectra[noise_mask].mean(axis=0, dtype=float) + 1e-12 * mean_spectrum.max()
    floor = ndimage.median_filter(noise, int(2 * _MIN_NOISE_BANDWIDTH * fft_size) | 1, mode="wrap")
    spurs = noise > _MIN_SPUR_RATIO * floor
    # The median keeps the steep edges of a receiver's filter, and the mean its ripple.
    smooth = ndimage.uniform_filter1d(np.where(spurs, floor, noise), 3, mode="wrap")
    background = Background(
        capture,
        search_band,
        dc,
        np.where(spurs, 3 * noise, np.maximum(smooth, floor)),
        floor,
        noise,
    )

    if not _is_spur_under_bursts(spectra * mask, noise * mask, floor) and _has_continuous_signal(
        background, blocks[noise_mask], noise, mean_spectrum, keep_dc
    ):
        white = np.full(fft_size, _estimate_noise_level(noise))
        return Background(capture, search_band, dc, white, white, noise, has_continuous_signal=True)
    return background


def _is_spur_under_bursts(spectra: RealArray, noise: RealArray, floor: RealArray) -> bool:
    """Return whether the noise blocks contain only a line whose power is unaffected by bursts.

    A modulated carrier fails the test: AM sidebands are weaker, and FM sidebands take its power.
    """
    line_mask = np.abs(
        get_bin_offsets(len(noise), noise.argmax() / len(noise))
    ) < CARRIER_BINS / 2 / len(noise)
    excess = (noise - _MIN_SPUR_RATIO * floor).clip(0)
    if excess @ line_mask <= 0.9 * excess.sum():
        return False
    line_power = noise @ line_mask
    burst_mask = (spectra - 2 * noise) @ ~line_mask > 0.5 * line_power
    return bool(
        burst_mask.sum() >= 4 and 0.7 < np.median(spectra[burst_mask] @ line_mask) / line_power < 2
    )


def _has_continuous_signal(
    background: Background,
    noise_blocks: ComplexArray,
    noise: RealArray,
    mean_spectrum: RealArray,
    keep_dc: bool,
) -> bool:
    """Return whether the strongest signal is also in `noise_blocks`, whose spectrum is `noise`."""
    floor, mask = background.floor, background.search_band.get_mask(len(noise))
    continuous_spectrum = _compute_continuous_spectrum(background) * mask
    peak_bin, line_bin = continuous_spectrum.argmax(), (mean_spectrum * mask).argmax()
    is_steady = noise > mean_spectrum / 30  # allows for fading
    # The window leaves two thirds of a line's power in its bin.
    max_spur_power = (
        20 * floor[0] if keep_dc and line_bin == 0 else _MAX_SPUR_POWER * floor[mask].sum() / 1.5
    )
    if line_bin in (0, 1, len(noise) - 1):  # the subtracted DC offset fluctuates slightly
        max_spur_power = max(max_spur_power, 0.1 * len(noise) * abs(background.dc) ** 2)
    is_carrier = is_steady[line_bin] and noise[line_bin] > max_spur_power
    # A receiver's own noise may rise towards 0 Hz, so a peak there must be higher.
    min_ratio = 8 if min(peak_bin, len(noise) - peak_bin) < 0.02 * len(noise) else 5
    is_narrow = (
        is_steady[peak_bin]
        and min(noise[peak_bin], continuous_spectrum[peak_bin]) > min_ratio * floor[peak_bin]
    )
    powers = compute_power(noise_blocks)
    has_constant_envelope = (
        np.median(powers.std(axis=1) / powers.mean(axis=1)) < 0.5
    )  # for noise it is 1
    if is_carrier or is_narrow or has_constant_envelope:
        return True
    # Weighting by the strongest band raises a weak signal above the out-of-band noise.
    weights = np.sqrt(continuous_spectrum / (continuous_spectrum.max() or 1))
    spurless_weights = weights * np.where(noise > _MIN_SPUR_RATIO * floor, floor / noise, 1)
    return (
        # Impulsive noise looks keyed too, but has no peak in its spectrum.
        (
            continuous_spectrum[peak_bin] > 6 * np.median(continuous_spectrum[mask])
            and _is_keyed(_filter_blocks(noise_blocks, weights))
        )
        or not _is_gaussian(_filter_blocks(noise_blocks, spurless_weights))
        or _has_cyclic_prefix(background, 2 * float(noise.mean()))
    )


def _filter_blocks(blocks: ComplexArray, gain: RealArray) -> ComplexArray:
    """Apply the frequency response `gain`, and normalize each block to unit power."""
    filtered = fft.ifft(fft.fft(blocks) * resample_spectrum(gain, blocks.shape[1]))
    return filtered / np.sqrt(compute_power(filtered).mean(axis=1, keepdims=True) + 1e-60)


def _is_keyed(unit_power_blocks: ComplexArray) -> bool:
    """Detect on-off keying, which lowers the mean amplitude below the 0.89 of unit-power noise."""
    return bool(np.median(np.abs(unit_power_blocks).mean(axis=1)) < 0.83)


def _estimate_noise_level(spectrum: RealArray) -> float:
    """Estimate the noise level over the whole band, or within the passband if it is filtered."""
    smoothed_spectrum = ndimage.median_filter(spectrum, 9, mode="wrap")
    pedestal = np.quantile(
        smoothed_spectrum[smoothed_spectrum > smoothed_spectrum.max() / 1000], 0.3
    )
    return float(
        max(np.quantile(spectrum, 0.2), pedestal * (smoothed_spectrum.max() > 6 * pedestal))
    )


def _get_noise_mask(spectra: RealArray) -> NDArray[np.bool_]:
    """Return a mask of the low-power blocks, excluding those with a weak narrowband signal."""
    low_power_mask = get_low_power_mask(spectra.sum(axis=1))
    smooth = ndimage.uniform_filter1d(spectra, 3, axis=1, mode="wrap")
    baseline = np.quantile(smooth[low_power_mask], 0.04, axis=0)
    baseline += 0.01 * baseline.mean() + 1e-30  # ignores a filter's stopband
    # In noise alone the median is 2.5 times that level, and one of the bins reaches about 10.
    is_busy = (np.median(smooth[low_power_mask], axis=0) > 5 * baseline) & (
        low_power_mask.sum() >= 100
    )
    noise_mask = low_power_mask & (smooth < np.where(is_busy, 5, 16) * baseline).all(axis=1)
    return noise_mask if noise_mask.sum() >= max(low_power_mask.sum() / 40, 3) else low_power_mask


def _compute_continuous_spectrum(background: Background) -> RealArray:
    """Compute the mean spectrum without its lines, at a resolution that keeps narrow signals."""
    fft_size = len(background.noise)
    factor = int(
        np.clip(background.capture.num_samples // (8 * fft_size), 1, _MAX_RESOLUTION_FACTOR)
    )
    blocks = _subtract_dc(background.dc, sample_blocks(background.capture, factor * fft_size))
    fine_spectrum = compute_periodograms(blocks, factor * fft_size).mean(axis=(0, 1), dtype=float)
    fine_spectrum = ndimage.median_filter(fine_spectrum, 15, mode="wrap")
    return ndimage.uniform_filter1d(fine_spectrum, factor, mode="wrap")[::factor].clip(0)


def _is_gaussian(unit_power_blocks: ComplexArray) -> bool:
    """Return whether the blocks are circular Gaussian, as noise is after any filter."""
    spectrum = compute_power(fft.fft(unit_power_blocks)).mean(axis=0)
    num_independent = spectrum.sum() ** 2 / (np.sum(spectrum**2) or 1)
    if num_independent < 8:  # too few samples for the test
        return True
    # This is 2 for noise, less the bias and spread of a short block. PSK and QAM lower it.
    kurtosis = np.mean(compute_power(unit_power_blocks) ** 2, axis=1).clip(max=3).mean()
    tolerance = min(6 / np.sqrt(num_independent * len(unit_power_blocks)), 0.3)
    # The square of a noncircular signal, such as BPSK, has a line at twice its carrier.
    squared = (
        compute_power(fft.fft(unit_power_blocks**2)).mean(axis=0) / unit_power_blocks.shape[1] ** 2
    )
    expected = 2 * fft.ifft(fft.fft(spectrum / (spectrum.sum() or 1)) ** 2).real
    line_mask = squared > np.maximum(
        expected * (1.5 + 8 / np.sqrt(len(unit_power_blocks)) + 8 / len(unit_power_blocks)), 0.06
    )
    # Noise with I/Q imbalance has such a line too, but its kurtosis is over 2.
    is_noncircular = line_mask.any() and kurtosis < 2
    return bool(
        kurtosis > min(1.92 - 2 / num_independent - tolerance, _MIN_NOISE_KURTOSIS)
        and not is_noncircular
    )


def _has_cyclic_prefix(background: Background, max_power: float) -> bool:
    """Detect OFDM by its cyclic prefix: an autocorrelation peak at one lag, but not at twice it."""
    fft_size, total = len(background.noise), background.capture.num_samples
    start = max(total - _MAX_BACKGROUND_SAMPLES, 0) // 2
    samples = background.capture.read(start, min(start + _MAX_BACKGROUND_SAMPLES, total))
    # Exact zeros are padding or a closed squelch, so they are left out.
    blocks = samples[: len(samples) // fft_size * fft_size].reshape(-1, fft_size)
    blocks = blocks[blocks.any(axis=1)]
    num_blocks = min(len(blocks), _MAX_CORRELATION_SAMPLES // fft_size)
    blocks = _subtract_dc(background.dc, blocks[(len(blocks) - num_blocks) // 2 :][:num_blocks])
    num_samples = blocks.size
    blocks[compute_power(blocks).mean(axis=1) > max_power] = 0
    if (num_kept := np.count_nonzero(blocks.any(axis=1)) * fft_size) < 8 * fft_size:
        return False
    # Limit impulses and spectral lines, since both kinds of interference are periodic too.
    limited = blocks.ravel() / np.sqrt(np.maximum(compute_power(blocks).ravel(), max_power))
    spectrum = compute_power(fft.fft(limited)).astype(float).reshape(fft_size, -1)
    median_spectrum = (
        np.median(spectrum, axis=1, keepdims=True)
        * background.search_band.get_mask(fft_size)[:, None]
    )
    if not (clipped_spectrum := np.minimum(spectrum, 8 * median_spectrum).ravel()).any():
        return False
    correlation = np.abs(fft.rfft(clipped_spectrum)) / clipped_spectrum.sum()
    min_lag = round(32 * np.mean(median_spectrum**2) / np.mean(median_spectrum) ** 2)
    # If blocks were zeroed, long lags would correlate with the pattern of zeros.
    if min_lag + 64 > (
        max_lag := min(num_kept // 5, 12_000) if num_kept > 0.8 * num_samples else fft_size
    ):
        return False
    lag = min_lag + int(correlation[min_lag:max_lag].argmax())
    median_correlation = np.median(correlation[min_lag : 4 * lag])
    threshold = min(max(0.025, 8 * median_correlation), max(0.045, 5 * median_correlation))
    repeat_correlation = correlation[2 * lag - 2 : 2 * lag + 3].max() - median_correlation
    return bool(correlation[lag] > max(threshold, 3 * repeat_correlation))

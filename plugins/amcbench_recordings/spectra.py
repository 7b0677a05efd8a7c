"""Short-time spectra, and arithmetic on circular frequency bins."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from scipy import fft

from amcbench_field.band import ComplexArray, RealArray


def compute_power(samples: ComplexArray) -> RealArray:
    return np.abs(samples) ** 2


def compute_quantile(values: NDArray[np.number], fraction: float) -> float:
    """Return `np.quantile(values, fraction)`, without its overhead on small arrays."""
    ordered = np.sort(values, axis=None)
    index, weight = divmod(fraction * (len(ordered) - 1), 1)
    low, high = ordered[int(index)], ordered[min(int(index) + 1, len(ordered) - 1)]
    return float(low + weight * (high - low))


@cache
def _get_hann_window(fft_size: int) -> RealArray:
    window = np.hanning(fft_size + 2)[1:-1]
    return (window / np.linalg.norm(window)).astype(np.float32)


def compute_periodograms(samples: ComplexArray, fft_size: int, hop: int | None = None) -> RealArray:
    """Compute periodograms along the last axis, in FFT order. Each averages to the signal power."""
    hop, stride = hop or fft_size // 2, samples.strides[-1]
    shape = (*samples.shape[:-1], (samples.shape[-1] - fft_size) // hop + 1, fft_size)
    windows = as_strided(samples, shape, (*samples.strides[:-1], hop * stride, stride))
    return compute_power(fft.fft(windows * _get_hann_window(fft_size), overwrite_x=True))


def resample_spectrum(spectrum: RealArray, fft_size: int) -> RealArray:
    """Interpolate `spectrum` circularly to `fft_size` bins."""
    num_bins = len(spectrum)
    return np.interp(
        np.arange(fft_size) * (num_bins / fft_size),
        np.arange(num_bins + 1),
        np.append(spectrum, spectrum[0]),
    )


def get_bin_offsets(fft_size: int, centre: float) -> RealArray:
    """Return each bin's signed circular distance from `centre`, in cycles per sample."""
    offsets = np.arange(fft_size) / fft_size - centre
    return offsets - np.floor(offsets + 0.5)

"""Detection of a cyclic prefix, which tells OFDM from noise where one frame cannot."""

import math
from itertools import pairwise

import numpy as np
from scipy import fft, ndimage

from amcbench_field.band import ComplexArray
from amcbench_recordings.spectra import compute_power, get_bin_offsets

_MAX_SAMPLES = 1 << 17
_MIN_SUBCARRIERS = 12
_MIN_PEAK_RATIO = 5.0
"""Peak to median correlation. At one lag, noise exceeds it with a probability of 2^-25."""


def has_cyclic_prefix(samples: ComplexArray, centre: float, width: float) -> bool:
    """Return whether the signal in the given band has an autocorrelation peak at a long lag."""
    samples = samples[max(len(samples) - _MAX_SAMPLES, 0) // 2 :][:_MAX_SAMPLES]
    if width * len(samples) < 12 * _MIN_SUBCARRIERS:
        return False
    power, fft_size = compute_power(samples), fft.next_fast_len(len(samples))
    spectrum = compute_power(fft.fft(samples / np.sqrt(power + power.mean()), fft_size))
    # Whitening removes the correlation that filters cause, and clipping that of spurs.
    min_lag, max_lag = _MIN_SUBCARRIERS / width, len(samples) / 3
    smoothed = ndimage.uniform_filter1d(spectrum, round(fft_size / min_lag), mode="wrap")
    whitened = np.minimum(spectrum / (smoothed + 1e-30), 6) - 1
    in_band = np.abs(get_bin_offsets(fft_size, centre)) < 0.55 * width
    correlation = np.abs(fft.rfft(whitened * in_band))
    # A burst correlates more at short lags, so compare each peak with the lags around it.
    edges = np.geomspace(min_lag, max_lag, round(math.log(max_lag / min_lag, 4)) + 1).astype(int)
    return any(
        correlation[low:high].max() > _MIN_PEAK_RATIO * np.median(correlation[low:high])
        for low, high in pairwise(edges)
    )

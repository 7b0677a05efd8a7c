"""DC offset estimation: separates a receiver's DC offset from a transmitter's carrier at 0 Hz.

A DC offset is present before and after every burst and is independent of the signals. A carrier is
intermittent, or has sidebands that are coherent with it. An unmodulated carrier that lasts the
whole recording is neither, and is treated as a DC offset.
"""

import numpy as np
from numpy.typing import NDArray

from amcbench_field.band import ComplexArray, RealArray

DC_RELATIVE_TOLERANCE = 1e-4
"""The relative rounding error that remains after a constant is subtracted."""
_CHUNK_LENGTH = 64
_LAGS = (8, 16)
_MIN_Z_SCORE = 3.5


def estimate_dc_offset(blocks: ComplexArray) -> complex:
    """Estimate the constant to subtract from every sample, from blocks across the recording."""
    if not len(blocks):
        return 0
    low_power_mask = get_low_power_mask(blocks.var(axis=1))
    dc_offset = _validate_offset(
        _find_common_mean(blocks[low_power_mask]), blocks[~low_power_mask].mean(axis=1)
    )
    # Modulation preserves a carrier's mean amplitude; a burst added to a DC offset changes it.
    amplitudes, deviations = np.abs(blocks).mean(axis=1), blocks.std(axis=1)
    shifts = (amplitudes - np.median(amplitudes[low_power_mask]))[~low_power_mask]
    signs = np.sign(shifts) * (np.abs(shifts) > 0.1 * deviations[~low_power_mask])
    if abs(signs.sum()) > max(0.4 * len(signs), _MIN_Z_SCORE * np.linalg.norm(signs)):
        return dc_offset
    near_offset_mask = np.abs(amplitudes - abs(dc_offset)) < np.minimum(
        0.25 * abs(dc_offset), 0.5 * deviations
    )
    return 0 if any(_is_modulated(blocks[near_offset_mask], lag) for lag in _LAGS) else dc_offset


def _find_common_mean(low_power_blocks: ComplexArray) -> complex:
    """Return the mean that is common to the blocks without a carrier."""
    means = low_power_blocks.mean(axis=1)
    radius = 0.5 * low_power_blocks.std(axis=1).max() + DC_RELATIVE_TOLERANCE * np.abs(means).max()
    is_neighbor = np.abs(means[:, None] - means) <= radius
    neighbor_counts = is_neighbor.sum(axis=1)
    if neighbor_counts.max() < 0.3 * len(means):
        return 0  # no stable mean: the carrier has a small frequency offset
    mode = complex(means[is_neighbor[neighbor_counts.argmax()]].mean())
    # An unmodulated carrier may fill most of the recording; its gaps have means nearer to zero.
    is_near_zero = (np.abs(means) < abs(mode) / 2) & (np.abs(means - mode) > 3 * radius)
    if is_near_zero.mean() > 0.02:
        return complex(means[is_neighbor[(neighbor_counts * is_near_zero).argmax()]].mean())
    return mode


def _validate_offset(dc_offset: complex, means: ComplexArray) -> complex:
    """Return `dc_offset`, or the median of the high-power blocks' `means` if they lack the offset.

    A DC offset is in every block. If these lack it, the low-power blocks contain a carrier.
    """
    if len(means) < 4:
        return dc_offset
    median_mean = complex(np.median(means.real), np.median(means.imag))
    standard_error = 2 * np.median(np.abs(means - median_mean)) / len(means) ** 0.5
    return (
        median_mean
        if abs(dc_offset) > max(2 * abs(median_mean), _MIN_Z_SCORE * standard_error)
        else dc_offset
    )


def get_low_power_mask(powers: RealArray) -> NDArray[np.bool_]:
    """Return a mask of the blocks within 3 dB of the lowest power that is not an outlier."""
    sorted_powers = np.sort(powers)
    neighbor_counts = np.searchsorted(sorted_powers, 2 * sorted_powers, side="right") - np.arange(
        len(sorted_powers)
    )
    min_power = sorted_powers[np.argmax(neighbor_counts >= min(len(sorted_powers) / 20, 4))]
    return (powers >= min_power) & (powers <= 2 * min_power)


def _is_modulated(blocks: ComplexArray, lag: int) -> bool:
    """Return whether the variation is radial (AM) or tangential (FM), rather than isotropic.

    At a `lag` of a symbol or more, audio is correlated, but symbols and wideband noise are not.
    """
    if not len(blocks) or blocks.shape[1] < lag + _CHUNK_LENGTH:
        return False
    covariance = _compute_autocovariance(blocks, lag)
    if abs(covariance.sum()) < 0.15 * _compute_autocovariance(blocks, 1).sum():
        return False
    anisotropy = _compute_autocovariance(np.abs(blocks), lag) - covariance / 2
    return bool(
        abs(anisotropy.sum())
        > max(0.3 * abs(covariance.sum()), _MIN_Z_SCORE * np.linalg.norm(anisotropy))
    )


def _compute_autocovariance(blocks: ComplexArray | RealArray, lag: int) -> RealArray:
    """Compute the autocovariance at `lag`, summed over chunks of `_CHUNK_LENGTH` samples."""
    centred = blocks - blocks.mean(axis=1, keepdims=True)
    products = (centred[:, lag:] * centred[:, :-lag].conj()).real
    return np.add.reduceat(products, np.arange(0, products.shape[1], _CHUNK_LENGTH), axis=1)

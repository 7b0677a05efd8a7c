"""Band measurement, which sets a frame's centre and sample rate in both `field` and `predict`."""

import numpy as np
from numpy.typing import NDArray

RealArray = NDArray[np.floating]
ComplexArray = NDArray[np.complexfloating]

FRAME_LENGTH = 1024
OCCUPIED_FRACTION = 0.25
"""The signal's bandwidth as a fraction of a frame's sample rate."""
CARRIER_BINS = 5
"""The width of a steady carrier under a Hann window."""
_TAIL_FRACTION = 0.05
_MAX_CARRIER_RATIO = 0.5
_MIN_SIDEBAND_RATIO = 0.003
"""Power ratios: carrier to sidebands, and sidebands to carrier."""


def measure_occupied_band(power: RealArray) -> tuple[float, float]:
    """Return the centre and width, in cycles per sample, of the band with 90% of the power.

    `power` is a spectrum in FFT order. A carrier is capped at a third of the total, so that the
    sidebands set the width of AM and OOK. An unmodulated carrier has a width of 0.
    """
    num_bins, peak = len(power), int(power.argmax())
    # Centre the peak, so that a band that wraps around the Nyquist frequency is contiguous.
    centred = np.roll(power, num_bins // 2 - peak).astype(float)
    carrier_bins = slice(num_bins // 2 - CARRIER_BINS // 2, num_bins // 2 + CARRIER_BINS // 2 + 1)
    carrier_power = centred[carrier_bins].sum()
    sideband_power = centred.sum() - carrier_power
    if sideband_power <= _MIN_SIDEBAND_RATIO * carrier_power:
        offset = (
            centred[carrier_bins]
            @ (np.arange(CARRIER_BINS) - CARRIER_BINS // 2)
            / (carrier_power or 1)
        )
        return wrap_frequency((peak + offset) / num_bins), 0.0
    centred[carrier_bins] *= min(1, _MAX_CARRIER_RATIO * sideband_power / carrier_power)
    # A wide signal's peak may be at its edge, so recentre on the circular mean.
    mean_angle = np.angle(
        centred @ make_phasor(np.arange(-(num_bins // 2), num_bins - num_bins // 2) / num_bins)
    )
    shift = round(mean_angle / (2 * np.pi) * num_bins)
    cumulative = np.cumsum(np.roll(centred, -shift))
    low, high = np.searchsorted(
        cumulative, [_TAIL_FRACTION * cumulative[-1], (1 - _TAIL_FRACTION) * cumulative[-1]]
    )
    return wrap_frequency((peak + shift + (low + high) / 2 - num_bins // 2) / num_bins), int(
        high - low + 1
    ) / num_bins


def wrap_frequency(frequency: float) -> float:
    return float((frequency + 0.5) % 1 - 0.5)


def make_phasor(cycles: RealArray) -> ComplexArray:
    """Return exp(2πj · cycles), several times faster than `np.exp`."""
    angle = (2 * np.pi * (cycles - np.rint(cycles))).astype(np.float32)
    result = np.empty(angle.shape, np.complex64)
    result.real, result.imag = np.cos(angle), np.sin(angle)
    return result


def compute_lowpass_gain(frequencies: RealArray, edge: float, transition: float) -> RealArray:
    """Return a raised-cosine gain that is 1 up to `edge` and 0 from `edge + transition`."""
    progress = np.clip((np.abs(frequencies) - edge) / transition, 0, 1).astype(np.float32)
    return np.cos(np.float32(np.pi / 2) * progress) ** 2

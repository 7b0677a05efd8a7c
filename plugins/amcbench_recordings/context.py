"""Corrections to a `field` model's frame probabilities, from evidence in the whole burst."""

from collections.abc import Sequence

import numpy as np

from amcbench_field.band import FRAME_LENGTH, OCCUPIED_FRACTION, ComplexArray, RealArray
from amcbench_recordings.cyclic_prefix import has_cyclic_prefix
from amcbench_recordings.symbol_rate import estimate_symbol_rate
from amcbench_recordings.tuning import Band

NOISE, OTHER = "noise", "other"
"""The classes of `field` that name no modulation."""
_OUTLIER_CLASSES = (OTHER, "hybrid", "irregular")
_MIN_TESTED_PROBABILITY = 0.3
"""The mean probability from which a class is checked against the whole burst."""
_CERTAIN_OFDM_PROBABILITY = 0.8
_MAX_CARRIER_PROBABILITY = 0.2
_MIN_MODULATED_FRACTION = 0.15
_MAX_CLIPPED_FRACTION = 0.2
_MIN_AUDIO_KURTOSIS = 2.25
"""Of an envelope. Gaussian audio has 3, and evenly used ASK levels have from 1 to about 2.2."""


def merge_outlier_classes(probabilities: RealArray, classes: Sequence[str]) -> RealArray:
    """Merge the outlier classes into `OTHER`, with the prior probability of a single class."""
    outlier_mask = np.isin(classes, _OUTLIER_CLASSES)
    merged = probabilities * ~outlier_mask
    merged[:, classes.index(OTHER)] = probabilities[:, outlier_mask].mean(axis=1)
    return merged / merged.sum(axis=1, keepdims=True).clip(min=1e-12)


def fill_pauses(probabilities: RealArray, classes: Sequence[str]) -> RealArray:
    """Give the pauses of AM or FM, in which a frame shows a bare carrier, the audio's class."""
    carrier_mask = np.equal(classes, "carrier")
    carrier = probabilities[:, carrier_mask]
    modulated = probabilities[carrier[:, 0] < _MAX_CARRIER_PROBABILITY] * ~carrier_mask
    if len(modulated) < max(2, _MIN_MODULATED_FRACTION * len(probabilities)):
        return probabilities
    totals = modulated.sum(axis=0)
    if totals @ np.isin(classes, ("AM", "FM")) <= totals.sum() / 2:
        return probabilities
    return probabilities * ~carrier_mask + carrier * (totals / totals.sum())


def separate_ofdm_from_noise(
    probabilities: RealArray, classes: Sequence[str], samples: ComplexArray, band: Band
) -> RealArray:
    """Decide by the cyclic prefix, since a frame may be shorter than one OFDM symbol."""
    indices = [classes.index("OFDM"), classes.index(NOISE)]
    ofdm, noise = probabilities[:, indices].mean(axis=0)
    if ofdm + noise < _MIN_TESTED_PROBABILITY:
        return probabilities
    fills_frame = band.width * len(samples) >= OCCUPIED_FRACTION * FRAME_LENGTH
    is_ofdm = (fills_frame and ofdm > _CERTAIN_OFDM_PROBABILITY) or has_cyclic_prefix(
        samples, band.centre, band.width
    )
    corrected = probabilities.copy()
    corrected[:, indices] = np.outer(probabilities[:, indices].sum(axis=1), [is_ofdm, not is_ofdm])
    return corrected


def separate_ask_from_am(
    probabilities: RealArray, classes: Sequence[str], frames: ComplexArray, width: float
) -> RealArray:
    """Take ASK for AM of noise-like audio if it shows neither levels nor a symbol rate.

    `width` is the bandwidth in cycles per sample of `frames`.
    """
    ask_index, am_index = classes.index("ASK"), classes.index("AM")
    if probabilities[:, ask_index].mean() < _MIN_TESTED_PROBABILITY:
        return probabilities
    if np.median([_compute_envelope_kurtosis(frame) for frame in frames]) < _MIN_AUDIO_KURTOSIS or (
        estimate_ask_rate(frames, width)
    ):
        return probabilities
    corrected = probabilities.copy()
    corrected[:, am_index] += corrected[:, ask_index]
    corrected[:, ask_index] = 0
    return corrected


def is_clipped(samples: ComplexArray) -> bool:
    """Return whether the receiver held I at its limits so often that the amplitude is lost."""
    in_phase = samples.real
    is_at_limit = (in_phase == in_phase.max()) | (in_phase == in_phase.min())
    return bool(is_at_limit.mean() > _MAX_CLIPPED_FRACTION)


def estimate_ask_rate(frames: ComplexArray, width: float) -> float | None:
    """Estimate the symbol rate from the envelope less its mean, which is a linear modulation.

    Shallow ASK never falls to half of its peak, so it has no pulses to measure as OOK has.
    """
    envelopes = np.abs(frames)
    in_burst = envelopes > 0.05 * envelopes.max(axis=1, keepdims=True)
    levels = (envelopes - envelopes.mean(axis=1, where=in_burst, keepdims=True)) * in_burst
    return estimate_symbol_rate(levels.astype(np.complex64), "qam", width)


def _compute_envelope_kurtosis(frame: ComplexArray) -> float:
    """Return the kurtosis of the envelope within the burst, which may not fill `frame`."""
    envelope = np.abs(frame).astype(float)
    first, last = np.flatnonzero(envelope >= envelope.max() / 2)[[0, -1]]
    deviations = envelope[first : last + 1] - envelope[first : last + 1].mean()
    return float(np.mean(deviations**4) / (np.mean(deviations**2) ** 2 or 1))

"""From a transmission to a frame: band selection, the channel and receiver impairments."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy  # loads scipy.signal, which is slow to import, on first use
from numpy.random import RandomState
from scipy import fft

from amcbench_field.band import (
    FRAME_LENGTH,
    OCCUPIED_FRACTION,
    ComplexArray,
    RealArray,
    compute_lowpass_gain,
    make_phasor,
    measure_occupied_band,
)
from amcbench_field.sampling import (
    TRANSMISSION_LENGTH,
    draw_bernoulli,
    draw_complex_normal,
    draw_gain,
    draw_log_uniform,
    draw_slow_process,
)

_MARGIN = 48
_PADDED_LENGTH = FRAME_LENGTH + 2 * _MARGIN
_FREQUENCIES = fft.fftfreq(_PADDED_LENGTH).astype(np.float32)
_BINS = np.rint(_FREQUENCIES * _PADDED_LENGTH).astype(int)
_FRAME_INDICES = np.arange(FRAME_LENGTH)
_FRAME_FREQUENCIES = fft.fftfreq(FRAME_LENGTH).astype(np.float32)
_WINDOW = np.hanning(TRANSMISSION_LENGTH).astype(np.float32)
_FRONT_END_GAIN = compute_lowpass_gain(_FREQUENCIES, 0.4, 0.1)
_MAX_WIDTH_ERROR = 1.9
_FAST_FFT_LENGTHS = np.array(
    sorted(
        {fft.next_fast_len(n) for n in range(_PADDED_LENGTH * 2 // 3, TRANSMISSION_LENGTH + 1, 8)}
    )
)


@dataclass(frozen=True)
class Transmitter:
    generate: Callable[[RandomState], ComplexArray]
    """Returns one transmission with random settings and data."""
    allow_gaps: bool = True
    """Whether a frame may hold a pause. A carrier with pauses would be on-off keying."""
    width: float | None = None
    """Replaces the measured bandwidth, where one transmission is too short to show it."""
    max_truncation: float = 1.4
    """The maximum ratio of the signal's bandwidth to the receiver's."""
    min_filtered_snr: float = 4
    """A narrow filter hides the noise floor, so a weaker signal within it could not be detected."""


def tune_and_resample(
    rng: RandomState, transmitter: Transmitter, occupied: float, mistuning: float
) -> ComplexArray:
    """Return the spectrum of a transmission that is `occupied` wide and `mistuning` off centre."""
    waveform = transmitter.generate(rng).astype(np.complex64)
    centre, width = (
        (0, transmitter.width)
        if transmitter.width
        else measure_occupied_band(np.abs(fft.fft(waveform * _WINDOW)) ** 2)
    )
    target_length = _PADDED_LENGTH * occupied / (width or rng.uniform(0.07, 0.2))
    input_length = _FAST_FFT_LENGTHS[np.abs(_FAST_FFT_LENGTHS - target_length).argmin()]
    start = (TRANSMISSION_LENGTH - input_length) // 2
    spectrum = fft.fft(waveform[start : start + input_length])
    spectrum = spectrum[
        (_BINS + round(centre * input_length + mistuning * _PADDED_LENGTH)) % input_length
    ]
    return spectrum * (np.abs(_BINS) < input_length / 2)


def draw_multipath_response(rng: RandomState) -> ComplexArray:
    """Draw up to three echoes, and the group delay of a crystal or audio filter."""
    response = np.ones(_PADDED_LENGTH, np.complex64)
    for probability, max_db, max_delay in (0.5, -5, 8), (0.12, -3, 24), (0.1, -10, _MARGIN):
        if draw_bernoulli(rng, probability):
            delayed = make_phasor(-_FREQUENCIES * rng.uniform(0.5, max_delay) + rng.random_sample())
            response += draw_gain(rng, -20, max_db) * delayed
    if draw_bernoulli(rng, 0.25):
        response *= make_phasor(rng.uniform(-5, 5) * _FREQUENCIES**2)
    return response


def draw_passband(
    rng: RandomState, transmitter: Transmitter, snr: float
) -> tuple[float, float, RealArray]:
    """Draw the signal's width and offset in the frame, and the response of all the filters."""
    occupied = OCCUPIED_FRACTION * _MAX_WIDTH_ERROR ** rng.triangular(-1, 0, 1)
    mistuning = (
        rng.standard_normal() * OCCUPIED_FRACTION * (0.04 if draw_bernoulli(rng, 0.75) else 0.15)
    )
    if snr < transmitter.min_filtered_snr or draw_bernoulli(rng, 0.4):
        return occupied, mistuning, _FRONT_END_GAIN
    edge, selector = OCCUPIED_FRACTION * draw_log_uniform(rng, 0.5, 1.4), rng.random_sample()
    if selector < 0.2:  # noise in the receiver's passband was measured as part of the signal
        occupied = OCCUPIED_FRACTION * rng.uniform(0.35, 0.8)
        mistuning = rng.uniform(-0.6, 0.6) * (OCCUPIED_FRACTION - occupied)
    elif selector < 0.36:  # the signal is wider than the passband
        edge = OCCUPIED_FRACTION * rng.uniform(0.45, 0.7)
        occupied = 2 * edge * rng.uniform(0.9, transmitter.max_truncation)
    return occupied, mistuning, _draw_filter_response(rng, edge)


def _draw_filter_response(rng: RandomState, edge: float) -> RealArray:
    offset = _FREQUENCIES - np.float32(rng.uniform(-0.5, 0.5) * (edge - OCCUPIED_FRACTION / 2))
    tilt = rng.uniform(-3, 3) * draw_bernoulli(rng, 0.4)
    droop = rng.uniform(0, 1.8) * draw_bernoulli(rng, 0.5) / edge**2
    shape = np.exp(np.maximum(np.float32(tilt) * offset - np.float32(droop) * offset**2, -20))
    return (
        compute_lowpass_gain(offset, edge, draw_log_uniform(rng, 0.005, 0.12))
        * shape
        * _FRONT_END_GAIN
    )


def draw_burst_envelope(rng: RandomState, allow_gaps: bool) -> tuple[RealArray, slice]:
    """Draw the transmitter's gain over the frame, and return it with the burst's slice."""
    gain = np.ones(FRAME_LENGTH, np.float32)
    length = (
        FRAME_LENGTH if draw_bernoulli(rng, 0.65) else int(draw_log_uniform(rng, 150, FRAME_LENGTH))
    )
    start = rng.randint(FRAME_LENGTH - length + 1)
    gain[:start] = gain[start + length :] = 0
    if allow_gaps and length > 600 and draw_bernoulli(rng, 0.2):  # the gap between two packets
        gap_start = start + rng.randint(100, length - 100)
        gain[gap_start:] *= draw_gain(rng, -10, 10) if draw_bernoulli(rng, 0.4) else 1
        gain[gap_start : gap_start + int(draw_log_uniform(rng, 15, 400))] = 0
    ramp = np.hanning(rng.randint(3, 12))
    return np.convolve(gain, ramp / ramp.sum(), "same").astype(np.float32), slice(
        start, start + length
    )


def simulate_reception(
    rng: RandomState, transmitter: Transmitter, snr: float
) -> tuple[ComplexArray, ComplexArray, slice]:
    """Return the signal, the noise and the burst's slice, over which the SNR is `snr` dB."""
    occupied, mistuning, response = draw_passband(rng, transmitter, snr)
    spectrum = tune_and_resample(rng, transmitter, occupied, mistuning)
    waveform = fft.ifft(spectrum * draw_multipath_response(rng) * response)[_MARGIN:-_MARGIN]
    noise = fft.ifft(draw_complex_normal(rng, _PADDED_LENGTH) * response)[_MARGIN:-_MARGIN]
    gain, burst = draw_burst_envelope(rng, transmitter.allow_gaps)
    power = np.abs(waveform) ** 2
    while power[burst].mean() < 0.3 * power.mean():  # the burst lies in a pause of the transmission
        gain, burst = draw_burst_envelope(rng, transmitter.allow_gaps)
    if draw_bernoulli(rng, 0.4):  # fading
        fading = draw_slow_process(rng, rng.choice([2, 2, 8]), FRAME_LENGTH)
        gain = gain * np.exp(draw_log_uniform(rng, 0.03, 0.35) * fading)
    drift = draw_log_uniform(rng, 1e-5, 4e-3) * draw_slow_process(rng, 2, FRAME_LENGTH)
    jitter = draw_log_uniform(rng, 3e-4, 1e-2) * rng.uniform(-1.7, 1.7, FRAME_LENGTH)
    waveform = waveform * gain * make_phasor(np.cumsum(drift + jitter) + rng.random_sample())
    level = (
        10 ** (snr / 20)
        * np.linalg.norm(noise[burst])
        / max(np.linalg.norm(waveform[burst]), 1e-20)
    )
    return waveform * level, noise, burst


def digitize(rng: RandomState, samples: ComplexArray, burst: slice) -> ComplexArray:
    """Apply a low-cost receiver's impairments at a random tuning offset, then normalize."""
    samples = _add_interference(rng, _normalize_power(samples, burst))
    if draw_bernoulli(rng, 0.1):
        samples = _normalize_power(_apply_gain_control(rng, samples), burst)
    offset = rng.uniform(-0.5, 0.5) * rng.choice([1, 0.1])
    tuning = make_phasor(_FRAME_INDICES * offset)
    samples = (samples * tuning).astype(np.complex64)
    if draw_bernoulli(rng, 0.4):  # I/Q imbalance
        samples += (
            np.complex64(draw_gain(rng, -45, -15) * make_phasor(rng.random_sample(1)))
            * samples.conj()
        )
    if draw_bernoulli(rng, 0.3):  # residual DC offset
        samples += np.float32(draw_gain(rng, -40, -14))
    components, is_overloaded = samples.view(np.float32), draw_bernoulli(rng, 0.06)
    if is_overloaded or draw_bernoulli(rng, 0.5):  # 8 bits, from a few steps to beyond full scale
        gain = draw_log_uniform(rng, 130, 1500) if is_overloaded else draw_log_uniform(rng, 5, 130)
        components[:] = np.rint(components * gain).clip(-127, 127)
    samples *= tuning.conj()
    if is_overloaded or draw_bernoulli(rng, 0.3):  # the front end removes harmonics and neighbours
        edge = rng.uniform(0.2, 0.45)
        samples = fft.ifft(fft.fft(samples) * compute_lowpass_gain(_FRAME_FREQUENCIES, edge, 0.1))
    if draw_bernoulli(rng, 0.6):  # the front end blanks what lies outside a burst
        margin = int(draw_log_uniform(rng, 4, 150))
        samples[: max(burst.start - margin, 0)] = samples[burst.stop + margin :] = 0
    return _normalize_power(samples, slice(None))


def _normalize_power(samples: ComplexArray, span: slice) -> ComplexArray:
    return samples / np.sqrt(np.mean(np.abs(samples[span]) ** 2))


def _add_interference(rng: RandomState, samples: ComplexArray) -> ComplexArray:
    """Add a spur, or bursts of band-limited noise, to some frames. `samples` has unit power."""
    if draw_bernoulli(rng, 0.08):
        samples = samples + draw_gain(rng, -25, -6) * make_phasor(
            _FRAME_INDICES * rng.uniform(-0.2, 0.2)
        )
    if draw_bernoulli(rng, 0.06):
        noise = draw_complex_normal(rng, FRAME_LENGTH)
        noise *= draw_slow_process(rng, rng.randint(20, 200), FRAME_LENGTH) > 1.5
        passband = compute_lowpass_gain(_FRAME_FREQUENCIES, rng.uniform(0.13, 0.4), 0.05)
        samples = samples + draw_gain(rng, -8, 8) * fft.ifft(fft.fft(noise) * passband)
    return samples


def _apply_gain_control(rng: RandomState, samples: ComplexArray) -> ComplexArray:
    """Divide by the recent level, so that a burst overshoots and the noise rises in pauses."""
    pole = np.exp(-1 / draw_log_uniform(rng, 20, 400))
    power = np.abs(samples) ** 2
    level, _ = scipy.signal.lfilter([1 - pole], [1, -pole], power, zi=[power[:50].mean()])
    return samples * (level + draw_log_uniform(rng, 0.02, 0.5)) ** -0.5

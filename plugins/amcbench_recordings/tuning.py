"""Band estimation for a burst, and extraction of tuned and resampled frames."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from amcbench_field.band import (
    CARRIER_BINS,
    OCCUPIED_FRACTION,
    ComplexArray,
    RealArray,
    compute_lowpass_gain,
    make_phasor,
    measure_occupied_band,
    wrap_frequency,
)
from amcbench_recordings.background import Background, SearchBand, sample_blocks
from amcbench_recordings.dc_offset import estimate_dc_offset
from amcbench_recordings.recording import SampleSource
from amcbench_recordings.spectra import (
    compute_periodograms,
    compute_power,
    compute_quantile,
    get_bin_offsets,
    resample_spectrum,
)

_MAX_FFT_SIZE = 1 << 14
_MIN_BOUNDARY_BINS, _MIN_WIDTH_BINS = 10, 64
"""The bins that a band must span to locate its edges, and to measure its width."""
_MAX_SPECTRUM_SAMPLES = 1 << 18
_GUARD_RATIO = 2.5
_MAX_GUARD_POWER = 0.03
"""A signal ends at offset r if r to `_GUARD_RATIO` × r has under this fraction of its power."""
_GUARD_BANDS = (_GUARD_RATIO, _MAX_GUARD_POWER), (1.6, _MAX_GUARD_POWER / 3)
"""(ratio, maximum power): a narrower guard band, as between adjacent channels, must be emptier."""
_MARGIN = 48
_MIN_FRAME_FILL = 0.15


@dataclass(frozen=True)
class Band:
    """A signal's frequency band, in cycles per sample."""

    centre: float
    width: float
    """0 for an unmodulated carrier."""
    clearance: float = 0.5
    """The distance from `centre` within which there is no other signal."""

    def get_decimation(self, num_samples: int, frame_length: int) -> float:
        """Return the recording's samples per frame sample, for a burst of `num_samples`."""
        if self.width:
            return min(
                OCCUPIED_FRACTION / self.width,
                max(num_samples / (_MIN_FRAME_FILL * frame_length), 1),
            )
        return float(np.clip(num_samples / (2 * frame_length), 1, 64))


def find_band(samples: ComplexArray, background: Background) -> Band | None:
    """Find the band of the strongest signal in the search band, or None if there is only noise."""
    search_band, fft_size = background.search_band, min(len(background.noise), len(samples))
    band, clearance, max_fft_size = (
        None,
        search_band.half_width,
        min(_MAX_FFT_SIZE, len(samples) // 2),
    )
    while (
        excess := _compute_excess_spectrum(samples, fft_size, background)
        * search_band.get_mask(fft_size)
    ).any():
        # Fine bins would resolve a signal into separate lines, so coarse bins locate its edges.
        if band is None or band.width * fft_size < 4 * _MIN_BOUNDARY_BINS:
            signal_band = _isolate_signal(samples, excess)
            in_band_excess = excess * signal_band.get_mask(fft_size)
            if excess.sum() > (1 + _MAX_GUARD_POWER) * in_band_excess.sum():
                clearance = min(clearance, signal_band.half_width)
            search_band, excess = (
                min(search_band, signal_band, key=lambda candidate: candidate.half_width),
                in_band_excess,
            )
        centre, width = measure_occupied_band(excess)
        band = Band(centre, width, max(clearance, width))
        if width * fft_size >= _MIN_WIDTH_BINS or fft_size >= max_fft_size:
            break
        fft_size = min(4 * fft_size, max_fft_size)
    return band


def find_search_band(
    capture: SampleSource, tune: float, min_width: float, keep_dc: bool
) -> SearchBand:
    """Return a search band around `tune` that is widened until it contains the signal there."""
    fft_size = int(np.clip(capture.num_samples // 32, 64, 4096))
    blocks = sample_blocks(capture, 2 * fft_size)
    spectrum = compute_periodograms(
        blocks - (0 if keep_dc else estimate_dc_offset(blocks)), fft_size
    ).mean(axis=(0, 1))
    spectrum = _average_adjacent_bins(spectrum)
    excess = (spectrum - 1.5 * np.quantile(spectrum, 0.3)).clip(0)
    distances = np.abs(get_bin_offsets(fft_size, tune))
    half_width = max(0.75 * min_width, 4 / fft_size)
    while half_width < 0.5:
        inner_power, outer_power = (
            excess @ (distances <= factor * half_width) for factor in (1, 1.5)
        )
        # The centre of wide FSK is nearly empty, so also require a minimum fraction of the power.
        if outer_power < (1 + _MAX_GUARD_POWER) * inner_power and inner_power > 1e-4 * excess.sum():
            break
        half_width *= 1.25
    return SearchBand(tune, min(1.25 * half_width, 0.5))


def _compute_excess_spectrum(
    samples: ComplexArray, fft_size: int, background: Background
) -> RealArray:
    """Return the spectrum minus the noise, with 0 where the difference is not significant."""
    hop = max(fft_size // 2, len(samples) // max(_MAX_SPECTRUM_SAMPLES // fft_size, 32), 1)
    spectra = compute_periodograms(samples, fft_size, hop)
    spectrum = spectra.mean(axis=0, dtype=float) + 1e-30
    noise, passband = background.resample_noise(fft_size)
    ratios = (spectrum / noise)[passband]
    # Most bins around a narrow signal are noise, whose gain may exceed the background's.
    gain = compute_quantile(ratios, 0.5)
    if ratios.max() > 8 * gain > 8 and (gain < 30 or background.has_continuous_signal):
        noise = noise * gain
    smooth = _average_adjacent_bins(spectrum / noise)
    return np.where(smooth > 1.15 + 3 / math.sqrt(len(spectra)), np.maximum(spectrum - noise, 0), 0)


def _average_adjacent_bins(spectrum: RealArray) -> RealArray:
    padded = np.concatenate([spectrum[-1:], spectrum, spectrum[:1]])
    return (padded[:-2] + spectrum + padded[2:]) / 3


def _isolate_signal(samples: ComplexArray, excess: RealArray) -> SearchBand:
    """Return the strongest signal's band, excluding adjacent signals and clipping harmonics."""
    fft_size = len(excess)
    peak = _average_adjacent_bins(excess).argmax() / fft_size
    lobes = [*_find_lobes(excess, peak), SearchBand()]
    signal_band = lobes[0]
    carrier_power = excess.take(excess.argmax() + np.arange(-2, 3), mode="wrap").sum()
    band_power = excess @ signal_band.get_mask(fft_size)
    if carrier_power > 0.8 * band_power and _has_sidebands(excess, signal_band):
        return SearchBand()
    for wider in lobes[1:]:
        wider_power = excess @ wider.get_mask(fft_size)
        if wider_power > 1.12 * band_power and _is_alternating(samples, excess, signal_band, wider):
            signal_band, band_power = wider, wider_power
    if excess.sum() > 1.5 * band_power and _has_constant_envelope(samples, excess):
        return SearchBand()
    return signal_band


def _has_constant_envelope(samples: ComplexArray, excess: RealArray) -> bool:
    """Return whether the lobes of `excess` sum to a constant envelope, as the lines of FM do.

    Independent signals beat, which raises the kurtosis to 1.4 or more at a power ratio of 2.
    """
    spectrum = fft.fft(samples[max(len(samples) // 2 - 4096, 0) :][:8192])
    power = compute_power(fft.ifft(spectrum * (resample_spectrum(excess, len(spectrum)) > 0)))
    return bool(np.mean((power / (power.mean() or 1) - 1) ** 2) < 0.15)


def _find_lobes(excess: RealArray, centre: float) -> Iterator[SearchBand]:
    """Yield bands of increasing width and power around `centre` that have an empty guard band."""
    fft_size, previous_power = len(excess), 0.0
    # Cumulative sums over three periods give the power and centroid of any circular band.
    tiled = np.concatenate([[0], excess, excess, excess])
    powers, moments = tiled.cumsum(), (tiled * np.arange(-1, 3 * fft_size)).cumsum()

    def sum_bins(cumulative: RealArray, radius: float) -> float:
        low, high = math.ceil(position - radius), math.floor(position + radius) + 1
        return cumulative.item(high) - cumulative.item(low)

    position, radius = fft_size * (1 + centre % 1), CARRIER_BINS / 2
    while _GUARD_RATIO * radius < fft_size / 2:
        if not (inner_power := sum_bins(powers, radius)) > 1e-9 * powers[-1]:
            return
        for guard_ratio, max_guard_power in _GUARD_BANDS:
            guard_power = sum_bins(powers, guard_ratio * radius) - inner_power
            if guard_power < max_guard_power * inner_power and inner_power > 1.12 * previous_power:
                previous_power = inner_power
                yield SearchBand(
                    wrap_frequency(position / fft_size), guard_ratio * radius / fft_size
                )
        position = fft_size + sum_bins(moments, radius) / inner_power % fft_size
        radius *= 1.25


def _has_sidebands(excess: RealArray, carrier: SearchBand) -> bool:
    """Return whether the spectrum around `carrier` is symmetric, as in AM and OOK."""
    fft_size = len(excess)
    outside = np.roll(excess * ~carrier.get_mask(fft_size), -round(carrier.centre * fft_size))
    outside = _average_adjacent_bins(outside)[1:]
    return bool(np.minimum(outside, outside[::-1]).sum() > 0.7 * outside.sum())


def _is_alternating(
    samples: ComplexArray, excess: RealArray, narrow: SearchBand, wide: SearchBand
) -> bool:
    """Return whether power alternates between `narrow` and the rest of `wide`, as in wide FSK.

    An adjacent signal is independent, a harmonic is simultaneous, and a pulse that starts at
    another frequency leaves gaps.
    """
    num_samples = min(len(samples), 1 << 17)
    spectrum = fft.fft(
        samples[(len(samples) - num_samples) // 2 :][:num_samples], fft.next_fast_len(num_samples)
    )
    spectrum *= resample_spectrum(excess, len(spectrum)) > 0
    inner = narrow.get_mask(len(spectrum))
    bands = inner, wide.get_mask(len(spectrum)) & ~inner
    inner_power, outer_power = (
        compute_power(fft.ifft(spectrum * band))[:num_samples] for band in bands
    )
    inner_power, outer_power = (
        ndimage.uniform_filter1d(band_power, round(1 / narrow.half_width))
        for band_power in (inner_power, outer_power)
    )
    inner_off, outer_on = (
        inner_power < 0.3 * compute_quantile(inner_power[::7], 0.9),
        outer_power > 0.4 * compute_quantile(outer_power[::7], 0.97),
    )
    num_both_on = np.sum(outer_on & ~inner_off)
    is_exclusive = num_both_on < min(
        0.3 * outer_on.sum(), 0.5 * outer_on.mean() * np.sum(~inner_off)
    )
    return bool(is_exclusive and np.mean(outer_on | ~inner_off) > 0.6)


def extract_frames(
    samples: ComplexArray,
    band: Band,
    decimation: float,
    frame_length: int,
    max_frames: int,
    hop: int,
) -> tuple[ComplexArray, NDArray[np.intp]]:
    """Return frames of `frame_length` samples, and the index in `samples` of each one's centre.

    At most `max_frames` are returned, at least `hop` apart. A short burst is centred in one frame.
    Frames with almost no signal power are dropped.
    """
    input_length = fft.next_fast_len(math.ceil((frame_length + 2 * _MARGIN) * decimation))
    output_length = round(input_length / decimation)
    slack = max(len(samples) - round(frame_length * decimation), 0)
    num_frames = min(int(slack / (hop * decimation)) + 1, max_frames)
    frame_centres = (len(samples) - slack) // 2 + np.arange(num_frames) * slack // max(
        num_frames - 1, 1
    )
    windows = np.zeros((num_frames, input_length), samples.dtype)
    for window, start in zip(windows, (frame_centres - input_length // 2).tolist(), strict=True):
        inside = samples[max(start, 0) : start + input_length]
        window[max(-start, 0) :][: len(inside)] = inside
    spectra = fft.fft(windows, overwrite_x=True)
    bins = np.rint(fft.fftfreq(output_length) * output_length).astype(int)
    centre_bin = round(band.centre * input_length)
    gain = compute_lowpass_gain(
        bins / output_length, min(0.4, band.clearance * decimation), 0.1
    ) * (np.abs(bins) < input_length / 2)
    frames = fft.ifft(
        spectra[:, (bins + centre_bin) % input_length]
        * (gain * np.float32(output_length / input_length))
    )
    frames = frames[:, (output_length - frame_length) // 2 :][:, :frame_length]
    frames = frames * make_phasor(
        np.arange(frame_length) * ((centre_bin - band.centre * input_length) / output_length)
    )
    powers = compute_power(frames).mean(axis=1)
    keep_mask = powers >= 0.05 * compute_quantile(powers, 0.8)
    return frames[keep_mask], frame_centres[keep_mask]

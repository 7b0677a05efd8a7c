"""Statistics of the training frames that are stored with weights: level, spectra, fingerprints."""

from typing import Literal, get_args

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from amcbench.utils.array_types import ComplexArray, Float32Array, FloatArray

Measure = Literal["mean_magnitude", "rms", "peak_magnitude", "peak_component"]
_LEVEL_TOLERANCE = 1.01
_RANGE_TOLERANCE = 1.05


class Scaling(Struct, frozen=True):
    measure: Measure
    low: float
    level: float
    high: float
    """The measure's 1st, 50th and 99th percentiles over the frames."""

    @property
    def per_frame(self) -> bool:
        """Whether the training frames were individually normalized to `level`."""
        return self.high < _LEVEL_TOLERANCE * self.low

    def compute_gain(self, frames: Tensor) -> float:
        """Return the gain that scales the sample `frames` to `level`, or 1 if it is in range."""
        input_level = measure_scaling(frames, self.measure).level
        in_range = self.low / _RANGE_TOLERANCE <= input_level <= self.high * _RANGE_TOLERANCE
        return 1.0 if in_range or not input_level else self.level / input_level

    def apply(self, frames: Tensor, gain: float = 1.0) -> Tensor:
        """Normalize each frame if the training frames were normalized; else multiply by `gain`."""
        return self.normalize_frames(frames) if self.per_frame else frames * gain

    def normalize_frames(self, frames: Tensor) -> Tensor:
        """Normalize each frame to `level`. All-zero frames are unchanged."""
        return _divide_frames(frames, measure_levels(frames, self.measure)) * self.level


def _divide_frames(frames: Tensor, levels: Tensor) -> Tensor:
    return frames / torch.where(levels > 0, levels, 1.0)[:, None, None]


def measure_levels(frames: Tensor, measure: Measure) -> Tensor:
    """Return `measure` for each frame."""
    peak = frames.abs().amax(dim=(1, 2))
    if measure == "peak_component":
        return peak
    power = _divide_frames(frames, peak).square().sum(dim=1)  # neither overflows nor underflows
    if measure == "mean_magnitude":
        return peak * power.sqrt().mean(dim=1)
    return peak * (power.mean(dim=1) if measure == "rms" else power.amax(dim=1)).sqrt()


def measure_scaling(frames: Tensor, measure: Measure) -> Scaling:
    levels = measure_levels(frames, measure).numpy()
    return Scaling(
        measure, *np.percentile(levels[levels > 0] if levels.any() else 0, [1, 50, 99]).tolist()
    )


def find_scaling(frames: Tensor) -> Scaling:
    """Return the scaling by a measure that is constant over `frames`, or by RMS if none is."""
    candidates = [measure_scaling(frames, measure) for measure in get_args(Measure)]
    constant_scalings = [scaling for scaling in candidates if scaling.per_frame]
    return min(
        constant_scalings,
        key=lambda scaling: scaling.high / scaling.low,
        default=measure_scaling(frames, "rms"),
    )


Fingerprints = NDArray[np.int16]
NUM_DIRECTIONS = 8
_STEPS_PER_UNIT = 4096
_MATCH_TOLERANCE = 6
"""In quantization steps. Rounding a frame to float16 changes each value by about one step."""


def compute_fingerprints(frames: Float32Array) -> Fingerprints:
    """Project each unit-norm frame on fixed directions. Stored weights files depend on this."""
    flat = frames.reshape(len(frames), -1).astype(float)
    directions = np.random.RandomState(0).standard_normal((flat.shape[1], NUM_DIRECTIONS))
    norms = np.linalg.norm(flat, axis=1, keepdims=True)
    projections = _STEPS_PER_UNIT * (flat @ directions) / np.where(norms > 0, norms, 1)
    return projections.round().clip(-(2**15), 2**15 - 1).astype(np.int16)


def standardize_channels(frames: Float32Array) -> Float32Array:
    """Give I and Q of each frame zero mean and unit norm. A constant channel becomes zeros."""
    centered = frames - frames.mean(axis=-1, keepdims=True, dtype=float)
    norms = np.linalg.norm(centered, axis=-1, keepdims=True)
    return np.asarray(centered / np.where(norms > 0, norms, 1), np.float32)


def match_fingerprints(queries: Fingerprints, references: Fingerprints) -> NDArray[np.bool_]:
    from scipy.spatial import KDTree  # lazy import, for the start-up time of `run`

    distances, _ = KDTree(references).query(
        queries, p=np.inf, distance_upper_bound=_MATCH_TOLERANCE + 0.5
    )
    return np.isfinite(distances)


NUM_BINS = 64


def estimate_spectra(rows: ComplexArray) -> FloatArray:
    """Return each row's Welch estimate in FFT order. The mean over bins is the row's power."""
    from scipy.signal import welch  # slow to import

    window = np.hanning(min(NUM_BINS, rows.shape[-1]) + 2)[1:-1]
    overlap = max(len(window) - NUM_BINS // 2, 0)
    return welch(rows, 1, window, None, overlap, NUM_BINS, detrend=False, return_onesided=False)[1]


def compute_mean_spectrum(frames: FloatArray) -> FloatArray:
    """Return the mean spectrum of `frames`, of shape [n, 2, L], each normalized to unit power."""
    frame_spectra = estimate_spectra(frames[:, 0] + 1j * frames[:, 1].astype(complex))
    power = frame_spectra.mean(axis=1, keepdims=True)
    return (frame_spectra / np.where(power > 0, power, 1)).mean(axis=0)

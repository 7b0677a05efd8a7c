"""A fingerprint of a dataset's frames that tolerates rounding.

Generated data is identified by its version, because its last bits differ between machines. The
fingerprint detects different frames under one version.
"""

import math

import numpy as np

from amcbench.data.dataset import DataFingerprint, LoadedDataset, sample_frames

_NUM_PROJECTIONS = 8
_RELATIVE_TOLERANCE = 2e-3
"""About ten times the error of rounding every sample to float16."""


def compute_data_fingerprint(data: LoadedDataset) -> DataFingerprint:
    """Project 1,000 evenly spaced frames on fixed directions. Stored records depend on this.

    The relative distance between two fingerprints estimates that between their frames.
    """
    frames = sample_frames(data, np.arange(len(data.index.rows)), max_frames=1000)
    samples, rng = frames.reshape(len(frames), -1).astype(float), np.random.RandomState(0)
    directions = rng.standard_normal((samples.shape[1], _NUM_PROJECTIONS))
    frame_weights = rng.standard_normal((len(samples), _NUM_PROJECTIONS))
    projections = (samples @ directions * frame_weights).sum(axis=0) / math.sqrt(samples.size)
    return tuple(float(f"{projection:.6g}") for projection in projections)


def are_frames_different(first: DataFingerprint, second: DataFingerprint) -> bool:
    """Return whether two fingerprints differ beyond rounding. An empty one matches any."""
    if not first or not second:
        return False
    tolerance = _RELATIVE_TOLERANCE * max(math.hypot(*first), math.hypot(*second))
    return len(first) != len(second) or math.dist(first, second) > tolerance

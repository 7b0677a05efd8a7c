"""The three-path channel and the noise."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import RandomState

from amcbench_synthetic.cells import Signal

PATH_DELAYS = np.array([0, 0.9, 1.7])
PATH_AMPLITUDES = np.array([1, 0.8, 0.3])
RICIAN_K = 4


def sample_complex_normal(rng: RandomState, *shape: int) -> Signal:
    """Sample circular Gaussian values of unit power."""
    return np.sqrt(0.5) * rng.standard_normal((*shape, 2)).view(complex)[..., 0]


def sample_path_gains(rng: RandomState, num_frames: int) -> Signal:
    """Sample gains of shape [num_frames, 3]: the first path is Rician, the others Rayleigh."""
    gains = sample_complex_normal(rng, num_frames, len(PATH_DELAYS))
    line_of_sight = np.sqrt(RICIAN_K) * np.exp(2j * np.pi * rng.random_sample(num_frames))
    gains[:, 0] = (gains[:, 0] + line_of_sight) / np.sqrt(RICIAN_K + 1)
    return gains * PATH_AMPLITUDES


def filter_rows(rows: Signal, taps: Signal) -> Signal:
    """Convolve each row of `rows` with the same row of `taps`, in "valid" mode.

    The taps are constant within a row: a Doppler shift of 1 Hz rotates a frame by only 0.2°.
    """
    return np.einsum("nlt,nt->nl", sliding_window_view(rows, taps.shape[1], axis=1), taps[:, ::-1])

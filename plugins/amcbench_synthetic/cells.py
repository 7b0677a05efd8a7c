"""The grid of classes and SNR labels that both datasets fill, one seeded cell at a time."""

from collections.abc import Callable
from itertools import product

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray

from amcbench import Frames, InputError

CLASSES = (
    "8PSK", "AM-DSB", "AM-SSB", "BPSK", "CPFSK", "GFSK", "PAM4", "QAM16", "QAM64", "QPSK", "WBFM",
)  # fmt: skip
SNR_LABELS = tuple(range(-20, 20, 2))
FRAME_LENGTH = 128
SAMPLE_RATE = 200e3
SEED = 2016

Real = NDArray[np.floating]
Signal = NDArray[np.complexfloating]
SampleIndices = NDArray[np.integer]
CellGenerator = Callable[[RandomState, str, int, int], Signal]
"""Maps (rng, class_name, snr, num_frames) to unscaled noisy frames [num_frames, FRAME_LENGTH]."""


def generate_cells(
    generate_cell: CellGenerator, stream: int, frames_per_cell: int, seed: int
) -> Frames:
    """Generate every (class, SNR) cell. Different `stream` values give independent datasets."""
    if frames_per_cell < 1:
        raise InputError(f"frames_per_cell must be at least 1, not {frames_per_cell}.")
    if not 0 <= seed < 2**32:
        raise InputError(f"seed must be from 0 to {2**32 - 1}, not {seed}.")
    class_names, snr_labels = zip(*product(CLASSES, SNR_LABELS), strict=True)
    iq = np.empty((len(class_names), frames_per_cell, 2, FRAME_LENGTH), np.float32)
    for index, (class_name, snr) in enumerate(zip(class_names, snr_labels, strict=True)):
        # NumPy freezes RandomState's streams; Generator's may change between versions.
        frames = generate_cell(RandomState([seed, stream, index]), class_name, snr, frames_per_cell)
        frames /= np.abs(frames).sum(axis=1, keepdims=True)
        iq[index, :, 0], iq[index, :, 1] = frames.real, frames.imag
    return Frames(
        iq.reshape(-1, 2, FRAME_LENGTH),
        np.repeat(class_names, frames_per_cell),
        np.repeat(snr_labels, frames_per_cell),
    )

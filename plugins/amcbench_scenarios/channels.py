"""Accuracy with added noise, and through a multipath channel."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from amcbench import InputError
from amcbench_scenarios.common import (
    compute_accuracy,
    compute_norms,
    sample_noise,
    sample_normal,
    scale_to_norms,
)

_MAX_DELAY = 128
"""In samples. It bounds the memory of the taps."""


def score_awgn(
    model: Any, frames: Tensor, labels: Tensor, snr: float, seed: int = 0
) -> dict[str, float]:
    return {"accuracy": compute_accuracy(model, frames + sample_noise(frames, -snr, seed), labels)}


def score_fading(
    model: Any, frames: Tensor, labels: Tensor, delay: float, seed: int = 0
) -> dict[str, float]:
    taps = sample_taps(frames, delay, seed)
    return {"accuracy": compute_accuracy(model, apply_multipath(frames, taps), labels)}


def sample_taps(frames: Tensor, delay: float, seed: int) -> Tensor:
    """Return Rayleigh taps [batch, 2, taps], one sample apart, with RMS delay spread `delay`."""
    if not 0 < delay <= _MAX_DELAY:
        raise InputError(
            f"The option delay must be above 0 and at most {_MAX_DELAY} samples, not {delay:g}."
        )
    # Tap powers ratio**k have the spread sqrt(ratio) / (1 - ratio).
    amplitude_ratio = 2 * delay / (1 + math.hypot(1, 2 * delay))
    num_taps = math.ceil(8 * delay) + 2
    amplitudes = amplitude_ratio ** torch.arange(num_taps, device=frames.device)
    return sample_normal(frames, num_taps, seed) * amplitudes


def apply_multipath(frames: Tensor, taps: Tensor) -> Tensor:
    """Convolve each frame with its taps, and restore its power. Its start is mirrored."""
    length, padding = frames.shape[2], taps.shape[2] - 1
    # Unlike torch's, NumPy's padding may be longer than the frame.
    padded = frames[..., np.pad(np.arange(length), (padding, 0), "reflect").tolist()]
    signal, response = (
        torch.fft.fft(torch.complex(*values.unbind(1)), length + padding)
        for values in (padded, taps)
    )
    received = torch.fft.ifft(signal * response)[:, padding:]
    return scale_to_norms(torch.stack([received.real, received.imag], 1), compute_norms(frames))

"""The norms, noise and accuracy that several scenarios use."""

from typing import Any

import torch
from torch import Tensor

from amcbench import InputError
from amcbench.nn import safe_divide


def compute_norms(frames: Tensor) -> Tensor:
    """Return each frame's L2 norm, of shape [batch, 1, 1], without overflow or underflow."""
    peak = frames.abs().amax(dim=(1, 2), keepdim=True)
    return peak * torch.linalg.vector_norm(safe_divide(frames, peak), dim=(1, 2), keepdim=True)


def scale_to_norms(frames: Tensor, norms: Tensor) -> Tensor:
    return safe_divide(frames, compute_norms(frames)) * norms


def compute_radii(frames: Tensor, db: float) -> Tensor:
    """Return the norm of a perturbation whose power is `db` relative to each frame's."""
    if abs(db) > 200:
        raise InputError("The level must be between -200 and 200 dB.")
    return compute_norms(frames) * 10 ** (db / 20)


def sample_normal(like: Tensor, length: int, seed: int) -> Tensor:
    """Return [len(like), 2, length] normal values, which are the same on every device."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(len(like), 2, length, generator=generator).to(like)


def sample_noise(frames: Tensor, db: float, seed: int) -> Tensor:
    """Return white noise whose power is exactly `db` relative to each frame's."""
    return scale_to_norms(sample_normal(frames, frames.shape[2], seed), compute_radii(frames, db))


def compute_accuracy(model: Any, frames: Tensor, labels: Tensor) -> float:
    return int((model.predict_classes(frames) == labels).sum()) / len(labels)

"""Pseudo-random numbers that depend only on a frame and a seed, and not on the batch."""

import torch
from torch import Tensor

_PRIME = 2**31 - 1


def sample_uniform(frames: Tensor, num_values: int, seed: int) -> Tensor:
    """Return values in [0, 1], of shape [batch, num_values]."""
    # The signs of successive differences give a scale-invariant hash in integer arithmetic.
    is_rising = (frames[..., 1:] > frames[..., :-1]).flatten(1).long()
    weights = _hash_integers(torch.arange(is_rising.shape[1], device=frames.device))
    frame_hashes = _hash_integers((is_rising * weights).sum(dim=1, keepdim=True) + seed % _PRIME)
    return (
        _hash_integers(
            frame_hashes + _hash_integers(torch.arange(num_values, device=frames.device))
        ).to(frames.dtype)
        / _PRIME
    )


def _hash_integers(values: Tensor) -> Tensor:
    for _ in range(3):
        values = (values * 48271 + 1_234_567_891) % _PRIME
        values = values * values % _PRIME
    return values

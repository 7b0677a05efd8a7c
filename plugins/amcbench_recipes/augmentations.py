"""Label-preserving augmentations of raw frames, sampled per frame on the frames' device."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

_ROLL_STEP = 8  # RadioML's samples per symbol, so that symbol timing survives the wrap-around
_APPLY_PROBABILITY = 0.5  # per frame, of rotation and of added noise
_NOISE_DB_RANGE = (-15, 10)  # relative to the frame's power

# Modulations whose statistics do not change along a frame, unlike a chirp's or a pulse's.
_STATIONARY_PATTERN = re.compile(
    r"\d*(OOK|ASK|PAM|QAM|APSK|(PI4)?D?[BQ]?PSK|OQPSK|(CP|G)?[FM]SK)\d*"
    r"|(AM)?(DSB|SSB|USB|LSB)(WC|SC)?|AM|([WN]B)?FM|PM"
)


def _sample_uniform(frames: Tensor) -> Tensor:
    return torch.rand(len(frames), 1, 1, device=frames.device)


def rotate_phase(frames: Tensor) -> Tensor:
    """Rotate half of the frames, so that a model can still learn the data's phase distribution."""
    angle = 2 * math.pi * _sample_uniform(frames) * (_sample_uniform(frames) < _APPLY_PROBABILITY)
    i, q = frames.unbind(1)
    return frames * angle.cos() + torch.stack([-q, i], 1) * angle.sin()


def roll_frames(frames: Tensor) -> Tensor:
    """Shift each frame circularly by a random multiple of `_ROLL_STEP` samples."""
    length = frames.shape[2]
    starts = _ROLL_STEP * (_sample_uniform(frames) * (length // _ROLL_STEP)).long()
    indices = (starts + torch.arange(length, device=frames.device)) % length
    return frames.gather(2, indices.expand_as(frames))


def repeat_random_window(frames: Tensor, fraction: float) -> Tensor:
    """Fill each frame with repeats of a random window, which holds `fraction` of its samples."""
    length = frames.shape[2]
    window_size = min(max(round(fraction * length / _ROLL_STEP), 1) * _ROLL_STEP, length)
    starts = (_sample_uniform(frames) * (length - window_size + 1)).long()
    indices = starts + torch.arange(length, device=frames.device) % window_size
    return frames.gather(2, indices.expand_as(frames))


def add_noise(frames: Tensor) -> Tensor:
    """Add white noise to half of the frames, keeping the mean magnitude, which RadioML fixes."""
    min_db, max_db = _NOISE_DB_RANGE
    relative_rms = 10 ** ((min_db + (max_db - min_db) * _sample_uniform(frames)) / 20) * (
        _sample_uniform(frames) < _APPLY_PROBABILITY
    )
    rms = frames.square().mean((1, 2), keepdim=True).sqrt()
    noisy = frames + relative_rms * rms * torch.randn_like(frames)
    input_magnitude, noisy_magnitude = (
        torch.hypot(*x.split(1, 1)).mean(2, keepdim=True) for x in (frames, noisy)
    )
    return noisy * torch.where(noisy_magnitude > 0, input_magnitude / noisy_magnitude, 1.0)


def are_stationary(classes: Sequence[str]) -> bool:
    """Return whether all `classes` are known stationary modulations, which `roll` preserves."""
    return all(
        _STATIONARY_PATTERN.fullmatch(re.sub(r"[-_/ ]", "", name.upper())) for name in classes
    )

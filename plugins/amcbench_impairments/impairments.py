"""Each impairment maps [batch, 2, L] to the same shape. x is a frame as a complex signal."""

import math

import torch
from torch import Tensor, nn

from amcbench import InputError
from amcbench.nn import normalize_peak, normalize_rms
from amcbench_impairments.frame_rng import sample_uniform

_SINC_HALF_WIDTH = 12
_SAMPLES_PER_SYMBOL = 8
_ROLL_OFF = 0.35
_PULSE_HALF_WIDTH = 6  # symbols


def _rotate_phase(frames: Tensor, radians: Tensor) -> Tensor:
    i, q = frames.unbind(1)
    cos, sin = radians.cos(), radians.sin()
    return torch.stack([i * cos - q * sin, i * sin + q * cos], 1)


def _get_centered_times(frames: Tensor) -> Tensor:
    length = frames.shape[2]
    return torch.arange(length, device=frames.device) - (length - 1) / 2


def _compute_rms(frames: Tensor) -> Tensor:
    peak = frames.abs().amax(dim=(1, 2), keepdim=True)
    return peak * normalize_peak(frames).square().sum(1, keepdim=True).mean(2, keepdim=True).sqrt()


def _db_to_amplitude(db: float) -> float:
    if abs(db) > 200:
        raise InputError(f"The option db must be between -200 and 200, not {db:g}.")
    return 10 ** (db / 20)


class CarrierOffset(nn.Module):
    """x·exp(2πj·f·t), with t counted from the frame's center, which preserves the mean phase."""

    def __init__(self, percent: float) -> None:
        super().__init__()
        self.radians = 2 * math.pi * percent / 100

    def forward(self, frames: Tensor) -> Tensor:
        return _rotate_phase(frames, self.radians * _get_centered_times(frames))


class PhaseRotation(nn.Module):
    def __init__(self, degrees: float) -> None:
        super().__init__()
        self.radians = math.radians(degrees)

    def forward(self, frames: Tensor) -> Tensor:
        return _rotate_phase(frames, frames.new_full((1,), self.radians))


class Gain(nn.Module):
    def __init__(self, db: float) -> None:
        super().__init__()
        self.gain = _db_to_amplitude(db)

    def forward(self, frames: Tensor) -> Tensor:
        return self.gain * frames


class SampleRateError(nn.Module):
    """x(t / (1 + e)) about the frame's center, by windowed sinc. The frame's ends are mirrored."""

    def __init__(self, percent: float) -> None:
        super().__init__()
        if abs(percent) > 50:
            raise InputError(f"The option percent must be between -50 and 50, not {percent:g}.")
        self.rate = 1 + percent / 100

    def forward(self, frames: Tensor) -> Tensor:
        length = frames.shape[2]
        times = _get_centered_times(frames) / self.rate + (length - 1) / 2
        resampled = torch.zeros_like(frames)
        for tap in range(1 - _SINC_HALF_WIDTH, _SINC_HALF_WIDTH + 1):
            source_indices = times.floor() + tap
            distance = times - source_indices
            weight = distance.sinc() * (math.pi / 2 * distance / _SINC_HALF_WIDTH).cos().square()
            wrapped_indices = source_indices.long() % (2 * length)
            resampled += (
                weight
                * frames[..., torch.minimum(wrapped_indices, 2 * length - 1 - wrapped_indices)]
            )
        return resampled


class IqImbalance(nn.Module):
    """I·g and (Q·cos φ + I·sin φ) / g, where g² is the ratio of the gains."""

    def __init__(self, db: float, degrees_per_db: float) -> None:
        super().__init__()
        self.gain = _db_to_amplitude(db) ** 0.5
        self.skew = math.radians(db * degrees_per_db)

    def forward(self, frames: Tensor) -> Tensor:
        i, q = frames.unbind(1)
        skewed = q * math.cos(self.skew) + i * math.sin(self.skew)
        return torch.stack([i * self.gain, skewed / self.gain], 1)


class DcOffset(nn.Module):
    """x + a·rms(x)·exp(jθ), with θ drawn for each frame."""

    def __init__(self, db: float, seed: int) -> None:
        super().__init__()
        self.amplitude, self.seed = _db_to_amplitude(db), seed

    def forward(self, frames: Tensor) -> Tensor:
        phase = 2 * math.pi * sample_uniform(frames, 1, self.seed)
        return frames + self.amplitude * _compute_rms(frames) * torch.stack(
            [phase.cos(), phase.sin()], 1
        )


class Interferer(nn.Module):
    """x + a·rms(x)·s·exp(±2πj·spacing·t + jθ), where s is raised-cosine QPSK of unit power."""

    def __init__(self, db: float, spacing: float, seed: int) -> None:
        super().__init__()
        self.amplitude, self.spacing, self.seed = _db_to_amplitude(db), spacing, seed

    def forward(self, frames: Tensor) -> Tensor:
        sample_indices = torch.arange(frames.shape[2], device=frames.device)
        num_symbols = frames.shape[2] // _SAMPLES_PER_SYMBOL + 2 * _PULSE_HALF_WIDTH + 1
        random_values = sample_uniform(frames, 2 + 2 * num_symbols, self.seed)
        signs = 2 * (random_values > 0.5).to(frames.dtype) - 1
        symbols = signs[:, 2:].reshape(-1, 2, num_symbols)
        signal = torch.zeros_like(frames)
        for tap in range(2 * _PULSE_HALF_WIDTH + 1):
            time = (
                sample_indices % _SAMPLES_PER_SYMBOL / _SAMPLES_PER_SYMBOL + _PULSE_HALF_WIDTH - tap
            )
            edge = 2 * _ROLL_OFF * time  # never ±1 at this roll-off and rate
            pulse = time.sinc() * (math.pi / 2 * edge).cos() / (1 - edge.square())
            signal += pulse * symbols[..., sample_indices // _SAMPLES_PER_SYMBOL + tap]
        cycles = random_values[:, :1] + signs[:, 1:2] * self.spacing * sample_indices
        return frames + self.amplitude * _compute_rms(frames) * _rotate_phase(
            normalize_rms(signal), 2 * math.pi * cycles
        )

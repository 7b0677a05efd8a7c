"""Input representations of I/Q frames. Each maps [batch, 2, L] to [batch, rows, L]."""

import math

import torch
from torch import Tensor, nn

from amcbench.nn import normalize_peak, normalize_rms, safe_divide, sanitize_gradient


def _safe_sqrt(values: Tensor) -> Tensor:
    return sanitize_gradient(values).sqrt()


def _compute_amplitude(frames: Tensor) -> Tensor:
    return _safe_sqrt(frames.square().sum(1))


def _compute_unit_amplitude(frames: Tensor) -> Tensor:
    amplitude = _compute_amplitude(normalize_peak(frames))
    return safe_divide(amplitude, _safe_sqrt(amplitude.square().sum(1, keepdim=True)))


def _compute_phase(frames: Tensor) -> Tensor:
    i, q = sanitize_gradient(frames).unbind(1)
    return torch.where((i == 0) & (q == 0), 0.0, torch.atan2(q, i) / math.pi)


def _normalize_min_max(row: Tensor) -> Tensor:
    minimum, maximum = row.amin(1, keepdim=True), row.amax(1, keepdim=True)
    return safe_divide(row - minimum, maximum - minimum)


class Iq(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return frames


class UnitRms(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return normalize_rms(frames)


class Ap(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return torch.stack([_compute_unit_amplitude(frames), _compute_phase(frames)], 1)


class ApMinMax(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return torch.stack(
            [_compute_unit_amplitude(frames), 2 * _normalize_min_max(_compute_phase(frames)) - 1], 1
        )


class ApRange(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return torch.stack(
            [
                _normalize_min_max(_compute_amplitude(normalize_peak(frames))),
                _compute_phase(frames),
            ],
            1,
        )


class ApFold(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        i, q = sanitize_gradient(frames).unbind(1)
        folded = torch.where(i == 0, 0.0, torch.atan(i / q) * (2 / math.pi))
        return torch.stack([_compute_amplitude(frames), folded], 1)


class IqAp(nn.Module):
    def forward(self, frames: Tensor) -> Tensor:
        return torch.stack(
            [*frames.unbind(1), _compute_unit_amplitude(frames), _compute_phase(frames)], 1
        )

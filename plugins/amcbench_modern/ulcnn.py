"""ULCNN: a complex convolution, then six separable units with channel gates.

Follows github.com/BeechburgPieStar/ULCNN at 9966883.
"""

import math

import torch
from torch import Tensor, nn

from amcbench.nn import SafeBatchNorm1d, check_shape


class ComplexConv(nn.Module):
    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__()
        self.real = nn.Conv1d(1, channels, kernel_size, padding=kernel_size // 2, bias=False)
        self.imaginary = nn.Conv1d(1, channels, kernel_size, padding=kernel_size // 2, bias=False)
        self.bias = nn.Parameter(torch.zeros(2, channels, 1))

    def forward(self, frames: Tensor) -> Tensor:
        i, q = frames[:, :1], frames[:, 1:]
        components = [self.real(i) - self.imaginary(q), self.real(q) + self.imaginary(i)]
        return torch.stack(components, 1) + self.bias  # [2, channels, L]


def _apply_symmetric_matrix(matrix: Tensor, x: Tensor) -> Tensor:
    """Multiply each channel's (real, imaginary) by a symmetric matrix stored as (rr, ii, ri)."""
    return matrix[:2] * x + matrix[2] * x.flip(1)


class ComplexBatchNorm(nn.Module):
    running_mean: Tensor
    running_covariance: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        identity = torch.tensor([1.0, 1.0, 0.0]).reshape(3, 1, 1).repeat(1, channels, 1)
        self.scale = nn.Parameter(identity / math.sqrt(2))
        self.shift = nn.Parameter(torch.zeros(2, channels, 1))
        self.register_buffer("running_mean", torch.zeros(2, channels, 1))
        self.register_buffer("running_covariance", identity)

    def forward(self, x: Tensor) -> Tensor:
        mean, covariance = self.running_mean, self.running_covariance
        if self.training:
            mean = x.mean((0, 3)).unsqueeze(2)
            real, imaginary = (x - mean).unbind(1)
            products = real * real, imaginary * imaginary, real * imaginary
            covariance = torch.stack([product.mean((0, 2)) for product in products]).unsqueeze(2)
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_covariance.lerp_(covariance.detach(), 0.1)
        rr, ii, ri = covariance[0] + 1e-4, covariance[1] + 1e-4, covariance[2]
        # A 2×2 matrix's inverse square root. Only rounding takes the determinant below epsilon².
        sqrt_determinant = (rr * ii - ri * ri).clamp_min(1e-8).sqrt()
        whitening = torch.stack([ii + sqrt_determinant, rr + sqrt_determinant, -ri]) / (
            sqrt_determinant * (rr + ii + 2 * sqrt_determinant).sqrt()
        )
        return (
            _apply_symmetric_matrix(self.scale, _apply_symmetric_matrix(whitening, x - mean))
            + self.shift
        )


class SeparableUnit(nn.Module):
    order: Tensor

    def __init__(self, output_length: int) -> None:
        super().__init__()
        self.separable = nn.Sequential(
            nn.ZeroPad1d((1, 2)),
            nn.Conv1d(32, 32, 5, stride=2, groups=32, bias=False),
            nn.Conv1d(32, 32, 1),
            SafeBatchNorm1d(32, eps=1e-3),
            nn.ReLU(),
        )
        # The authors' "channel shuffle" interleaves the two halves of the time axis.
        index = torch.arange(output_length)
        order = index // 2 + index % 2 * math.ceil(output_length / 2)
        self.register_buffer("order", order, persistent=False)
        self.gate = nn.Sequential(nn.Linear(32, 2), nn.ReLU(), nn.Linear(2, 32))

    def forward(self, x: Tensor) -> Tensor:
        x = self.separable(x).index_select(2, self.order)
        return x * (self.gate(x.mean(2)) + self.gate(x.amax(2))).sigmoid().unsqueeze(2)


class Ulcnn(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=64)
        self.stem = nn.Sequential(
            ComplexConv(16, 5), ComplexBatchNorm(16), nn.Flatten(1, 2), nn.ReLU()
        )
        self.units_1_to_4 = nn.Sequential(*(SeparableUnit(shape[1] // 2**n) for n in range(1, 5)))
        self.unit5 = SeparableUnit(shape[1] // 32)
        self.unit6 = SeparableUnit(shape[1] // 64)
        self.classifier = nn.Linear(32, classes)

    def forward(self, frames: Tensor) -> Tensor:
        fourth = self.units_1_to_4(self.stem(frames))  # [32, L / 16]
        fifth = self.unit5(fourth)
        sixth = self.unit6(fifth)
        return self.classifier(fourth.mean(2) + fifth.mean(2) + sixth.mean(2))

"""AMC-Net: a learned spectral correction, multi-scale convolutions and attention over channels.

Follows github.com/zjwfufu/AMC-Net at 38bedf5.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from amcbench.nn import check_shape


def _create_gate(length: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(length, length // 4), nn.ReLU(), nn.Linear(length // 4, length), nn.Tanh()
    )


class SpectralCorrection(nn.Module):
    """Gates the spectrum. The DFTs are real matrix products, so that they export to ONNX."""

    cos: Tensor
    sin: Tensor

    def __init__(self, length: int) -> None:
        super().__init__()
        index = torch.arange(length)
        angles = torch.outer(index, index) % length * (-2 * math.pi / length)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        self.real_gate = _create_gate(length)
        self.imaginary_gate = _create_gate(length)
        self.length = length

    def forward(self, x: Tensor) -> Tensor:
        real, imaginary = x @ self.cos, x @ self.sin
        real, imaginary = real * self.real_gate(real), imaginary * self.imaginary_gate(imaginary)
        return x + (real @ self.cos + imaginary @ self.sin) / self.length


class ChannelAttention(nn.Module):
    """Two-head self-attention, with channels as tokens and time samples as features."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.head_width = length // 2
        self.query_key_value = nn.Linear(length, 3 * 2 * self.head_width)
        self.dropout = nn.Dropout(0.5)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(x).reshape(*x.shape[:2], 3, 2, self.head_width)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()  # Each is [2, 256, L / 2]
        weights = (query / math.sqrt(self.head_width) @ key.transpose(2, 3)).softmax(3)
        if self.training:  # Equivalent and faster. Inference has the published model's cost.
            return (self.dropout(weights) * value.mean(3).unsqueeze(2)).sum(3).flatten(1)
        return (weights @ value).mean(3).flatten(1)


def _create_conv(in_channels: int, out_channels: int, kernel_size: int = 3) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv1d(in_channels, out_channels, kernel_size, padding=kernel_size // 2),
        nn.ReLU(),
        nn.BatchNorm1d(out_channels),
    )


class AmcNet(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, min_length=4)
        num_rows, length = shape
        self.correction = SpectralCorrection(length)
        self.scales = nn.ModuleList(
            _create_conv(num_rows, 12, kernel_size) for kernel_size in (3, 5, 7)
        )
        self.trunk = nn.Sequential(
            _create_conv(36, 64), _create_conv(64, 128), _create_conv(128, 256)
        )
        self.attention = ChannelAttention(length)
        self.head = nn.Sequential(
            nn.Linear(512, 512), nn.Dropout(0.5), nn.PReLU(), nn.Linear(512, classes)
        )

    def forward(self, frames: Tensor) -> Tensor:
        x = functional.normalize(self.correction(frames), dim=2)
        x = torch.cat([scale(x) for scale in self.scales], 1)  # [36, L]
        x = self.trunk(x)  # [256, L]
        return self.head(self.attention(x))

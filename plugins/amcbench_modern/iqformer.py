"""IQFormer: I/Q and a spectrogram, fused and read by an LSTM, convolutions and additive attention.

Follows github.com/WestdoorSad/IQFormer at 7ee6ac9.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from amcbench.nn import check_shape
from amcbench_modern.variants import is_long_frame

_WIDTH = 64


class Spectrogram(nn.Module):
    """The real part of bins 0 to 31 of a 128-point, hop-1 STFT, as a fixed convolution."""

    filters: Tensor

    def __init__(self) -> None:
        super().__init__()
        window = torch.blackman_window(31)
        angles = torch.outer(torch.arange(32), torch.arange(31)) * (2 * math.pi / 128)
        filters = angles.cos() * window / window.sum()
        self.register_buffer("filters", filters.unsqueeze(1), persistent=False)

    def forward(self, row: Tensor) -> Tensor:
        return functional.conv1d(row, self.filters, padding=15).unsqueeze(1)  # [1, 32, L]


def _create_conv(
    in_channels: int, out_channels: int, kernel_size: int = 1, groups: int = 1
) -> nn.Conv1d:
    conv = nn.Conv1d(
        in_channels, out_channels, kernel_size, padding=kernel_size // 2, groups=groups
    )
    nn.init.normal_(conv.weight, std=0.02)
    assert conv.bias is not None
    nn.init.zeros_(conv.bias)
    return conv


def _create_feed_forward(hidden_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm1d(_WIDTH),
        _create_conv(_WIDTH, hidden_channels),
        nn.GELU(),
        _create_conv(hidden_channels, _WIDTH),
    )


class Mixer(nn.Module):
    def __init__(self, hidden_channels: int) -> None:
        super().__init__()
        self.depthwise = _create_conv(_WIDTH, _WIDTH, 3, groups=_WIDTH)
        self.feed_forward = _create_feed_forward(hidden_channels)
        self.gain = nn.Parameter(torch.ones(_WIDTH, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.gain * self.feed_forward(self.depthwise(x))


class AdditiveAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query = nn.Linear(_WIDTH, _WIDTH)
        self.key = nn.Linear(_WIDTH, _WIDTH)
        self.scorer = nn.Parameter(torch.randn(_WIDTH, 1))
        self.project = nn.Linear(_WIDTH, _WIDTH)
        self.output = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        hidden_states = x.transpose(1, 2)  # [L, 64]
        query = functional.normalize(self.query(hidden_states), dim=2)
        key = functional.normalize(self.key(hidden_states), dim=2)
        scores = functional.normalize(query @ self.scorer, dim=1)  # [L, 1]
        global_query = (scores * query).sum(1, keepdim=True)  # [1, 64]
        return self.output(self.project(global_query * key) + query).transpose(1, 2)


class AttentionBlock(nn.Module):
    def __init__(self, drop_path_rate: float) -> None:
        super().__init__()
        self.mixer = Mixer(64)
        self.attention = AdditiveAttention()
        self.feed_forward = _create_feed_forward(256)
        self.stochastic_depth = nn.Dropout2d(drop_path_rate)

    def _add_residual(self, x: Tensor, branch: Tensor) -> Tensor:
        # Dropout2d sees the branch as one channel, so it drops a frame's whole branch.
        return x + self.stochastic_depth(branch.unsqueeze(1))[:, 0]

    def forward(self, x: Tensor) -> Tensor:
        x = self.mixer(x)
        x = self._add_residual(x, self.attention(x))
        return self._add_residual(x, self.feed_forward(x))


class IqFormer(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=2)
        self.iq_stem = nn.Sequential(
            nn.BatchNorm1d(2), _create_conv(2, 8, 5, groups=2), nn.BatchNorm1d(8)
        )
        self.spectral_stem = nn.Sequential(
            Spectrogram(),
            nn.BatchNorm2d(1),
            nn.Flatten(1, 2),
            nn.Conv1d(32, 8, 1),
            nn.BatchNorm1d(8),
            nn.ReLU(),
        )
        self.fusion = nn.Sequential(
            _create_conv(16, 32),
            nn.BatchNorm1d(32),
            nn.GELU(),
            _create_conv(32, 32),
            nn.Dropout(0.2),
        )
        self.lstm = nn.LSTM(32, 32, 2, batch_first=True, dropout=0.2, bidirectional=True)
        block_types, max_drop_path_rate = (
            ("CCACCACCA", 0.2) if is_long_frame(shape[1]) else ("CACCACA", 0.0)
        )
        self.trunk = nn.Sequential(
            *(
                Mixer(256) if block_type == "C" else AttentionBlock(max_drop_path_rate * index / 8)
                for index, block_type in enumerate(block_types)
            )
        )
        self.norm = nn.BatchNorm1d(_WIDTH)
        self.classifier = nn.Linear(_WIDTH, classes)

    def forward(self, frames: Tensor) -> Tensor:
        x = torch.cat([self.iq_stem(frames), self.spectral_stem(frames[:, :1])], 1)  # [16, L]
        hidden_states, _ = self.lstm(self.fusion(x).transpose(1, 2))
        x = self.trunk(hidden_states.transpose(1, 2))  # [64, L]
        return self.classifier(self.norm(x).mean(2))

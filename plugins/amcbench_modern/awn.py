"""AWN: convolutions, then an adaptive wavelet decomposition by learned lifting steps.

Follows github.com/zjwfufu/AWN at 0b3d2b2.
"""

import torch
from torch import Tensor, nn

from amcbench.nn import check_shape
from amcbench_modern.variants import is_long_frame


def _create_conv(in_channels: int, kernel_size: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv1d(in_channels, 64, kernel_size, padding=kernel_size // 2, bias=False),
        nn.BatchNorm1d(64),
        nn.LeakyReLU(),
    )


class DeterministicReflectionPad(nn.Module):
    """Equivalent to `nn.ReflectionPad1d(2)`, whose CUDA gradient is nondeterministic."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x[:, :, 1:3].flip(2), x, x[:, :, -3:-1].flip(2)], 2)


def _create_lifting_filter() -> nn.Sequential:
    return nn.Sequential(
        DeterministicReflectionPad(),
        nn.Conv1d(64, 64, 3),
        nn.LeakyReLU(),
        nn.Conv1d(64, 64, 3),
        nn.Tanh(),
    )


class Lifting(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.update = _create_lifting_filter()
        self.predict = _create_lifting_filter()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coarse signal and the detail. An unpaired last sample is dropped."""
        even, odd = x[:, :, :-1:2], x[:, :, 1::2]
        coarse = even + self.update(odd)
        return coarse, odd - self.predict(coarse)


class Awn(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, min_length=6)
        num_levels = 4 if is_long_frame(shape[1]) else 1
        width = 64 * (num_levels + 1)
        self.stem = nn.Sequential(_create_conv(shape[0], 7), _create_conv(64, 5))
        self.levels = nn.ModuleList(Lifting() for _ in range(num_levels))
        self.gate = nn.Sequential(
            nn.Linear(width, width // 4, bias=False),
            nn.Dropout(0.5),
            nn.ReLU(),
            nn.Linear(width // 4, width, bias=False),
            nn.Sigmoid(),
        )
        self.head = nn.Sequential(nn.Linear(width, 320), nn.LeakyReLU(), nn.Linear(320, classes))

    def decompose(self, frames: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the stem's output followed by each level's coarse signal, and the details."""
        signals, details = [self.stem(frames)], []
        for level in self.levels:
            coarse, detail = level(signals[-1])
            signals.append(coarse)
            details.append(detail)
        return signals, details

    def classify(self, signals: list[Tensor], details: list[Tensor]) -> Tensor:
        x = torch.cat([band.mean(2) for band in (*details, signals[-1])], 1)
        return self.head(x * self.gate(x))

    def forward(self, frames: Tensor) -> Tensor:
        return self.classify(*self.decompose(frames))


def compute_wavelet_loss(network: Awn, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits and a penalty on each level's detail magnitude and change of mean."""
    signals, details = network.decompose(frames)
    means = torch.stack([signal.float().mean() for signal in signals])
    detail_magnitudes = torch.stack([detail.float().abs().mean() for detail in details])
    return network.classify(signals, details), 0.01 * (detail_magnitudes + means.diff().abs()).sum()

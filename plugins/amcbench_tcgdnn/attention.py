"""The attention blocks that the TCGDNN paper compares. Each rescales [batch, 100, 1, time]."""

import torch
from torch import Tensor, nn

from amcbench.nn import create_keras_batch_norm


def _create_excitation(*norm_layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(100, 12), *norm_layers, nn.ReLU(), nn.Linear(12, 100))


def _scale_channels(x: Tensor, scores: Tensor) -> Tensor:
    return x * scores.sigmoid()[:, :, None, None]


class Se(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.excitation = _create_excitation()

    def forward(self, x: Tensor) -> Tensor:
        return _scale_channels(x, self.excitation(x.mean((2, 3))))


class ImprovedSe(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.excitation = _create_excitation(create_keras_batch_norm(12))

    def forward(self, x: Tensor) -> Tensor:
        return _scale_channels(x, self.excitation(x.mean((2, 3)) + x.amax((2, 3))))


class Cbam(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.excitation = _create_excitation()
        self.spatial = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = _scale_channels(x, self.excitation(x.mean((2, 3))) + self.excitation(x.amax((2, 3))))
        pooled_maps = torch.stack([x.mean(1), x.amax(1)], 1)  # [2, 1, time]
        return x * self.spatial(pooled_maps).sigmoid()

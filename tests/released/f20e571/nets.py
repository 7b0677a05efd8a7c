"""The models that the files beside this one were trained with. Any edit changes their keys."""

import json
from pathlib import Path

import torch
from layers import make_block
from torch import nn


class Small(nn.Module):
    def __init__(self, num_classes, in_channels=2, width=4):
        super().__init__()
        kernel = json.loads(Path(__file__).with_name("config.json").read_text())["kernel"]
        self.block = make_block(in_channels, width, kernel)
        self.head = nn.Linear(width, num_classes)

    def forward(self, frames):
        return self.head(self.block(frames).mean(2))


class Noisy(Small):
    def __init__(self, num_classes):
        super().__init__(num_classes)
        # Before BatchNorm, its gradient is rounding error, which Adam amplifies differently per CPU.
        self.block[0].bias = None

    def forward(self, frames):
        return super().forward(frames + torch.randn_like(frames) if self.training else frames)


class Filter(nn.Module):
    def __init__(self, kernel=3):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, kernel, padding="same", bias=False)

    def forward(self, frames):
        return self.conv(frames)

"""FEA-T: a transformer over overlapping windows of I and Q.

Follows github.com/YTao-Chen/FEA-T at 5b28b0b. The short-frame variant is the IQFormer authors'.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from amcbench.nn import check_shape
from amcbench_modern.variants import is_long_frame


class EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_key_value = nn.Linear(width, 3 * 64, bias=False)
        self.output = nn.Linear(64, width, bias=False)
        self.norm1 = nn.LayerNorm(width)
        self.expand = nn.Linear(width, 256)
        self.contract = nn.Linear(128, width)
        self.norm2 = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(x).reshape(*x.shape[:2], 3, 4, 16)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()  # Each is [4, tokens, 16]
        attended = functional.scaled_dot_product_attention(query, key, value)
        x = self.norm1(x + self.output(attended.transpose(1, 2).flatten(2)))
        a, b = self.expand(x).chunk(2, 2)
        return self.norm2(x + self.contract(a * functional.gelu(b) + b * functional.gelu(a)))


class FeaT(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        window, hop = (32, 16) if is_long_frame(shape[1]) else (16, 3)
        check_shape(shape, min_length=window)
        width, num_windows = 2 * window, (shape[1] - window) // hop + 1
        self.embedding = nn.Conv1d(shape[0], width, window, hop)  # A linear map of each window.
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(num_windows + 1, width))
        self.encoder = nn.Sequential(*(EncoderLayer(width) for _ in range(8)))
        self.classifier = nn.Linear(width, classes)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.embedding(frames).transpose(1, 2)  # [windows, width]
        x = torch.cat([x, self.class_token.expand_as(x[:, :1])], 1) + self.positions
        return self.classifier(self.encoder(x)[:, -1])

"""TLDNN: strided convolutions, a transformer with talking heads, and four LSTM layers.

Follows github.com/qyp2000/TLDNN at 46f064c.
"""

import math

import torch
from torch import Tensor, nn

from amcbench.nn import SafeBatchNorm1d, check_shape
from amcbench_modern.variants import is_long_frame

_WIDTH = 64
_NUM_HEADS = 8


class TalkingHeads(nn.Module):
    """Attention whose heads are mixed before and after the softmax."""

    def __init__(self) -> None:
        super().__init__()
        self.query_key_value = nn.Linear(_WIDTH, 3 * _WIDTH)
        self.mix_scores = nn.Conv2d(_NUM_HEADS, _NUM_HEADS, 1, bias=False)
        self.mix_weights = nn.Conv2d(_NUM_HEADS, _NUM_HEADS, 1, bias=False)
        self.output = nn.Linear(_WIDTH, _WIDTH)
        self.dropout = nn.Dropout(0.2)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.query_key_value(x).reshape(*x.shape[:2], 3, _NUM_HEADS, _WIDTH // _NUM_HEADS)
        query, key, value = heads.permute(2, 0, 3, 1, 4).unbind()  # Each is [heads, tokens, 8]
        scores = self.mix_scores(query @ key.transpose(2, 3) / math.sqrt(_WIDTH // _NUM_HEADS))
        weights = self.mix_weights(self.dropout(scores.softmax(3)))
        return self.dropout(self.output((weights @ value).transpose(1, 2).flatten(2)))


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = TalkingHeads()
        self.norm1 = nn.LayerNorm(_WIDTH)
        self.gate = nn.Linear(_WIDTH, 128)
        self.expand = nn.Linear(_WIDTH, 128)
        self.contract = nn.Sequential(nn.LayerNorm(128), nn.Dropout(0.2), nn.Linear(128, _WIDTH))
        self.norm2 = nn.LayerNorm(_WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm1(x + self.attention(x))
        return self.norm2(x + self.contract(self.gate(x).relu() * self.expand(x)))


def _create_dense(in_features: int, out_features: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, out_features),
        nn.ReLU(),
        SafeBatchNorm1d(out_features),
        nn.Dropout(0.2),
    )


class Tldnn(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, min_length=4)
        num_downsamples, dropout = (4, 0.0) if is_long_frame(shape[1]) else (2, 0.1)
        self.stem = nn.Sequential(nn.Conv1d(shape[0], _WIDTH, 4, stride=2, padding=1))
        for _ in range(num_downsamples - 1):
            self.stem.extend([nn.ReLU(), nn.Conv1d(_WIDTH, _WIDTH, 4, stride=2, padding=1)])
        self.positions = nn.Parameter(torch.randn(shape[1] // 2**num_downsamples, _WIDTH))
        self.gate = nn.Sequential(
            nn.Linear(_WIDTH, 16, bias=False),
            nn.ReLU(),
            nn.Linear(16, _WIDTH, bias=False),
            nn.Sigmoid(),
        )
        self.dropout = nn.Dropout(dropout)
        self.encoder = nn.Sequential(EncoderLayer(), EncoderLayer())
        self.lstm = nn.LSTM(_WIDTH, 64, num_layers=4, batch_first=True, dropout=0.2)
        self.head = nn.Sequential(
            _create_dense(64, 64), _create_dense(64, 32), nn.Linear(32, classes)
        )

    def forward(self, frames: Tensor) -> Tensor:
        x = self.stem(frames).transpose(1, 2) + self.positions  # [tokens, 64]
        x = self.dropout(x * self.gate(x.mean(1, keepdim=True)))
        hidden_states, _ = self.lstm(self.encoder(x))
        return self.head(hidden_states[:, -1])

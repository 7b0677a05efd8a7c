"""CGDNet: three convolutions with a skip, a GRU and Gaussian dropout.

As in Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

import torch
from torch import Tensor, nn

from amcbench.nn import KerasConv2d, check_shape, init_keras_defaults
from amcbench_baselines.pooling import create_max_pool
from amcbench_baselines.weight_init import init_he_normal, init_lecun_uniform


class GaussianDropout(nn.Module):
    """Multiplicative Gaussian noise for a dropout rate of 0.2: variance 0.2 / (1 - 0.2)."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (1 + 0.5 * torch.randn_like(x)) if self.training else x


class CgdNet(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=16)
        self.conv1 = KerasConv2d(1, 50, (1, 6), "valid")
        self.conv2 = KerasConv2d(50, 50, (1, 6), "valid")
        self.conv3 = KerasConv2d(50, 50, (1, 6), "valid")
        self.pool = create_max_pool((2, 2))
        self.gru = nn.GRU(2 * (2 * shape[1] - 20), 50, batch_first=True)
        self.dense = nn.Linear(50, 256)
        self.classifier = nn.Linear(256, classes)
        self.dropout = GaussianDropout()
        init_keras_defaults(self)
        init_lecun_uniform(self.conv1.conv)
        init_he_normal(self.dense)

    def forward(self, frames: Tensor) -> Tensor:
        first = self.dropout(self.pool(self.conv1(frames.unsqueeze(1))))  # [50, 2, L - 5]
        second = self.dropout(self.pool(self.conv2(first)))
        third = self.dropout(self.pool(self.conv3(second)))  # [50, 2, L - 15]
        # The 50 channels are the time steps.
        hidden_states, _ = self.gru(torch.cat([first, third], 3).flatten(2))
        x = self.dropout(hidden_states[:, -1])
        return self.classifier(self.dropout(self.dense(x).relu()))

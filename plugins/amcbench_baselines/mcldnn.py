"""MCLDNN: convolutions of I/Q, of I and of Q, merged and read by two LSTM layers.

As in Zhang et al., "Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and
Challenges".
"""

import torch
from torch import Tensor, nn

from amcbench.nn import KerasConv2d, RowwiseConv, check_shape, create_selu_head, init_keras_defaults


class Mcldnn(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=5)
        self.joint = KerasConv2d(1, 50, (2, 8))
        self.separate = nn.Sequential(RowwiseConv(50, 8), KerasConv2d(50, 50, (1, 8)))
        self.merge = KerasConv2d(100, 100, (2, 5), "valid")
        self.lstm = nn.LSTM(100, 128, num_layers=2, batch_first=True)
        self.head = create_selu_head(128, (128, 128), 0.5, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        x = frames.unsqueeze(1)
        x = torch.cat([self.joint(x), self.separate(x)], 1)  # [100, 2, L]
        x = self.merge(x)  # [100, 1, L - 4]
        hidden_states, _ = self.lstm(x.flatten(2).transpose(1, 2))  # [L - 4, 128]
        return self.head(hidden_states[:, -1])

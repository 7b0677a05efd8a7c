"""1DCNN-PF: parallel 1-D convolutions of amplitude and of phase, then fused ones.

As in Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

import torch
from torch import Tensor, nn

from amcbench.nn import check_shape, create_selu_head, init_keras_defaults


def _create_conv(in_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv1d(in_channels, 64, 3), nn.ReLU(), nn.Dropout(0.2))


class Cnn1dPf(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=102)
        self.amplitude = nn.Sequential(*map(_create_conv, (1, 64, 64, 64)))
        self.phase = nn.Sequential(*map(_create_conv, (1, 64, 64, 64)))
        self.fused = nn.Sequential()
        length = shape[1] - 8
        for in_channels in 128, 64, 64, 64, 64:
            self.fused.extend([_create_conv(in_channels), nn.MaxPool1d(2)])
            length = (length - 2) // 2
        self.head = create_selu_head(64 * length, (128, 128), 0.5, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        x = torch.cat([self.amplitude(frames[:, :1]), self.phase(frames[:, 1:])], 1)  # [128, L - 8]
        return self.head(self.fused(x).flatten(1))

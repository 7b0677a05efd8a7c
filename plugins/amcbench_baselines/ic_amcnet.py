"""IC-AMCNet: four convolutions, with Gaussian noise before the classifier.

As in Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

import torch
from torch import Tensor, nn

from amcbench.nn import KerasConv2d, check_shape, init_keras_defaults


class IcAmcNet(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=2)
        self.conv1 = KerasConv2d(1, 64, (1, 8))
        self.pool = nn.MaxPool2d(2)
        self.conv2 = KerasConv2d(64, 64, (1, 4))
        self.conv3 = KerasConv2d(64, 128, (1, 8))
        self.conv4 = KerasConv2d(128, 128, (1, 8))
        self.dense = nn.Linear(128 * (shape[1] // 2), 128)
        self.classifier = nn.Linear(128, classes)
        self.dropout = nn.Dropout(0.4)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.pool(self.conv1(frames.unsqueeze(1)))  # [64, 1, L / 2]
        x = self.dropout(self.conv3(self.conv2(x)))
        x = self.dropout(self.conv4(x))  # [128, 1, L / 2]
        x = self.dropout(self.dense(x.flatten(1)).relu())
        return self.classifier(x + torch.randn_like(x) if self.training else x)

"""CNN2: two convolutions and two dense layers.

The "CNN1" of Zhang et al., "Deep Learning Based Automatic Modulation Recognition: Models,
Datasets, and Challenges".
"""

from torch import Tensor, nn

from amcbench.nn import KerasConv2d, check_shape, init_keras_defaults
from amcbench_baselines.weight_init import init_he_normal


class Cnn2(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=8)
        self.conv1 = KerasConv2d(1, 50, (1, 8))
        self.conv2 = KerasConv2d(50, 50, (2, 8), "valid")
        self.dense = nn.Linear(50 * (shape[1] - 7), 256)
        self.classifier = nn.Linear(256, classes)
        self.dropout = nn.Dropout(0.5)
        init_keras_defaults(self)
        init_he_normal(self.dense, self.classifier)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.dropout(self.conv1(frames.unsqueeze(1)))  # [50, 2, L]
        x = self.dropout(self.conv2(x))  # [50, 1, L - 7]
        x = self.dropout(self.dense(x.flatten(1)).relu())
        return self.classifier(x)

"""ResNet: four convolutions, with a skip over the first two.

Liu et al.'s model, as in Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

from torch import Tensor, nn

from amcbench.nn import KerasConv2d, check_shape, init_keras_defaults


class ResNet(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2)
        self.conv1 = KerasConv2d(1, 256, (1, 3))
        self.conv2 = KerasConv2d(256, 256, (2, 3), linear=True)
        self.conv3 = KerasConv2d(256, 80, (1, 3))
        self.conv4 = KerasConv2d(80, 80, (1, 3))
        self.dense = nn.Linear(80 * 2 * shape[1], 128)
        self.classifier = nn.Linear(128, classes)
        self.dropout = nn.Dropout(0.6)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        x = frames.unsqueeze(1)
        x = (self.conv2(self.conv1(x)) + x).relu()  # [256, 2, L]
        x = self.dropout(self.conv4(self.conv3(x)))  # [80, 2, L]
        x = self.dropout(self.dense(x.flatten(1)).relu())
        return self.classifier(x)

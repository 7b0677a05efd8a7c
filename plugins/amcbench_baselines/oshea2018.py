"""The residual and VGG networks that are the standard baselines on RadioML 2018.01A.

O'Shea, Roy and Clancy, "Over-the-Air Deep Learning Based Radio Signal Classification". The paper
gives no kernel sizes, so these follow the layers and parameter counts of its reproductions.
"""

from torch import Tensor, nn

from amcbench.nn import check_shape, init_keras_defaults
from amcbench_baselines.weight_init import init_he_normal


class ResidualUnit(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(width, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return (x + self.conv2(self.conv1(x).relu())).relu()


class StackedConvNet(nn.Module):
    """Stacks that each halve the length, then two dense layers of 128 with SELU."""

    def __init__(
        self, stacks: list[nn.Module], num_features: int, num_classes: int, dropout: float
    ) -> None:
        super().__init__()
        self.stacks = nn.Sequential(*stacks)
        self.dense1 = nn.Linear(num_features, 128)
        self.dense2 = nn.Linear(128, 128)
        self.classifier = nn.Linear(128, num_classes)
        self.activation = nn.Sequential(nn.SELU(), nn.AlphaDropout(dropout))
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.activation(self.dense1(self.stacks(frames).flatten(1)))
        return self.classifier(self.activation(self.dense2(x)))


def resnet2018(shape: tuple[int, int], classes: int) -> nn.Module:
    check_shape(shape, min_length=64)
    stacks: list[nn.Module] = [
        nn.Sequential(
            nn.Conv1d(in_channels, 32, 1), ResidualUnit(32), ResidualUnit(32), nn.MaxPool1d(2)
        )
        for in_channels in [shape[0], *[32] * 5]
    ]
    network = StackedConvNet(stacks, 32 * (shape[1] // 64), classes, dropout=0.3)
    init_he_normal(network.dense1, network.dense2, network.classifier)
    return network


def vgg2018(shape: tuple[int, int], classes: int) -> nn.Module:
    check_shape(shape, min_length=128)
    stacks: list[nn.Module] = [
        nn.Sequential(nn.Conv1d(in_channels, 64, 3, padding=1), nn.ReLU(), nn.MaxPool1d(2))
        for in_channels in [shape[0], *[64] * 6]
    ]
    return StackedConvNet(stacks, 64 * (shape[1] // 128), classes, dropout=0.0)

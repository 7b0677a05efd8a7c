"""MCNet: residual blocks of parallel, asymmetric convolutions.

As in Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

import torch
from torch import Tensor, nn

from amcbench.nn import KerasConv2d, check_shape, init_keras_defaults
from amcbench_baselines.pooling import create_max_pool


class MBlock(nn.Module):
    """Three parallel convolutions. Set `downsample_from` to the input length for stride 2."""

    def __init__(
        self,
        in_channels: int,
        asymmetric_channels: int = 48,
        pointwise_channels: int = 32,
        downsample_from: int | None = None,
    ) -> None:
        super().__init__()
        self.reduce = KerasConv2d(in_channels, 32, (1, 1))
        self.point = KerasConv2d(32, pointwise_channels, (1, 1), downsample_from=downsample_from)
        self.rows = KerasConv2d(32, asymmetric_channels, (3, 1))
        self.pool = create_max_pool((1, 3), downsample_from) if downsample_from else nn.Identity()
        self.time = KerasConv2d(32, asymmetric_channels, (1, 3), downsample_from=downsample_from)

    def forward(self, x: Tensor) -> Tensor:
        x = self.reduce(x)
        return torch.cat([self.point(x), self.pool(self.rows(x)), self.time(x)], 1)


class Stage(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.keep = MBlock(128)
        self.halve = MBlock(128, downsample_from=length)
        self.skip = create_max_pool((2, 2), length)

    def forward(self, x: Tensor) -> Tensor:
        x = self.keep(x) + x
        return self.halve(x) + self.skip(x)


class McNet(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=9)
        lengths = [-(-shape[1] // 2**level) for level in range(7)]
        self.stem = nn.Sequential(
            KerasConv2d(1, 64, (3, 7), downsample_from=lengths[0]),
            create_max_pool((1, 3), lengths[1]),
        )
        self.rows = nn.Sequential(
            KerasConv2d(64, 32, (3, 1)),
            nn.AvgPool2d(
                (1, 3), (1, 2), (0, lengths[2] % 2), ceil_mode=True, count_include_pad=False
            ),
        )
        self.time = KerasConv2d(64, 32, (1, 3), downsample_from=lengths[2])
        self.block = nn.Sequential(
            create_max_pool((1, 3), lengths[3]), MBlock(64, downsample_from=lengths[4])
        )
        self.skip = nn.Sequential(
            KerasConv2d(64, 128, (1, 1), downsample_from=lengths[3]),
            create_max_pool((1, 3), lengths[4]),
        )
        self.stages = nn.Sequential(Stage(lengths[5]), Stage(lengths[6]))
        self.last_block = MBlock(128, asymmetric_channels=96, pointwise_channels=64)
        self.dropout = nn.Dropout(0.5)
        self.classifier = nn.Linear(384, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.stem(frames.unsqueeze(1))  # [64, 2, L / 4]
        x = torch.cat([self.rows(x), self.time(x)], 1)  # [64, 2, L / 8]
        x = self.block(x) + self.skip(x)  # [128, 2, L / 32]
        x = self.stages(x)  # [128, 2, L / 128]
        x = torch.cat([self.last_block(x), x], 1)
        return self.classifier(self.dropout(x.mean((2, 3))))

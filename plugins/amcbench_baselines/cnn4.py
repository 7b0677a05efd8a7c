"""CNN4: four convolutions, each followed by pooling.

The "CNN2" of Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

from torch import Tensor, nn

from amcbench.nn import KerasConv2d, check_shape, init_keras_defaults


def _create_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        KerasConv2d(in_channels, out_channels, (2, 8)), nn.MaxPool2d((1, 2)), nn.Dropout(0.5)
    )


class Cnn4(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=16)
        self.stages = nn.Sequential(
            _create_stage(1, 256),
            _create_stage(256, 128),
            _create_stage(128, 64),
            _create_stage(64, 64),
        )
        self.dense = nn.Linear(64 * 2 * (shape[1] // 16), 128)
        self.classifier = nn.Linear(128, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.stages(frames.unsqueeze(1))  # [64, 2, L / 16]
        return self.classifier(self.dense(x.flatten(1)).relu())

"""Liu et al.'s CLDNN: four convolutions, then an LSTM.

The "CLDNN2" of Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

from torch import Tensor, nn

from amcbench.nn import KerasConv2d, check_shape, init_keras_defaults


def _create_stage(
    in_channels: int, out_channels: int, kernel_size: tuple[int, int]
) -> nn.Sequential:
    return nn.Sequential(
        KerasConv2d(in_channels, out_channels, kernel_size, "valid"), nn.Dropout(0.5)
    )


class Cldnn(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=9)
        self.stages = nn.Sequential(
            _create_stage(1, 256, (1, 3)),
            _create_stage(256, 256, (2, 3)),
            _create_stage(256, 80, (1, 3)),
            _create_stage(80, 80, (1, 3)),
        )
        self.lstm = nn.LSTM(shape[1] - 8, 50, batch_first=True)
        self.dense = nn.Linear(50, 128)
        self.dropout = nn.Dropout(0.5)
        self.classifier = nn.Linear(128, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.stages(frames.unsqueeze(1)).flatten(2)  # [80, L - 8]
        # The original reshapes a time-major array, so an LSTM step spans time positions.
        hidden_states, _ = self.lstm(x.transpose(1, 2).reshape(x.shape))
        return self.classifier(self.dropout(self.dense(hidden_states[:, -1]).relu()))

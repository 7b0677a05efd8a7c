"""West et al.'s CLDNN: three convolutions with a skip, then an LSTM.

The "CLDNN" of Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

import torch
from torch import Tensor, nn

from amcbench.nn import check_shape, init_keras_defaults
from amcbench_baselines.weight_init import init_he_normal


def _create_stage(in_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, 50, (1, 8), padding=(0, 2)), nn.ReLU(), nn.Dropout(0.5)
    )


class CldnnWest(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=10)
        self.stage1 = _create_stage(1)
        self.stage2 = _create_stage(50)
        self.stage3 = _create_stage(50)
        self.lstm = nn.LSTM(2 * (2 * shape[1] - 12), 50, batch_first=True)
        self.dense = nn.Linear(50, 256)
        self.dropout = nn.Dropout(0.5)
        self.classifier = nn.Linear(256, classes)
        init_keras_defaults(self)
        init_he_normal(self.dense, self.classifier)

    def forward(self, frames: Tensor) -> Tensor:
        first = self.stage1(frames.unsqueeze(1))  # [50, 2, L - 3]
        third = self.stage3(self.stage2(first))  # [50, 2, L - 9]
        # The 50 channels are the time steps.
        hidden_states, _ = self.lstm(torch.cat([first, third], 3).flatten(2))
        return self.classifier(self.dropout(self.dense(hidden_states[:, -1]).relu()))

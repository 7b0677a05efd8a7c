"""PET-CGDNN: a learned phase correction, two convolutions and a GRU.

As in Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

import torch
from torch import Tensor, nn

from amcbench.nn import KerasConv2d, check_shape, init_keras_defaults


class PetCgdnn(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2, min_length=12)
        self.phase = nn.Linear(2 * shape[1], 1)
        self.conv1 = KerasConv2d(1, 75, (2, 8), "valid")
        self.conv2 = KerasConv2d(75, 25, (1, 5), "valid")
        self.gru = nn.GRU(25, 128, batch_first=True)
        self.classifier = nn.Linear(128, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        phase = self.phase(frames.flatten(1))
        (i, q), cos, sin = frames.unbind(1), phase.cos(), phase.sin()
        x = torch.stack([i * cos + q * sin, q * cos - i * sin], 1)
        x = self.conv2(self.conv1(x.unsqueeze(1)))  # [25, 1, L - 11]
        hidden_states, _ = self.gru(x.flatten(2).transpose(1, 2))
        return self.classifier(hidden_states[:, -1])

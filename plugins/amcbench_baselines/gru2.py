"""GRU2: two GRU layers over I and Q.

Hong et al.'s model, as in Zhang et al.,
"Deep Learning Based Automatic Modulation Recognition: Models, Datasets, and Challenges".
"""

from torch import Tensor, nn

from amcbench.nn import init_keras_defaults


class Gru2(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        self.gru = nn.GRU(shape[0], 128, num_layers=2, batch_first=True)
        self.classifier = nn.Linear(128, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        hidden_states, _ = self.gru(frames.transpose(1, 2))  # [L, 128]
        return self.classifier(hidden_states[:, -1])

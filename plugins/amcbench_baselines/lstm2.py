"""LSTM2: two LSTM layers over amplitude and phase.

Rajendran et al.'s model, as in Zhang et al., "Deep Learning Based Automatic Modulation
Recognition: Models, Datasets, and Challenges".
"""

from torch import Tensor, nn

from amcbench.nn import init_keras_defaults


class Lstm2(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(shape[0], 128, num_layers=2, batch_first=True)
        self.classifier = nn.Linear(128, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        hidden_states, _ = self.lstm(frames.transpose(1, 2))  # [L, 128]
        return self.classifier(hidden_states[:, -1])

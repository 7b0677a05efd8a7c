"""VT-CNN2: two wide convolutions and two dense layers.

O'Shea, Corgan and Clancy, "Convolutional Radio Modulation Recognition Networks", with the sizes of
the authors' notebook.
"""

from torch import Tensor, nn

from amcbench.nn import check_shape, init_keras_defaults
from amcbench_baselines.weight_init import init_he_normal


class VtCnn2(nn.Module):
    def __init__(self, shape: tuple[int, int], classes: int) -> None:
        super().__init__()
        check_shape(shape, num_rows=2)
        self.conv1 = nn.Conv2d(1, 256, (1, 3), padding=(0, 2))
        self.conv2 = nn.Conv2d(256, 80, (2, 3), padding=(0, 2))
        self.dense = nn.Linear(80 * (shape[1] + 4), 256)
        self.classifier = nn.Linear(256, classes)
        self.dropout = nn.Dropout(0.5)
        init_keras_defaults(self)
        init_he_normal(self.dense, self.classifier)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.dropout(self.conv1(frames.unsqueeze(1)).relu())  # [256, 2, L + 2]
        x = self.dropout(self.conv2(x).relu())  # [80, 1, L + 4]
        x = self.dropout(self.dense(x.flatten(1)).relu())
        return self.classifier(x)

"""TCGDNN, reconstructed from its paper's text and parameter count.

"A Three-Channel Improved SE Attention Mechanism Network Based on SVD for High-Order Signal
Modulation Recognition". The text does not give the sizes of Conv5 to Conv8 or of the attention.
"""

import torch
from torch import Tensor, nn

from amcbench.nn import KerasConv2d, RowwiseConv, check_shape, create_selu_head, init_keras_defaults
from amcbench_tcgdnn.attention import Cbam, ImprovedSe, Se

_ATTENTION_CLASSES = {"none": nn.Identity, "se": Se, "improved_se": ImprovedSe, "cbam": Cbam}


class Tcgdnn(nn.Module):
    """Three convolution streams, attention and a GRU. Input rows: I, Q, amplitude and phase."""

    def __init__(self, shape: tuple[int, int], classes: int, attention: str) -> None:
        super().__init__()
        check_shape(shape, num_rows=4, min_length=5)
        self.conv1_conv3 = RowwiseConv(50, 5)
        self.conv2_conv4 = RowwiseConv(50, 3)
        self.conv5 = KerasConv2d(50, 50, (2, 8))
        self.conv6 = KerasConv2d(50, 50, (2, 8))
        self.conv7 = KerasConv2d(1, 50, (2, 8))
        self.conv8 = KerasConv2d(150, 100, (2, 5), "valid")
        self.attention = _ATTENTION_CLASSES[attention]()
        self.gru = nn.GRU(100, 128, num_layers=2, batch_first=True)
        self.head = create_selu_head(128, (256, 128), 0.2, classes)
        init_keras_defaults(self)

    def forward(self, frames: Tensor) -> Tensor:
        iq, ap = frames[:, None, :2], frames[:, None, 2:]
        wide = self.conv5(self.conv1_conv3(iq))
        narrow = self.conv6(self.conv2_conv4(iq))
        x = torch.cat([wide, narrow, self.conv7(ap)], 1)  # [150, 2, L]
        x = self.attention(self.conv8(x))  # [100, 1, L - 4]
        hidden_states, _ = self.gru(x.flatten(2).transpose(1, 2))  # [L - 4, 128]
        return self.head(hidden_states[:, -1])

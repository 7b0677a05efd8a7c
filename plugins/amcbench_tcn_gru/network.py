"""TCN-GRU and its ablations.

"Robust Automatic Modulation Classification via a Lightweight Temporal Hybrid Neural Network".
The residual block is that of Bai, Kolter and Koltun, whose normalization is `norm="weight"`.
"""

from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from amcbench import InputError

_MAX_SIZES = {"blocks": 10, "tcn_width": 1024, "kernel": 31, "gru_layers": 8, "gru_width": 1024}


def _create_causal_conv(
    in_channels: int, out_channels: int, kernel_size: int, dilation: int, norm: str, dropout: float
) -> nn.Sequential:
    conv = nn.Conv1d(in_channels, out_channels, kernel_size, dilation=dilation)
    return nn.Sequential(
        nn.ZeroPad1d(((kernel_size - 1) * dilation, 0)),
        weight_norm(conv) if norm == "weight" else conv,
        nn.ReLU(),
        nn.Dropout(dropout),
    )


class Block(nn.Module):
    """One batch norm after the sum has as many parameters as weight norm on both convolutions."""

    def __init__(
        self,
        in_channels: int,
        width: int,
        kernel_size: int,
        dilation: int,
        norm: str,
        dropout: float,
    ) -> None:
        super().__init__()
        self.conv1 = _create_causal_conv(in_channels, width, kernel_size, dilation, norm, dropout)
        self.conv2 = _create_causal_conv(width, width, kernel_size, dilation, norm, dropout)
        self.skip = nn.Identity() if in_channels == width else nn.Conv1d(in_channels, width, 1)
        self.norm = nn.BatchNorm1d(width) if norm == "batch" else nn.Identity()
        if norm == "weight" and isinstance(self.skip, nn.Conv1d):
            nn.init.normal_(self.skip.weight, std=0.01)  # as in Bai's block

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv2(self.conv1(x)) + self.skip(x)).relu()


def _create_tcn(
    num_rows: int, blocks: int, tcn_width: int, kernel: int, norm: str, dropout: float
) -> nn.Sequential:
    _check_sizes(blocks=blocks, tcn_width=tcn_width, kernel=kernel)
    if norm not in ("batch", "weight"):
        raise InputError(f"The option norm must be batch or weight, not '{norm}'.")
    if not 0 <= dropout < 1:
        raise InputError(f"The option dropout must be from 0 to below 1, not {dropout}.")
    block_in_channels = [num_rows] + [tcn_width] * (blocks - 1)
    return nn.Sequential(
        *(
            Block(in_channels, tcn_width, kernel, 2**level, norm, dropout)
            for level, in_channels in enumerate(block_in_channels)
        )
    )


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not 1 <= size <= _MAX_SIZES[name]:
            raise InputError(f"The option {name} must be from 1 to {_MAX_SIZES[name]}, not {size}.")


class Gru(nn.Module):
    """GRU layers, then the mean over time or, without pooling, the last step."""

    def __init__(
        self, shape: tuple[int, int], classes: int, gru_layers: int, gru_width: int, pooled: bool
    ) -> None:
        super().__init__()
        _check_sizes(gru_layers=gru_layers, gru_width=gru_width)
        self.gru = nn.GRU(shape[0], gru_width, gru_layers, batch_first=True)
        self.classifier = nn.Linear(gru_width, classes)
        self.pooled = pooled

    def forward(self, x: Tensor) -> Tensor:
        hidden_states, _ = self.gru(x.transpose(1, 2))  # [L, gru_width]
        return self.classifier(hidden_states.mean(1) if self.pooled else hidden_states[:, -1])


class Tcn(nn.Module):
    """Residual blocks, then the mean over time or, without pooling, a learned sum over it."""

    def __init__(
        self,
        shape: tuple[int, int],
        classes: int,
        blocks: int,
        tcn_width: int,
        kernel: int,
        norm: str,
        dropout: float,
        pooled: bool,
    ) -> None:
        super().__init__()
        self.tcn = _create_tcn(shape[0], blocks, tcn_width, kernel, norm, dropout)
        self.over_time = nn.AdaptiveAvgPool1d(1) if pooled else nn.Linear(shape[1], 1)
        self.classifier = nn.Linear(tcn_width, classes)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.tcn(frames)  # [tcn_width, L]
        return self.classifier(self.over_time(x).flatten(1))


class TcnGru(nn.Module):
    def __init__(
        self,
        shape: tuple[int, int],
        classes: int,
        blocks: int,
        tcn_width: int,
        kernel: int,
        norm: str,
        dropout: float,
        gru_layers: int,
        gru_width: int,
        pooled: bool,
    ) -> None:
        super().__init__()
        self.tcn = _create_tcn(shape[0], blocks, tcn_width, kernel, norm, dropout)
        self.head = Gru((tcn_width, shape[1]), classes, gru_layers, gru_width, pooled)

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.tcn(frames))

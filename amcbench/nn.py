"""Layers and tensor functions that model plugins share.

Code hashes identify these by name only, so a change to what one computes needs a new name.
Frames are [batch, 2, length]. The 2-D layers take [batch, channels, rows, time].
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from amcbench.utils.errors import InputError


def check_shape(
    shape: tuple[int, int], *, num_rows: int | None = None, min_length: int = 1
) -> None:
    """Raise `InputError` if `shape` has another number of rows or is shorter than `min_length`."""
    if num_rows is not None and shape[0] != num_rows:
        raise InputError(
            f"This model takes {num_rows} input rows, but its preprocessors give {shape[0]}. "
            f"Set :view= to an input representation with {num_rows} rows, or leave it out."
        )
    if shape[1] < min_length:
        raise InputError(
            f"This model needs frames of at least {min_length} samples, but these have {shape[1]}. "
            "Use longer frames or another model."
        )


def safe_divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide by 1 where `denominator` is not positive. Unlike an epsilon, this suits any scale."""
    return numerator / torch.where(denominator > 0, denominator, 1.0)


def sanitize_gradient(values: Tensor) -> Tensor:
    """Return `values` with a hook that zeroes non-finite gradients, such as that of sqrt at 0."""
    if values.requires_grad:
        values = values.view_as(values)
        values.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    return values


def normalize_peak(frames: Tensor) -> Tensor:
    """Scale each frame to a peak of 1, so that its squares neither overflow nor underflow."""
    return safe_divide(frames, frames.abs().amax(dim=(1, 2), keepdim=True))


def normalize_rms(frames: Tensor) -> Tensor:
    """Scale each frame so that the mean of I² + Q² is 1."""
    frames = normalize_peak(frames)
    power = frames.square().sum(1, keepdim=True).mean(2, keepdim=True)
    return safe_divide(frames, sanitize_gradient(power).sqrt())


class Complex(NamedTuple):
    """A complex tensor as two real tensors, since ONNX has no complex arithmetic."""

    real: Tensor
    imag: Tensor

    def mul(self, factor: Tensor) -> "Complex":
        """Multiply by the real tensor `factor`."""
        return Complex(self.real * factor, self.imag * factor)

    def square(self) -> "Complex":
        return Complex(self.real * self.real - self.imag * self.imag, 2 * self.real * self.imag)

    def dot(self, other: "Complex") -> Tensor:
        """Return the real part of self × conj(other), in which a common phase cancels."""
        return self.real * other.real + self.imag * other.imag

    def cross(self, other: "Complex") -> Tensor:
        """Return the imaginary part of self × conj(other)."""
        return self.imag * other.real - self.real * other.imag


class SafeBatchNorm1d(nn.BatchNorm1d):
    """Batch norm that uses its running statistics for a training batch of one value per channel."""

    def forward(self, x: Tensor) -> Tensor:
        if self.training and x.numel() == self.num_features:
            return nn.functional.batch_norm(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        return super().forward(x)


def create_keras_batch_norm(num_features: int) -> SafeBatchNorm1d:
    return SafeBatchNorm1d(num_features, eps=1e-3, momentum=0.01)


def get_same_padding(
    kernel_size: tuple[int, int], downsample_from: int | None
) -> tuple[int, int, int, int]:
    """Return Keras's "same" padding as (left, right, top, bottom), with any odd sample at the end.

    `downsample_from` is the input length of a layer with stride 2 in time, or None for stride 1.
    """
    height, width = kernel_size[0] - 1, kernel_size[1] - 1
    if downsample_from and downsample_from % 2 == 0:
        width = max(width - 1, 0)
    return width // 2, width - width // 2, height // 2, height - height // 2


class KerasConv2d(nn.Module):
    """A 2-D convolution with Keras's padding, followed by ReLU unless `linear`.

    Set `downsample_from` to the input length for a stride of 2 in time.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, int],
        padding: Literal["same", "valid", "causal"] = "same",
        linear: bool = False,
        downsample_from: int | None = None,
    ) -> None:
        super().__init__()
        left, right, top, bottom = {
            "same": get_same_padding(kernel_size, downsample_from),
            "valid": (0, 0, 0, 0),
            "causal": (kernel_size[1] - 1, 0, 0, 0),
        }[padding]
        # The convolution applies symmetric padding itself, which saves a copy of the input.
        is_symmetric, stride = left == right and top == bottom, (1, 2 if downsample_from else 1)
        self.pad = nn.Identity() if is_symmetric else nn.ZeroPad2d((left, right, top, bottom))
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, (top, left) if is_symmetric else 0
        )
        self.activation = nn.Identity() if linear else nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        return self.activation(self.conv(self.pad(x)))


class RowwiseConv(nn.Module):
    """Separate causal convolutions of I and Q: [batch, 1, 2, L] to [batch, out_channels, 2, L]."""

    def __init__(self, out_channels: int, kernel_size: int) -> None:
        super().__init__()
        self.i = KerasConv2d(1, out_channels, (1, kernel_size), "causal")
        self.q = KerasConv2d(1, out_channels, (1, kernel_size), "causal")

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.i(x[:, :, :1]), self.q(x[:, :, 1:])], 2)


def create_selu_head(
    in_features: int, hidden_features: tuple[int, int], dropout: float, num_classes: int
) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(in_features, hidden_features[0]),
        nn.SELU(),
        nn.Dropout(dropout),
        nn.Linear(*hidden_features),
        nn.SELU(),
        nn.Dropout(dropout),
        nn.Linear(hidden_features[1], num_classes),
    )


def init_keras_defaults(network: nn.Module) -> None:
    """Initialize convolutional, linear and recurrent layers as Keras does.

    Weights are Glorot-uniform, recurrent weights orthogonal, and biases 0, or 1 for LSTM forget
    gates. torch's default biases would dominate inputs at RadioML's RMS of 0.006.
    """
    for layer in network.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Linear | nn.RNNBase):
            for name, parameter in layer.named_parameters():
                if name.startswith("weight_hh"):
                    nn.init.orthogonal_(parameter)
                elif name.startswith("weight"):
                    nn.init.xavier_uniform_(parameter)
                else:
                    nn.init.zeros_(parameter)
                if isinstance(layer, nn.LSTM) and name.startswith("bias_hh"):
                    nn.init.ones_(parameter[layer.hidden_size : 2 * layer.hidden_size])

"""Keras's max pooling, for tensors of shape [batch, channels, rows, time]."""

from torch import nn

from amcbench.nn import get_same_padding


def create_max_pool(
    kernel_size: tuple[int, int], downsample_from: int | None = None
) -> nn.Sequential:
    """Create a max pool with "same" zero padding, which requires non-negative inputs.

    Set `downsample_from` to the input length for a stride of 2 in time.
    """
    return nn.Sequential(
        nn.ZeroPad2d(get_same_padding(kernel_size, downsample_from)),
        nn.MaxPool2d(kernel_size, (1, 2 if downsample_from else 1)),
    )

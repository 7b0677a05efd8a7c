"""Channels-last convolutions on a CPU, and the functions that torch runs slowly in that layout."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from amcbench.training.backends.channels_last import (
    Sizes,
    conv2d_as_linear,
    get_total_padding,
    is_channels_last,
    to_pair,
)
from amcbench.training.backends.cpu import fft_conv, linear

SMALL_WEIGHT_SIZE = 2048
_MAX_UNFOLDED_FAN_IN = 32


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    if input.dim() != 4 or weight.dtype != torch.float32:
        return NotImplemented
    stride, dilation = to_pair(stride), to_pair(dilation)
    if groups == 1 and weight[0].numel() <= _MAX_UNFOLDED_FAN_IN and not isinstance(padding, str):
        return conv2d_as_linear(input, weight, bias, stride, to_pair(padding), dilation)
    if input.requires_grad and input.stride(-1) == 1:
        input.register_hook(lambda grad: None if grad is None else grad.contiguous())
    # In these two cases, the multiplications that the FFT saves cost less than its copies.
    is_direct_faster = torch.is_autocast_enabled("cpu") or linear.is_onednn_faster()
    row_padding, time_padding = get_total_padding(weight, padding, dilation)
    is_time_only = (groups, stride, dilation[0], row_padding, time_padding % 2) == (
        1,
        (1, 1),
        1,
        0,
        0,
    )
    if is_time_only and input.dtype == torch.float32 and not is_direct_faster:
        output = fft_conv.conv2d(input, weight, bias, time_padding // 2, dilation[1])
        if output is not NotImplemented:
            return output
    weight = weight.to(memory_format=torch.channels_last)
    return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Read in memory order: torch's is up to five times slower on a non-contiguous tensor."""
    if not is_channels_last(input):
        return NotImplemented
    return functional.gelu(input.movedim(1, -1), approximate=approximate).movedim(-1, 1)


def randn_like(input: Tensor, **options: Any) -> Tensor:
    """Sample in memory order: torch fills a non-contiguous tensor one element at a time."""
    if options or not is_channels_last(input) or not input.is_floating_point():
        return NotImplemented
    return torch.randn(input.movedim(1, -1).shape).to(input.dtype).movedim(-1, 1)

"""Keeps activations in the layout that oneDNN and tensor cores compute in: channels innermost.

A convolution's output has its usual shape but other strides. Element-wise operations preserve them;
the functions here replace the operations that would not. torch supports the layout only in four
dimensions, so [batch, channels, time] is processed as an image of height 1.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Sizes = int | Sequence[int]
Pair = tuple[int, int]


def is_channels_last(x: Tensor) -> bool:
    return x.dim() in (3, 4) and x.stride(1) == 1 and x.shape[1] > 1


def to_pair(sizes: Sizes) -> Pair:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])


def get_total_padding(weight: Tensor, padding: Sizes | str, dilation: Pair) -> list[int]:
    """Return the sum of the padding before and after, for the height and the width."""
    if isinstance(padding, str):
        return [(weight.shape[2 + i] - 1) * dilation[i] * (padding == "same") for i in (0, 1)]
    return [2 * size for size in to_pair(padding)]


def unfold_windows(x: Tensor, kernel_size: Sequence[int], stride: Pair, dilation: Pair) -> Tensor:
    """Return a view of shape [batch, channels, height, width, kernel height, kernel width]."""
    for axis in 0, 1:
        span = (kernel_size[axis] - 1) * dilation[axis] + 1
        x = x.unfold(2 + axis, span, stride[axis])[..., :: dilation[axis]]
    return x


def conv2d_as_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair
) -> Tensor:
    """Convolve by one matrix product. oneDNN and cuDNN are slow with few input channels."""
    if torch.is_autocast_enabled(x.device.type):
        x = x.bfloat16()
    x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
    windows = unfold_windows(x, weight.shape[2:], stride, dilation)
    windows = windows.permute(0, 2, 3, 1, 4, 5).flatten(3).contiguous()
    column_major = weight.flatten(1).T.contiguous().T  # On a CPU, its gradient is 3 times faster.
    return functional.linear(windows, column_major, bias).permute(0, 3, 1, 2)


def conv1d(
    conv2d: Callable[..., Tensor],
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    if input.dim() != 3:
        return NotImplemented
    padding = padding if isinstance(padding, str) else (0, to_pair(padding)[1])
    stride, dilation = (1, to_pair(stride)[1]), (1, to_pair(dilation)[1])
    output = conv2d(
        input.unsqueeze(2), weight.unsqueeze(2), bias, stride, padding, dilation, groups
    )
    return output if output is NotImplemented else output.squeeze(2)


class _ZeroPad(torch.autograd.Function):
    """Writes each element once, and returns its gradient as a view."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, pad: Sequence[int]) -> Tensor:
        ctx.segments = {
            -1 - i: (pad[2 * i], x.shape[-1 - i], pad[2 * i + 1]) for i in range(len(pad) // 2)
        }
        shape = list(x.shape)
        for axis, sizes in ctx.segments.items():
            shape[axis] = sum(sizes)
        layout = 0, *range(2, x.dim()), 1
        interior = output = torch.empty_permuted(shape, layout, dtype=x.dtype, device=x.device)
        for axis, sizes in ctx.segments.items():
            before, interior, after = interior.split(sizes, axis)
            before.zero_()
            after.zero_()
        interior.copy_(x)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        for axis, (start, size, _) in ctx.segments.items():
            grad = grad.narrow(axis, start, size)
        return grad, None


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    if mode != "constant" or value or not is_channels_last(input) or min(pad, default=-1) < 0:
        return NotImplemented
    return _ZeroPad.apply(input, pad)


def batch_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if input.dim() != 3 or not is_channels_last(input):
        return NotImplemented
    image = input.unsqueeze(2).contiguous(memory_format=torch.channels_last)
    return functional.batch_norm(image, *args, **kwargs).squeeze(2)


def view(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Allow the views that would succeed if `x` had its usual, contiguous layout."""
    try:
        return x.view(*args, **kwargs)
    except RuntimeError:
        return x.contiguous().view(*args, **kwargs)


def keep_gradient_layout(x: Tensor) -> None:
    """Convert the gradient of `x`: flatten and cat return other layouts, and mixing is slow."""
    if x.requires_grad and is_channels_last(x):
        x.register_hook(_to_channels_last)


def _to_channels_last(grad: Tensor | None) -> Tensor | None:
    if grad is None or (grad.stride(1) == 1 and grad.stride(-1) == grad.shape[1]):
        return None
    return grad.movedim(1, -1).contiguous().movedim(-1, 1)

"""Deterministic channels-last convolutions that avoid cuDNN's slow deterministic gradients."""

from typing import Any

import torch
import torch.nn.grad
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from amcbench.training.backends import channels_last
from amcbench.training.backends.channels_last import Pair, Sizes, to_pair

_MAX_UNFOLDED_FAN_IN = 32
_MAX_WINDOW_ELEMENTS = 1 << 27


def _to_channels_last(x: Tensor) -> Tensor:
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


class MatmulGradientConv(torch.autograd.Function):
    """A convolution whose weight gradient is a cuBLAS product of unfolded windows."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding, dilation
        return torch.conv2d(x, weight, bias, stride, padding, dilation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (stride, padding, dilation) = ctx.saved_tensors, ctx.geometry
        grad, kernel_size = _to_channels_last(grad), weight.shape[2:]
        grad_input = grad_weight = None
        if ctx.needs_input_grad[0]:
            full_padding = [(kernel_size[i] - 1) * dilation[i] - padding[i] for i in (0, 1)]
            if stride == (1, 1) and min(full_padding) >= 0:
                flipped = _to_channels_last(weight.transpose(0, 1).flip(2, 3))
                grad_input = torch.conv2d(grad, flipped, None, 1, full_padding, dilation)
            else:
                grad_input = torch.nn.grad.conv2d_input(x.shape, weight, grad, *ctx.geometry)
        if ctx.needs_input_grad[1]:
            if any(padding):
                x = functional.pad(x, (padding[1], padding[1], padding[0], padding[0]))
            windows = channels_last.unfold_windows(x, kernel_size, stride, dilation).movedim(1, -1)
            num_frames = max(1, _MAX_WINDOW_ELEMENTS // windows[0].numel())
            blocks = zip(grad.movedim(1, -1).split(num_frames), windows.split(num_frames))  # noqa: B905
            products = [g.flatten(0, 2).T @ w.flatten(3).flatten(0, 2) for g, w in blocks]
            grad_weight = sum(products[1:], products[0]).view(len(weight), *kernel_size, -1)
            grad_weight = grad_weight.movedim(-1, 1)
        grad_bias = grad.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None
        return grad_input, grad_weight, grad_bias, None, None, None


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
    height, width = channels_last.get_total_padding(weight, padding, dilation)
    if height % 2 or width % 2:
        input = functional.pad(input, (0, width % 2, 0, height % 2))
    padding = height // 2, width // 2
    if groups == 1 and weight[0].numel() <= _MAX_UNFOLDED_FAN_IN:
        return channels_last.conv2d_as_linear(input, weight, bias, stride, padding, dilation)
    if groups > 1:  # torch's own depthwise kernels are deterministic, and need this layout.
        return torch.conv2d(input.contiguous(), weight, bias, stride, padding, dilation, groups)
    input, weight = _to_channels_last(input), _to_channels_last(weight)
    if torch.is_autocast_enabled(input.device.type):
        input, weight = input.bfloat16(), weight.bfloat16()
    return MatmulGradientConv.apply(input, weight, bias, stride, padding, dilation)

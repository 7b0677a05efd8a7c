"""Float32 matrix products by oneDNN, for processors on which torch's own are slow.

torch multiplies with MKL, which leaves AVX-512 unused on AMD. On Zen 5, oneDNN is twice as fast.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_MIN_MULTIPLY_ADDS = 1_500_000


@cache
def is_onednn_faster() -> bool:
    """Detect Zen 5: only AMD's processors have SSE4a, and it is their first with VP2INTERSECT."""
    has_flag = torch.cpu.get_capabilities().get
    is_zen5 = has_flag("sse4a") and has_flag("avx512_vp2intersect")
    return bool(is_zen5 and torch.backends.mkldnn.is_available())


def _should_use_onednn(num_rows: int, matrix: Tensor) -> bool:
    is_large = num_rows * matrix.numel() >= _MIN_MULTIPLY_ADDS
    return is_large and matrix.dtype == torch.float32 and is_onednn_faster()


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `a @ b + bias` for matrices, by the faster library and without a gradient."""
    if not _should_use_onednn(len(a), b):
        return a @ b if bias is None else torch.addmm(bias, a, b)
    # A second factor that is not dense in memory takes a hundred times as long.
    weight = b.contiguous().T if b.stride(1) == 1 else b.T.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(a, weight, bias, "none", [], "")


def add_matmul(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Add `a @ b` to `total` in place. In bfloat16, this rounds only once."""
    return total.add_(matmul(a, b)) if _should_use_onednn(len(a), b) else total.addmm_(a, b)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return matmul(x, weight.T, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        dx, d_weight = matmul(grad, weight) if needs_grad[0] else None, None
        if needs_grad[1]:  # oneDNN copies a transposed first factor, so that is the narrower one
            narrow_input = x.shape[1] < grad.shape[1]
            d_weight = matmul(x.T, grad).T if narrow_input else matmul(grad.T, x)
        return dx, d_weight, grad.sum(0) if needs_grad[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_unsupported = (
        not x.is_cpu or x.dim() < 2 or weight.dim() != 2 or torch.is_autocast_enabled("cpu")
    )
    if is_unsupported or not _should_use_onednn(x.shape[:-1].numel(), weight):
        return NotImplemented
    return _Linear.apply(x.flatten(0, -2), weight, bias).unflatten(0, x.shape[:-1])

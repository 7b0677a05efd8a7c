"""Dropout from one random byte an element. torch's own CPU masks take ten times as long."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MIN_ELEMENTS = 8192  # Below this, seeding a generator costs more than it saves.


def sample_keep_mask(size: int, p: float) -> Tensor:
    """Return bytes that are 0 with probability `p`, else 1, seeded by torch's global generator."""
    rng = np.random.Generator(np.random.SFC64(int(torch.randint(2**62, ()))))
    threshold = int(p * 256)
    mask = rng.bit_generator.random_raw(-(-size // 8)).view(np.uint8)[:size]
    np.greater_equal(mask, threshold, out=mask.view(np.bool_))
    # A byte resolves p to 1/256. A Poisson number of scattered drops supplies the rest exactly.
    residual_rate = math.log((1 - threshold / 256) / (1 - p))
    mask[rng.integers(size, size=rng.poisson(residual_rate * size))] = 0
    return torch.from_numpy(mask)


def _apply_mask(x: Tensor, mask: Tensor, p: float) -> Tensor:
    # One pass, in which the scale is not rounded to bfloat16.
    return torch.addcmul(x.new_zeros(()), mask, x, value=1 / (1 - p))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float) -> Tensor:
        mask = torch.empty_like(x)
        mask.as_strided((x.numel(),), (1,)).copy_(sample_keep_mask(x.numel(), p))
        ctx.save_for_backward(mask)
        ctx.p = p
        return _apply_mask(x, mask, p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _apply_mask(grad, ctx.saved_tensors[0], ctx.p), None


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not (training and 0 < p < 1 and input.numel() >= _MIN_ELEMENTS):
        return torch.nn.functional.dropout(input, p, training, inplace)
    output = _Dropout.apply(input, p)
    return input.copy_(output) if inplace else output

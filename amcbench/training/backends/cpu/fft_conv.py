"""Wide convolutions with fewer multiplications, by Fourier transforms of short tiles in time.

A tile of n inputs gives n - taps + 1 outputs from about 1.5 n products of channels by channels,
where the direct way takes `taps` products for each output. The transforms are matrix products too.
Unlike Winograd's, they are well conditioned, so the result is as exact as the direct one.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

_BLOCK_ELEMENTS = 1_000_000
_MAX_TILE_SIZE = 32
# Measured, in multiply-adds of a direct convolution: those of a transform, and moving a number.
_TRANSFORM_COST, _MOVE_COST = 1.3, 30


@cache
def _get_transforms(outputs: int, taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the transforms of the inputs, the taps and the output gradient. Row 0 is the mean.

    A complex frequency needs three real products, since cos(a + b + c) is 4/3 of the sum of
    cos(a + p) cos(b + p) cos(c + p) over three evenly spaced phases p.
    """
    size = outputs + taps - 1
    terms = [(f, 0.0, 1.0) for f in (0, size / 2)[: 2 - size % 2]]
    terms += [(f, third / 3, 8 / 3) for f in range(1, (size + 1) // 2) for third in range(3)]
    frequency, phase, weight = torch.tensor(terms, dtype=torch.float64).T[..., None]

    def sample_cosines(length: int, sign: int) -> Tensor:
        return (2 * math.pi * (sign * frequency * torch.arange(length) / size + phase)).cos()

    tap_transform = sample_cosines(taps, 1) * weight / size
    return (
        sample_cosines(size, -1).float(),
        tap_transform.float(),
        sample_cosines(outputs, 1).float(),
    )


@dataclass(frozen=True)
class _Tiling:
    """Of tensors that are [batch, output rows, time, kernel rows, channels]."""

    outputs: int
    """Of one tile."""
    num_tiles: int
    taps: int
    dilation: int
    padding: int

    def _get_span(self, size: int) -> int:
        return ((self.num_tiles - 1) * self.outputs + size) * self.dilation

    def _unfold_tiles(self, x: Tensor, size: int) -> Tensor:
        """View as [size, batch, rows, tile, dilation phase, kernel rows, channels]."""
        return x.unflatten(2, (-1, self.dilation)).unfold(2, size, self.outputs).movedim(-1, 0)

    def transform(self, x: Tensor, matrix: Tensor, padding: int) -> Tensor:
        """Return the transform of each tile, of shape [product, tile, channels]."""
        size = matrix.shape[1]
        if padding or x.shape[2] != self._get_span(size):
            x = functional.pad(
                x, (0, 0, 0, 0, padding, self._get_span(size) - padding - x.shape[2])
            )
        tiles = self._unfold_tiles(x, size).reshape(size, -1)
        return (matrix @ tiles).view(len(matrix), -1, x.shape[3:].numel())

    def transform_back(self, products: Tensor, matrix: Tensor, padding: int, out: Tensor) -> None:
        """Apply the transpose of `transform`, which adds overlapping tiles."""
        size, step = matrix.shape[1], self.outputs
        padded = out
        if padding or out.shape[2] != self._get_span(size):
            padded = out.new_empty(*out.shape[:2], self._get_span(size), *out.shape[3:])
        windows = self._unfold_tiles(padded, size)
        tiles = (matrix.T @ products.flatten(1)).view(windows.shape)
        windows[:step] = tiles[:step]
        if size > step:
            windows[step:, :, :, -1] = 0
            windows[step:].add_(tiles[step:])
        if padded is not out:
            out.copy_(padded.narrow(2, padding, out.shape[2]))


def _to_tiling_layout(x: Tensor, kernel_rows: int = 1) -> Tensor:
    return x.unflatten(2, (-1, kernel_rows)).permute(0, 2, 4, 3, 1)


class _Convolution(torch.autograd.Function):
    """Processes a few frames at a time, so that their products stay in the cache."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor | None, tiling: _Tiling
    ) -> Tensor:
        input_transform, _, output_transform = _get_transforms(tiling.outputs, tiling.taps)
        (batch, channels, rows, length), (_, inputs, filters) = x.shape, kernel.shape
        ctx.tiling, ctx.shape, ctx.kernel_rows = tiling, x.shape, inputs // channels
        length += 2 * tiling.padding - (tiling.taps - 1) * tiling.dilation
        y = _empty_channels_last((batch, filters, rows // ctx.kernel_rows, length))
        ctx.block_size = max(1, _BLOCK_ELEMENTS * batch // (x.numel() + y.numel()))
        saved = []
        blocks = (
            _to_tiling_layout(x, ctx.kernel_rows).split(ctx.block_size),
            _to_tiling_layout(y).split(ctx.block_size),
        )
        for block, out in zip(*blocks, strict=True):
            spectrum = tiling.transform(block, input_transform, tiling.padding)
            products = spectrum @ kernel
            if bias is not None:
                products[0] += bias
            tiling.transform_back(products, output_transform, 0, out)
            saved += [spectrum] * ctx.needs_input_grad[1]
        ctx.save_for_backward(kernel, *saved)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tiling, (kernel, *spectra) = ctx.tiling, ctx.saved_tensors
        input_transform, _, output_transform = _get_transforms(tiling.outputs, tiling.taps)
        dx, d_kernel = _empty_channels_last(ctx.shape), torch.zeros(kernel.shape)
        d_bias, transposed_kernel = torch.zeros(grad.shape[1]), kernel.mT.contiguous()
        grad_blocks = _to_tiling_layout(dx, ctx.kernel_rows).split(ctx.block_size)
        for index, block in enumerate(_to_tiling_layout(grad).split(ctx.block_size)):
            products = tiling.transform(block, output_transform, 0)
            d_bias += products[0].sum(0)
            if spectra:
                d_kernel.baddbmm_(spectra[index].mT, products)
            if ctx.needs_input_grad[0]:
                tiling.transform_back(
                    products @ transposed_kernel,
                    input_transform,
                    tiling.padding,
                    grad_blocks[index],
                )
        gradients = zip((dx, d_kernel, d_bias, None), ctx.needs_input_grad, strict=True)
        return tuple(gradient if needed else None for gradient, needed in gradients)


def _empty_channels_last(shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, memory_format=torch.channels_last)


@cache
def _select_tile_size(length: int, taps: int, inputs: int, filters: int) -> int | None:
    """Return the outputs per tile that cost least, or None if direct convolution is cheaper."""

    def estimate_cost(outputs: int) -> float:
        size = outputs + taps - 1
        transforms = _TRANSFORM_COST * (size * inputs + outputs * filters)
        product_cost = 3 * inputs * filters + 2 * transforms + _MOVE_COST * (inputs + filters)
        return math.ceil(length / outputs) * (1.5 * size - 1) * product_cost

    best = min(range(max(taps - 1, 2), _MAX_TILE_SIZE + 1), key=estimate_cost, default=None)
    return (
        best if best and estimate_cost(best) < 0.9 * 3 * length * taps * inputs * filters else None
    )


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, dilation: int) -> Tensor:
    """Convolve with stride 1, and with padding and dilation in time only."""
    filters, channels, rows, taps = weight.shape
    length = math.ceil((x.shape[3] + 2 * padding) / dilation) - taps + 1
    if rows > x.shape[2] or channels != x.shape[1] or length < 1:
        return NotImplemented
    if not (outputs := _select_tile_size(length, taps, rows * channels, filters)):
        return NotImplemented
    if 1 < rows < x.shape[2]:  # each output row gets its own copy of the rows that it reads
        input_rows = x.split(1, 2)
        x = torch.cat(
            [input_rows[top + i] for top in range(len(input_rows) - rows + 1) for i in range(rows)],
            2,
        )
    kernel = _get_transforms(outputs, taps)[1] @ weight.permute(3, 2, 1, 0).flatten(1)
    tiling = _Tiling(outputs, math.ceil(length / outputs), taps, dilation, padding)
    return _Convolution.apply(x, kernel.view(len(kernel), -1, filters), bias, tiling)

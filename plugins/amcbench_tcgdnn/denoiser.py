"""The entropy-based SVD denoiser of the TCGDNN paper, applied to each row of each frame."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from amcbench import InputError
from amcbench.nn import safe_divide

# Hankel matrix elements per chunk: sized to fit the CPU cache, and to bound GPU memory.
_CPU_CHUNK_ELEMENTS = 2**18
_GPU_CHUNK_ELEMENTS = 2**24


class SvdEntropy(nn.Module):
    def __init__(self, window: int, threshold: float) -> None:
        super().__init__()
        if window < 2:
            raise InputError(f"The option window must be at least 2, not {window}.")
        if not 0 < threshold <= 1:
            raise InputError(
                f"The option threshold must be above 0 and at most 1, not {threshold}."
            )
        self.window = window
        self.threshold = threshold

    def forward(self, frames: Tensor) -> Tensor:
        length = frames.shape[2]
        if length < self.window:
            raise InputError(
                f"The window of svd_entropy, {self.window}, is longer than these frames of "
                f"{length} samples. Choose a smaller window."
            )
        signals = frames.flatten(0, 1)
        peak = signals.abs().amax(1, keepdim=True)
        chunk_elements = _CPU_CHUNK_ELEMENTS if frames.is_cpu else _GPU_CHUNK_ELEMENTS
        chunks = safe_divide(signals, peak).split(max(chunk_elements // (length * self.window), 1))
        noise = torch.cat([self._estimate_noise(chunk) for chunk in chunks])
        return (signals - noise * peak).reshape(frames.shape)

    def _estimate_noise(self, signals: Tensor) -> Tensor:
        """Return the part of each signal that lies in the discarded singular components."""
        # The Hankel matrix transposed, so that each row's statistics are sums of whole vectors.
        hankel = signals.unfold(1, signals.shape[1] - self.window + 1, 1)  # [n, window, rows]
        # Subtracting the minimum makes a constant row exactly 0; subtracting the mean may not.
        shifted = hankel - hankel.amin(1, keepdim=True)
        row_range = shifted.amax(1, keepdim=True)
        centered = shifted - shifted.mean(1, keepdim=True)
        # Detached, since eigenvectors have infinite gradients at repeated eigenvalues.
        normalized = safe_divide(centered, row_range).detach()
        noise_basis = self._compute_noise_basis(normalized @ normalized.mT)
        return _average_antidiagonals(noise_basis @ noise_basis.mT @ centered)

    def _compute_noise_basis(self, gram: Tensor) -> Tensor:
        """Return the right singular vectors as columns, with the signal subspace's set to 0."""
        # The Gram matrix's eigenvalues are the σ², at a fraction of an SVD's cost. MPS has no eigh.
        eigenvalues, eigenvectors = torch.linalg.eigh(gram.cpu() if gram.is_mps else gram)
        eigenvalues = eigenvalues.clamp_min(0)
        entropies = torch.special.entr(safe_divide(eigenvalues, eigenvalues.sum(1, keepdim=True)))
        # Eigenvalues ascend, so this is the entropy lost by discarding up to each component.
        cumulative_entropy = entropies.cumsum(1)
        is_noise = cumulative_entropy < (1 - self.threshold) * cumulative_entropy[:, -1:]
        return (eigenvectors * is_noise.unsqueeze(1)).to(gram.device)


def _average_antidiagonals(matrices: Tensor) -> Tensor:
    height, width = matrices.shape[1:]
    length = height + width - 1

    def sum_antidiagonals(x: Tensor) -> Tensor:
        # Reshaping rows of `length + 1` to rows of `length` shifts row k right by k elements.
        skewed = functional.pad(x, (0, height)).flatten(1)[:, : height * length]
        return skewed.unflatten(1, (height, length)).sum(1)

    return sum_antidiagonals(matrices) / sum_antidiagonals(matrices.new_ones(1, height, width))

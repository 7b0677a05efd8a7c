"""Losses that replace plain cross-entropy."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from amcbench import InputError


def compute_mixup_loss(model: Any, frames: Tensor, labels: Tensor, alpha: float = 0.2) -> Tensor:
    """Compute the loss of Zhang et al., "mixup: Beyond Empirical Risk Minimization", 2018."""
    if alpha <= 0:
        raise InputError(f"The option alpha of mixup must be above 0, not {alpha}.")
    # The unpermuted frame gets the larger weight, so training accuracy stays meaningful.
    mix_weight = 0.5 + abs(np.random.beta(alpha, alpha) - 0.5)
    permutation = torch.randperm(len(labels), device=labels.device)
    logits = model(frames[permutation].lerp(frames, mix_weight))
    return cross_entropy(logits, labels[permutation]).lerp(
        cross_entropy(logits, labels), mix_weight
    )


def compute_supcon_loss(
    model: Any, frames: Tensor, labels: Tensor, weight: float = 0.5, temperature: float = 0.1
) -> Tensor:
    """Add the loss of Khosla et al., "Supervised Contrastive Learning", 2020, on the embedding."""
    if temperature <= 0:
        raise InputError(f"The option temperature of supcon must be above 0, not {temperature}.")
    embeddings = normalize(model.embed(frames))
    self_mask = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    similarity = (embeddings @ embeddings.T).float() / temperature
    log_probabilities = similarity.masked_fill(self_mask, -1e9).log_softmax(dim=1)
    positive_mask = (labels[:, None] == labels) & ~self_mask
    frame_losses = -(log_probabilities * positive_mask).sum(dim=1) / positive_mask.sum(dim=1).clamp(
        min=1
    )
    contrastive_loss = frame_losses.sum() / positive_mask.any(dim=1).sum().clamp(min=1)
    return cross_entropy(model(frames), labels) + weight * contrastive_loss

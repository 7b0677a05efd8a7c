"""Contrastive pre-training without labels.

Chen et al., "A Simple Framework for Contrastive Learning of Visual Representations", 2020.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from amcbench import InputError
from amcbench_recipes.augmentations import repeat_random_window, rotate_phase

_HIDDEN_SIZE, _PROJECTION_SIZE = 128, 64


class SimCLR(nn.Module):
    """Trains the embedding to match two views of a frame. All sampling is on the frames' device."""

    def __init__(self, embedding_size: int, temperature: float = 0.2, crop: float = 0.5) -> None:
        """Each view repeats a random window, whose length is the fraction `crop` of the frame."""
        super().__init__()
        if temperature <= 0 or not 0 < crop <= 1:
            raise InputError(
                f"simclr needs temperature > 0 and 0 < crop <= 1, not {temperature} and {crop}."
            )
        self.temperature, self.crop = temperature, crop
        self.projection = nn.Sequential(
            nn.Linear(embedding_size, _HIDDEN_SIZE, bias=False),
            nn.BatchNorm1d(_HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(_HIDDEN_SIZE, _PROJECTION_SIZE),
        )

    def forward(self, model: Any, frames: Tensor) -> Tensor:
        views = rotate_phase(repeat_random_window(frames.repeat(2, 1, 1), self.crop))
        embeddings = model.embed(views)
        with torch.autocast(frames.device.type, enabled=False):
            return compute_nt_xent_loss(self.projection(embeddings), self.temperature)


def compute_nt_xent_loss(projections: Tensor, temperature: float) -> Tensor:
    """Compute SimCLR's loss. Row i of each half of `projections` is a view of frame i."""
    projections = normalize(projections)
    indices = torch.arange(len(projections), device=projections.device)
    similarity = (projections @ projections.T).masked_fill(indices[:, None] == indices, -torch.inf)
    return cross_entropy(similarity / temperature, indices.roll(len(indices) // 2))

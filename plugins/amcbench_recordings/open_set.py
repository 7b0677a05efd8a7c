"""Rejection of modulations that the bundled model was not trained on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from amcbench import commands
from amcbench_field import PRETRAINED
from amcbench_scenarios.open_set import compute_mahalanobis_distances, fit_gaussians

_ACCEPTED_FRACTION = 0.99


@dataclass(frozen=True)
class NoveltyDetector:
    """The `mahalanobis` score of the `open_set` scenario, on embeddings of unit length.

    Without that normalization, a very clean signal would be far from its own class.
    """

    means: Tensor
    whitening: Tensor
    """Scaled so that `_ACCEPTED_FRACTION` of the validation frames have a novelty under 1."""

    @classmethod
    def from_embeddings(cls, training: Tensor, labels: Tensor, validation: Tensor) -> Self:
        means, whitening = fit_gaussians(normalize(training), labels)
        distances = cls(means, whitening).compute_novelty(validation)
        return cls(means, whitening / distances.quantile(_ACCEPTED_FRACTION))

    def compute_novelty(self, embeddings: Tensor) -> Tensor:
        return compute_mahalanobis_distances(normalize(embeddings), self.means, self.whitening)


def save_detector(detector: NoveltyDetector, model: "commands.TrainedModel") -> None:
    tensors = {name: tensor.float().contiguous() for name, tensor in vars(detector).items()}
    tensors["temperature"] = torch.tensor(model.temperature, dtype=torch.float64)
    save_file(tensors, _get_path(model))


def load_detector(model: "commands.TrainedModel") -> NoveltyDetector | None:
    """Return the detector that was fitted to `model`, or None if it is not the bundled model."""
    if not (path := _get_path(model)).exists():
        return None
    tensors = load_file(path)
    # A user's repeat of the bundled run has its key, but other weights and so another temperature.
    if tensors.pop("temperature") != model.temperature:
        return None
    return NoveltyDetector(**{name: tensor.double() for name, tensor in tensors.items()})


def _get_path(model: "commands.TrainedModel") -> Path:
    return PRETRAINED / f"novelty-{model.record.key}.safetensors"

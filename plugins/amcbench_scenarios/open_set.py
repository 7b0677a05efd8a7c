"""Open-set recognition: how well a confidence separates known classes from unknown ones."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from amcbench import InputError, ScenarioContext, suggest_name

_MAX_FIT_FRAMES = 20_000
_CONFIDENCES = "softmax", "energy", "mahalanobis"
Array = NDArray[Any]


def score_open_set(
    model: Any, frames: Tensor, labels: Tensor, context: ScenarioContext, score: str = "softmax"
) -> dict[str, Any]:
    if score not in _CONFIDENCES:
        raise InputError(
            f"The option score cannot be '{score}'. {suggest_name(score, _CONFIDENCES)}"
        )
    unknown = context.load_frames("unknown")
    predict = _create_predictor(model, context, score)
    validation_confidences, _ = predict(context.load_frames("validation", _MAX_FIT_FRAMES).frames)
    threshold = float(np.quantile(validation_confidences, 0.05, method="lower"))
    known_confidences, predictions = predict(frames)
    unknown_confidences, _ = predict(unknown.frames)
    is_correct = predictions == labels.cpu().numpy()
    scores: dict[str, Any] = compute_scores(
        known_confidences, is_correct, unknown_confidences, threshold
    )
    if context.snr is not None and unknown.snr is not None:
        known_snr, unknown_snr = context.snr.cpu().numpy(), unknown.snr.cpu().numpy()
        for snr in np.intersect1d(known_snr, unknown_snr).tolist():
            mask, unknown_mask = known_snr == snr, unknown_snr == snr
            snr_scores = compute_scores(
                known_confidences[mask],
                is_correct[mask],
                unknown_confidences[unknown_mask],
                threshold,
            )
            for name, value in snr_scores.items():
                scores.setdefault(f"{name}_by_snr", {})[snr] = value
    return scores


def compute_scores(
    known: Array, is_correct: Array, unknown: Array, threshold: float
) -> dict[str, float]:
    """Score the confidences of `known` and `unknown` frames. `threshold` or more is accepted."""
    unknown = np.sort(unknown)
    # For each known frame, the fraction of unknown frames below it. A tie counts as half.
    ranks = np.searchsorted(unknown, known, "left") + np.searchsorted(unknown, known, "right")
    fractions = ranks / (2 * len(unknown))
    return {
        "auroc": float(fractions.mean()),
        "fpr95": float((unknown >= threshold).mean()),
        "oscr": float((fractions * is_correct).mean()),
    }


def _create_predictor(
    model: Any, context: ScenarioContext, score: str
) -> Callable[[Tensor], tuple[Array, Array]]:
    """Return a function from frames to their confidences and predicted classes."""
    if score == "mahalanobis":
        training = context.load_frames("training", _MAX_FIT_FRAMES)
        means, whitening = fit_gaussians(model.embed(training.frames), training.labels)

    def predict(frames: Tensor) -> tuple[Array, Array]:
        if score == "mahalanobis":
            logits, embeddings = (output.cpu() for output in model.logits_and_embeddings(frames))
            confidences = -compute_mahalanobis_distances(embeddings, means, whitening)
        else:
            logits = model(frames).cpu().double()
            ordered = logits.sort(dim=1, descending=True).values
            # The log-odds order frames as the top probability does, but never round to 1.
            log_odds = ordered[:, 0] - ordered[:, 1:].logsumexp(dim=1)
            confidences = log_odds if score == "softmax" else logits.logsumexp(dim=1)
        is_finite = logits.amax(dim=1).isfinite()
        return (
            confidences.where(is_finite, -math.inf).numpy(),
            logits.argmax(dim=1).where(is_finite, -1).numpy(),
        )

    return predict


def fit_gaussians(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the class means, and the matrix that whitens their shared covariance."""
    is_finite = embeddings.isfinite().all(dim=1)
    embeddings = embeddings[is_finite].cpu().double()
    classes, class_indices = labels[is_finite].cpu().unique(return_inverse=True)
    means = torch.stack(
        [embeddings[class_indices == index].mean(0) for index in range(len(classes))]
    )
    residuals = embeddings - means[class_indices]
    variances, directions = torch.linalg.eigh(residuals.T @ residuals / len(residuals))
    is_varying = variances > 1e-12 * variances.max()  # the rest is float32 rounding error
    return means, directions[:, is_varying] / variances[is_varying].sqrt()


def compute_mahalanobis_distances(embeddings: Tensor, means: Tensor, whitening: Tensor) -> Tensor:
    """Return each embedding's distance to the nearest class mean, from `fit_gaussians`."""
    return torch.cdist(embeddings.double() @ whitening, means @ whitening).amin(dim=1)

"""Temperature scaling: one divisor of the logits that makes confidence match accuracy."""

import math

import torch
from scipy.optimize import brentq
from torch import Tensor

_MAX_TEMPERATURE = 100.0


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the temperature that minimizes cross-entropy, or 1 if `logits` is not finite."""
    if not logits.isfinite().all():
        return 1.0
    logits = logits.double()
    # Laplace's rule: n frames without an error show an error rate of 1/(n + 2), not of 0.
    label_smoothing = 2 / (len(labels) + 2)
    target_logit = torch.lerp(
        logits.gather(1, labels[:, None]).mean(), logits.mean(), label_smoothing
    )

    def compute_residual(log_temperature: float) -> float:
        """Return the expected logit minus `target_logit`, which is 0 at the minimum of the loss."""
        probabilities = (logits / math.exp(log_temperature)).softmax(dim=1)
        return float((probabilities * logits).sum(dim=1).mean() - target_logit)

    log_bound = math.log(_MAX_TEMPERATURE)
    if compute_residual(-log_bound) <= 0 or compute_residual(log_bound) >= 0:
        return _MAX_TEMPERATURE if compute_residual(-log_bound) > 0 else 1 / _MAX_TEMPERATURE
    return math.exp(brentq(compute_residual, -log_bound, log_bound, xtol=1e-6))

"""Untargeted L2 attacks on raw frames, scaled by the perturbation-to-signal ratio (PSR)."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amcbench import InputError, format_error
from amcbench_scenarios.common import (
    compute_accuracy,
    compute_norms,
    compute_radii,
    sample_noise,
    scale_to_norms,
)

_BATCH_SIZE = 400
_NUM_PROBE_FRAMES = 16


def score_fgsm(
    model: Any, frames: Tensor, labels: Tensor, psr: float, seed: int = 0
) -> dict[str, float]:
    return score_pgd(model, frames, labels, psr, 1, seed)


def score_pgd(
    model: Any, frames: Tensor, labels: Tensor, psr: float, steps: int = 10, seed: int = 0
) -> dict[str, float]:
    if steps < 1:
        raise InputError(f"The option steps must be 1 or more, not {steps}.")
    require_gradients(model, frames[:: math.ceil(len(frames) / _NUM_PROBE_FRAMES)])
    noise = sample_noise(frames, psr, seed)
    adversarial = attack_frames(model, frames, labels, compute_radii(frames, psr), steps, noise)
    return {
        "accuracy": compute_accuracy(model, adversarial, labels),
        "noise_accuracy": compute_accuracy(model, frames + noise, labels),
    }


def attack_frames(
    model: Any, frames: Tensor, labels: Tensor, radii: Tensor, num_steps: int, noise: Tensor
) -> Tensor:
    """Return each frame's first misclassified iterate, or its last iterate.

    The first iterate is FGSM's. Later steps shrink, and follow the margin to the highest other
    logit, since cross-entropy misses the nearest boundary of an unconfident model. `noise` replaces
    a gradient that is zero or not finite, as that of a phase is at a zero sample.
    """
    adversarial, active = frames.clone(), torch.arange(len(frames), device=frames.device)
    for step in range(num_steps):
        reduce = torch.amax if step else torch.logsumexp
        batches = [
            _compute_gradients(model, adversarial[indices], labels[indices], reduce)
            for indices in active.split(_BATCH_SIZE)
        ]
        gradients, is_correct = (torch.cat(column) for column in zip(*batches, strict=True))
        active, gradients = active[is_correct], gradients[is_correct].nan_to_num(0, 0, 0)
        if not len(active):
            break
        gradients = gradients.where(compute_norms(gradients) > 0, noise[active])
        step_sizes = radii[active] * 2 * (1 - step / num_steps) ** 2
        perturbation = adversarial[active] - frames[active] + scale_to_norms(gradients, step_sizes)
        norms = compute_norms(perturbation).minimum(radii[active])
        adversarial[active] = frames[active] + scale_to_norms(perturbation, norms)
    return adversarial


def _compute_gradients(
    model: Any, frames: Tensor, labels: Tensor, reduce: Callable[..., Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the gradient of `reduce(other logits) - true logit`, and the correctness mask."""
    logits = model(frames.requires_grad_())
    # With logsumexp it has the direction of cross-entropy's gradient, but never underflows.
    other_logits = logits.scatter(1, labels[:, None], -math.inf)
    margins = reduce(other_logits, dim=1) - logits.gather(1, labels[:, None])[:, 0]
    (gradients,) = torch.autograd.grad(margins.sum(), frames)
    return gradients, (logits.argmax(dim=1) == labels) & logits.amax(dim=1).isfinite()


def require_gradients(model: Any, frames: Tensor) -> None:
    """Raise an error that names the first preprocessor, or the network, without a gradient."""
    # Jitter removes exact zeros, at which a differentiable stage may have no gradient.
    frames = model.scaling.apply(frames + sample_noise(frames, -60, 0))
    stages = [
        (f"preprocessor {spec.name}", model.preprocessors[: index + 1])
        for index, spec in enumerate(model.record.spec.preprocessors)
    ]
    for name, module in [*stages, ("network", model)]:
        inputs, reason = frames.clone().requires_grad_(), ""
        try:
            outputs = module(inputs.clone())
            if outputs.requires_grad:
                (gradients,) = torch.autograd.grad(outputs, inputs, torch.randn_like(outputs))
                if (compute_norms(gradients) > 0).float().mean() >= 0.5:  # False for NaN
                    continue
        except RuntimeError as error:
            reason = f" ({format_error(error)[:120]})"
        raise InputError(
            f"The model's {name} has no gradient{reason}, so a gradient attack cannot test it. "
            "Make it differentiable, or use --scenario awgn."
        )

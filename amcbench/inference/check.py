"""Fast checks that detect a model's defects before a long run."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from amcbench.inference.cost import count_cost
from amcbench.models.device_check import find_device_mismatch
from amcbench.models.pipeline import Pipeline, make_probe_frames, require_independent_frames
from amcbench.models.resolve import ConfiguredModel
from amcbench.models.user.adapter import has_ignored_outputs
from amcbench.models.user.errors import format_user_error
from amcbench.training.objective import Objective
from amcbench.utils.errors import ContractError, InputError

_OVERFIT_FRAMES = 8
_OVERFIT_STEPS = 300


@dataclass(frozen=True)
class Finding:
    check: str
    problem: str | None
    """The defect and its fix; None if the check passed."""
    note: str | None = None
    """An informational message from a check that passed."""


class _Note(str):
    """A check's message that is informational, not a failure."""


def check_model(
    configured: ConfiguredModel, num_classes: int, frame_length: int
) -> Iterator[Finding]:
    torch.manual_seed(0)
    try:
        pipeline = configured.build(frame_length, num_classes)
    except ContractError as error:
        yield Finding("output", str(error))
        return
    except InputError as error:
        raise InputError(f"{configured.label}: {error}") from error
    yield Finding(
        "output", None, f"Built as {pipeline.build_summary}." if pipeline.build_summary else None
    )
    model_checks = _ModelChecks(configured, pipeline, num_classes, frame_length)
    checks: dict[str, Callable[[], str | None]] = {
        "layout": lambda: configured.require_unambiguous_layout(pipeline, frame_length),
        "batch size 1": model_checks.check_batch_size_one,
        "zero frame": model_checks.check_zero_frame,
        "independent frames": lambda: require_independent_frames(pipeline, frame_length),
        "one device": model_checks.check_devices,
        "parameters used": model_checks.check_parameters_used,
        "operators counted": model_checks.check_operators_counted,
        "overfits one batch": model_checks.check_overfitting,
    }
    for name, check in checks.items():
        pipeline.eval()
        try:
            message = check()
        except (Exception, SystemExit) as error:
            message = format_user_error(error, "in this check")
        yield (
            Finding(name, None, str(message))
            if isinstance(message, _Note)
            else Finding(name, message)
        )


@dataclass
class _ModelChecks:
    configured: ConfiguredModel
    pipeline: Pipeline
    num_classes: int
    frame_length: int

    @torch.no_grad()
    def check_batch_size_one(self) -> str | None:
        hint = "Look for a squeeze() without a dimension, or statistics taken over the batch."
        try:
            shape = list(self.pipeline(make_probe_frames(1, self.frame_length)).shape)
        except (RuntimeError, ValueError, IndexError) as error:
            return format_user_error(error, "at batch size 1", hint)
        if shape != [1, self.num_classes]:
            return f"Batch size 1 gives the shape {shape}, not [1, {self.num_classes}]. {hint}"
        return None

    @torch.no_grad()
    def check_zero_frame(self) -> str | None:
        if self.pipeline(torch.zeros(2, 2, self.frame_length)).isfinite().all():
            return None
        return "An all-zero frame gives NaN or infinity. Add an epsilon to divisions and logs."

    def check_devices(self) -> str | None:
        problem, is_complete = find_device_mismatch(
            self.configured.build(self.frame_length, self.num_classes), self.frame_length
        )
        if problem or is_complete:
            return problem
        return _Note("Only part of the model could be checked without a GPU. That part passed.")

    def check_parameters_used(self) -> str | None:
        self._make_loss_function()()[0].backward()
        parameters = self.pipeline.named_parameters()
        unused = [
            name for name, tensor in parameters if tensor.requires_grad and tensor.grad is None
        ]
        if not unused:
            return None
        names = ", ".join(name.removeprefix("network.") for name in unused[:6])
        problem = f"Unused parameters are counted but never trained: {names}."
        if has_ignored_outputs(self.pipeline.network):
            return _Note(f"{problem} They may serve an output that is ignored.")
        return f"{problem} Call their layers in forward(), or remove them."

    def check_operators_counted(self) -> str | None:
        uncounted = count_cost(self.pipeline).uncounted
        if not uncounted:
            return None
        return _Note(
            f"The FLOP count excludes {', '.join(uncounted)}, and the leaderboard will say so."
        )

    def check_overfitting(self) -> str | None:
        compute_loss = self._make_loss_function()
        optimizer = torch.optim.Adam(self.pipeline.parameters(), lr=1e-3)
        num_correct = 0
        for step in range(_OVERFIT_STEPS):
            if step == _OVERFIT_STEPS // 3:
                optimizer.param_groups[0]["lr"] = 1e-2  # small models need a higher learning rate
            optimizer.zero_grad()
            loss, num_correct = compute_loss()
            if not loss.isfinite():
                return "The loss becomes NaN or infinite. Guard divisions, roots and logarithms."
            if num_correct == _OVERFIT_FRAMES:
                return None
            loss.backward()
            optimizer.step()
        return (
            f"The model cannot overfit one batch: {num_correct} of {_OVERFIT_FRAMES} frames are "
            f"correct after {_OVERFIT_STEPS} steps. Look for detach() or no_grad() in forward(), "
            "an activation after the last layer, or a layer that discards the input."
        )

    def _make_loss_function(self) -> Callable[[], tuple[Tensor, int]]:
        """Return a function that computes the loss and `num_correct` on one fixed batch.

        The batch holds noisy tones whose frequency and envelope depend on the label.
        """
        labels = torch.arange(_OVERFIT_FRAMES) % min(self.num_classes, 4)
        phase = (0.1 + 0.3 * labels[:, None]) * torch.arange(self.frame_length)
        envelope = 1 + labels[:, None] / 4 * torch.cos(phase / 3)
        tones = 0.006 * envelope[:, None] * torch.stack([phase.cos(), phase.sin()], dim=1)
        frames = tones + 0.1 * make_probe_frames(_OVERFIT_FRAMES, self.frame_length)
        pipeline, num_fixed = self.pipeline, self.pipeline.num_fixed_preprocessors
        with torch.no_grad():
            pipeline.standardise.fit([pipeline.preprocessors(frames.clone())])
            inputs = pipeline.preprocessors[:num_fixed](frames)
        trainable_front = nn.Sequential(
            pipeline.preprocessors[num_fixed:], pipeline.standardise
        ).train()
        objective = Objective(nn.Identity(), pipeline.network, self.configured.model).train()

        def compute_loss() -> tuple[Tensor, int]:
            loss, logits = objective(trainable_front(inputs.clone()), labels)
            return loss, int((logits.argmax(dim=1) == labels).sum())

        return compute_loss

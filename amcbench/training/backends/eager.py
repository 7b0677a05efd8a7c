"""The training step in eager PyTorch. Other backends replay this code."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from amcbench.data.loader import BatchLoader
from amcbench.devices import allow_tf32, get_supported_precision
from amcbench.models.state import Tensors, pack_value, unpack_value
from amcbench.plugin.recipe import Precision, Recipe
from amcbench.training.backends.cuda.deterministic import make_attention_deterministic
from amcbench.training.backends.overrides import OVERRIDE_NAMES, apply_overrides
from amcbench.training.objective import Objective, ValidationResult, apply_augmentations, validate
from amcbench.training.optimizers import Optimizers


class BackendConfig(NamedTuple):
    precision: Precision
    overrides: tuple[str, ...] = OVERRIDE_NAMES


PLAIN_FLOAT32 = BackendConfig("float32", ())


def forward_backward(
    objective: Objective, config: BackendConfig, inputs: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Replace every parameter's gradient. Return the mean loss and the logits."""
    objective.zero_grad()
    device = inputs.device
    # A CUDA graph would replay cached casts of stale weights.
    autocast = partial(torch.autocast, device.type, torch.bfloat16, cache_enabled=False)
    with allow_tf32(device, config.precision):
        with (
            autocast() if config.precision == "bfloat16" else nullcontext(),
            apply_overrides(device.type, config.overrides),
        ):
            loss, logits = objective(inputs, labels)
        if inputs.is_cuda:
            make_attention_deterministic(loss)
        objective.backward(loss)
    return loss.detach(), logits.detach()


class EagerBackend:
    max_steps = 1
    """The most steps to pass to one call of `train_steps`, so that the caller stays responsive."""
    launch: Future[None] | None = None
    """The last call's steps, if another thread enqueues them."""

    def __init__(
        self,
        objective: Objective,
        recipe: Recipe,
        config: BackendConfig,
        example: tuple[Tensor, Tensor],
        augmentations: Sequence[nn.Module] = (),
    ) -> None:
        """`example` is a full batch of inputs, after `objective.front`, and its labels."""
        self.objective, self.recipe, self.augmentations = objective, recipe, augmentations
        self.example, self.device = example, example[0].device
        self.optimizers = Optimizers(list(objective.parameters()), recipe)
        self.totals = torch.zeros(2, device=self.device)
        """The summed loss and the number of correct predictions, accumulated by each step."""
        self.set_config(config)

    def set_config(self, config: BackendConfig) -> None:
        self.config = config
        self.forward_backward: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
        self.forward_backward = partial(forward_backward, self.objective, config)

    def train_steps(
        self,
        batches: Iterable[tuple[Tensor, Tensor]],
        learning_rates: Iterable[float | Tensor],
        use_augmentations: bool = False,
    ) -> None:
        """Take one optimizer step per batch, without waiting for the device."""
        for (frames, labels), learning_rate in zip(batches, learning_rates, strict=True):
            if use_augmentations:
                frames = apply_augmentations(self.augmentations, frames)
            loss, logits = self.forward_backward(self.objective.front(frames), labels)
            with allow_tf32(self.device, self.config.precision):
                self.optimizers.step(learning_rate)
            self.totals += torch.stack([loss * len(labels), (logits.argmax(1) == labels).sum()])

    def validate(self, loader: BatchLoader) -> ValidationResult:
        return validate(self.objective, loader)

    @property
    def is_busy(self) -> bool:
        return bool(self.launch and not self.launch.done())

    def wait(self) -> None:
        """Block until all steps are enqueued. Call it before reading anything that they write."""
        if self.launch:
            self.launch.result()

    def cancel(self) -> None:
        """Discard the steps that are not yet enqueued."""

    def state_dict(self) -> Tensors:
        return self.optimizers.state_dict() | {"config": pack_value(tuple(self.config))}

    def load_state_dict(self, tensors: Tensors) -> None:
        """Load the optimizers and the config: a resumed run continues as it began."""
        self.optimizers.load_state_dict(tensors)
        if "config" in tensors:
            precision, overrides = unpack_value(tensors["config"])
        else:  # Releases before 0.3.0 saved two flags.
            has_overrides, is_bfloat16 = tensors["path"]
            precision = "bfloat16" if is_bfloat16 else "float32"
            overrides = OVERRIDE_NAMES if has_overrides else ()
        self.set_config(BackendConfig(get_supported_precision(self.device, precision), overrides))

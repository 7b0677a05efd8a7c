"""The training loss, and the passes that validate and predict without training."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from amcbench.data.loader import BatchLoader, split_into_batches
from amcbench.plugin.components import Model
from amcbench.training.classifier import Classifier, EmbeddingRecorder, record_embedding
from amcbench.training.no_dropout import NoDropout, find_dropout_layers
from amcbench.utils.array_types import IntArray
from amcbench.utils.errors import ContractError

EVALUATION_BATCH_SIZE = 400


class Objective(nn.Module):
    def __init__(
        self,
        front: nn.Module,
        network: nn.Module,
        model: Model,
        inner: Sequence[nn.Module] = (),
        augmentations: Sequence[nn.Module] = (),
        method: nn.Module | None = None,
        label_smoothing: float = 0.0,
        dropout: bool = True,
        is_pretraining: bool = False,
    ) -> None:
        super().__init__()
        self.front = front
        """The preprocessors and standardization that run outside autocast and the overrides."""
        self.inner = nn.Sequential(*inner)
        """The other preprocessors: from the first trainable one, or all if there is a method."""
        self.network = network
        self.augmentations = nn.Sequential(*augmentations)
        """The augmentations among the row's methods. They take raw frames, so `front` is empty."""
        self.method = method
        self.extra_loss = model.extra_loss
        self.cross_entropy_weight = model.cross_entropy_weight
        self.label_smoothing = label_smoothing
        self.no_dropout = None if dropout else NoDropout()
        self.is_pretraining = is_pretraining
        """Whether `method` uses no labels. They must then not affect the weights in any way."""
        self.is_frozen = False

    def freeze_except(self, trainable: Iterable[nn.Parameter]) -> None:
        """Train only the model's parameters `trainable`, with all other layers in eval mode.

        No backward pass then reaches the earlier layers: cuDNN's RNNs have none in eval mode.
        """
        self.is_frozen, trained = True, set(trainable)
        for module in self.front, self.inner, self.network:
            for parameter in set(module.parameters()) - trained:
                parameter.requires_grad_(False)

    def set_frozen_modes(self, mode: bool) -> None:
        """If frozen, give `mode` to the trained leaf modules, and eval mode to all others."""
        for root in (self.front, self.inner, self.network) if self.is_frozen else ():
            for module in root.eval().modules():
                is_trained = {parameter.requires_grad for parameter in module.parameters(False)}
                if is_trained == {True} and not any(module.children()):
                    module.train(mode)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for stage in self.front, *self.inner:
            if not any(parameter.requires_grad for parameter in stage.parameters()):
                stage.eval()
        self.set_frozen_modes(mode)
        for module in (self.inner, self.network) if self.no_dropout else ():
            for layer in find_dropout_layers(module):
                layer.eval()
        return self

    def forward(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean loss and the logits. `inputs` is the output of `front`."""
        if self.training and self.augmentations:
            with torch.autocast(inputs.device.type, enabled=False):
                inputs = apply_augmentations(self.augmentations, inputs)
        if self.training and self.method:
            loss, logits, auxiliary_loss = _MethodModel(self).apply_method(
                self.method, inputs, labels
            )
        else:
            logits, auxiliary_loss = self.classify(inputs)
            smoothing = self.label_smoothing * self.training
            loss = functional.cross_entropy(logits.float(), labels, label_smoothing=smoothing)
        loss = self.cross_entropy_weight * loss
        return loss if auxiliary_loss is None else loss + auxiliary_loss, logits

    def evaluate(self, frames: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return self(self.front(frames), labels)

    def classify(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits and the model's auxiliary loss, if it has one."""
        with self.no_dropout if self.no_dropout and self.training else nullcontext():
            if self.inner:
                with torch.autocast(inputs.device.type, enabled=False):
                    inputs = self.inner(inputs)
            if self.extra_loss:
                return self.extra_loss(self.network, inputs)
            return self.network(inputs), None

    def backward(self, loss: Tensor) -> None:
        """Backpropagate, with dropout still disabled for activations that are recomputed."""
        if self.no_dropout and self.no_dropout.has_intercepted:
            with self.no_dropout:  # a call with the tensor itself would leave the mode first
                torch.autograd.backward(get_gradient_edge(loss), torch.ones_like(loss))
        else:
            loss.backward()


def apply_augmentations(augmentations: Iterable[nn.Module], frames: Tensor) -> Tensor:
    for augmentation in augmentations:
        shape, frames = frames.shape, augmentation(frames)
        if not isinstance(frames, Tensor) or frames.shape != shape:
            raise ContractError(
                f"An augmentation must return frames of the shape that it is given, {list(shape)}."
            )
    return frames


class _MethodModel(Classifier):
    """The `model` argument of a training method, for one batch."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.front, self.network = objective.inner, objective.network
        self._classify, self._set_frozen_modes = objective.classify, objective.set_frozen_modes
        self._passes: list[tuple[Tensor, Tensor | None]] = []
        self._cached_pass: tuple[object, bool, Tensor, Tensor, EmbeddingRecorder] | None = None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self._set_frozen_modes(mode)
        return self

    def forward(self, frames: Tensor) -> Tensor:
        return self._run_forward(frames, embedding=False)[0]

    def logits_and_embeddings(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        logits, recorder = self._run_forward(frames, embedding=True)
        return logits, recorder.get_embedding(logits)

    def _run_forward(self, frames: Tensor, embedding: bool) -> tuple[Tensor, EmbeddingRecorder]:
        """Run the model. `model(x)` and an adjacent `model.embed(x)` share one forward pass."""
        call = id(frames), frames._version, torch.is_grad_enabled(), self.network.training
        cached_pass, self._cached_pass = self._cached_pass, None
        if cached_pass and cached_pass[:2] == (call, not embedding):
            return cached_pass[3:]
        with record_embedding(self.network) as recorder:
            logits, auxiliary_loss = self._classify(frames.clone())
        self._passes.append((logits.detach(), auxiliary_loss))
        self._cached_pass = call, embedding, frames, logits.float(), recorder
        return self._cached_pass[3:]

    def apply_method(
        self, method: nn.Module, frames: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the method's loss, its first pass's logits and its last pass's auxiliary loss."""
        try:
            loss = method(self, frames, labels)
        except (AttributeError, TypeError) as error:
            if self._passes or type(self).__name__ not in str(error):
                raise
            raise ContractError(
                "A method must take (model, frames, labels), but this one uses its first argument "
                "as a tensor. Begin it with logits = model(frames)."
            ) from error
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and self._passes):
            raise ContractError(
                "A method of (model, frames, labels) must call the model and return the loss, as "
                "a tensor of one number. An augmentation takes (frames) alone."
            )
        logits = self._passes[0][0]
        rows = torch.arange(len(labels), device=labels.device) % len(logits)
        return loss.reshape(()), logits[rows], self._passes[-1][1]


@dataclass(frozen=True)
class ValidationResult:
    cross_entropy: float | None
    selection_loss: float | None
    accuracy: float
    predicted: IntArray
    logits: Tensor


def none_if_not_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def has_non_finite_logits(logits: Tensor) -> Tensor:
    """Flag the frames whose largest logit is not finite. Minus infinity only excludes a class."""
    return ~logits.amax(dim=1).isfinite()


def predict_classes(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each frame's predicted class. Non-finite logits yield the class after the label."""
    return torch.where(
        has_non_finite_logits(logits), (labels + 1) % logits.shape[1], logits.argmax(dim=1)
    )


@torch.no_grad()
def validate(
    objective: Objective,
    loader: BatchLoader,
    evaluate: Callable[..., tuple[Tensor, Tensor]] | None = None,
) -> ValidationResult:
    """Score `loader` in eval mode. `evaluate` replaces `objective.evaluate`."""
    objective.eval()
    losses, outputs = [], []
    for frames, labels in zip(
        loader.iter_batches(EVALUATION_BATCH_SIZE),
        split_into_batches(loader.labels, EVALUATION_BATCH_SIZE),
        strict=True,
    ):
        loss, logits = (evaluate or objective.evaluate)(frames, labels)
        losses.append(loss * len(labels))
        outputs.append(logits)
    logits, labels = torch.cat(outputs).cpu(), loader.labels.cpu()
    predicted = predict_classes(logits, labels)
    return ValidationResult(
        cross_entropy=none_if_not_finite(functional.cross_entropy(logits.double(), labels).item()),
        selection_loss=none_if_not_finite(
            torch.stack(losses).cpu().double().sum().item() / len(loader)
        ),
        accuracy=int((predicted == labels).sum()) / len(loader),
        predicted=predicted.numpy(),
        logits=logits,
    )


@torch.no_grad()
def predict_logits(pipeline: nn.Module, loader: BatchLoader) -> Tensor:
    pipeline.eval()
    return torch.cat(
        [pipeline(frames) for frames in loader.iter_batches(EVALUATION_BATCH_SIZE)]
    ).cpu()

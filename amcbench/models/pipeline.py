"""The module that chains preprocessors and a network, and its frame independence check."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from amcbench.utils.errors import ContractError


class Standardise(nn.Module):
    """Centers and scales each channel. It is the identity until `fit` is called."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        per_channel = (shape[0],) + (1,) * (len(shape) - 1)
        self.register_buffer("mean", torch.zeros(per_channel))
        self.register_buffer("deviation", torch.ones(per_channel))

    def fit(self, batches: Iterable[Tensor]) -> None:
        counts, moments = [], []
        for batch in batches:
            channels = batch.transpose(0, 1).flatten(1)
            counts.append(channels.shape[1])
            batch_mean = channels.mean(dim=1, keepdim=True)
            moments.append(
                torch.stack([(channels - batch_mean).square().mean(dim=1), batch_mean[:, 0]])
            )
        weights = torch.tensor(counts, dtype=torch.float64) / sum(counts)
        variances, means = torch.stack(moments).cpu().double().unbind(1)
        mean = weights @ means
        deviation = (weights @ (variances + (means - mean) ** 2)).sqrt()
        is_varying = deviation > 1e-6 * mean.abs()
        self.mean.copy_(mean.view_as(self.mean))
        self.deviation.copy_(deviation.where(is_varying, 1.0).view_as(self.mean))

    def forward(self, inputs: Tensor) -> Tensor:
        return (inputs - self.mean) / self.deviation


class Pipeline(nn.Module):
    def __init__(
        self,
        preprocessors: Sequence[nn.Module],
        shape: tuple[int, ...],
        network: nn.Module,
        build_summary: str = "",
        preprocessor_shapes: Sequence[tuple[int, ...]] = (),
    ) -> None:
        """Chain the modules. `preprocessor_shapes` holds each preprocessor's input shape."""
        super().__init__()
        self.build_summary = build_summary
        """How a user's class or function was called, and how its input and output are adapted."""
        self.shape = shape
        """The network's input shape, without the batch axis."""
        self.preprocessors = nn.Sequential(*preprocessors)
        self.standardise = Standardise(shape)
        self.network = network
        self._preprocessor_shapes = preprocessor_shapes

    @property
    def num_fixed_preprocessors(self) -> int:
        """The number of leading preprocessors without trainable parameters."""
        return [*map(_is_trainable, self.preprocessors), True].index(True)

    def get_counted_modules(self) -> list[tuple[nn.Module, tuple[int, ...]]]:
        """Return the preprocessors with parameters and the network, each with its input shape."""
        stages = [
            (module, self._preprocessor_shapes[index])
            for index, module in enumerate(self.preprocessors)
            if list(module.parameters())
        ]
        return [*stages, (self.network, self.shape)]

    def preprocess_frames(self, frames: Tensor) -> Tensor:
        return self.standardise(self.preprocessors(frames))

    def forward(self, frames: Tensor) -> Tensor:
        return self.network(self.preprocess_frames(frames))


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def make_probe_frames(num_frames: int, frame_length: int) -> Tensor:
    """Return deterministic noise at RadioML's scale, without using the global RNG."""
    return 0.006 * torch.randn(
        num_frames, 2, frame_length, generator=torch.Generator().manual_seed(0)
    )


@torch.no_grad()
def require_independent_frames(pipeline: Pipeline, frame_length: int) -> None:
    frames = make_probe_frames(4, frame_length)
    logits = pipeline(frames.clone())

    def is_close(actual: Tensor, expected: Tensor) -> bool:
        return torch.allclose(actual, expected, rtol=1e-4, atol=1e-6, equal_nan=True)

    if not is_close(pipeline(frames.clone()), logits):
        raise ContractError(
            "The same frames give different logits in eval mode. Pass training=self.training "
            "to functional dropout, and keep no state between calls."
        )
    for index in 0, 3:
        perturbed = 1 + 100 * frames.flip(2)
        perturbed[index] = frames[index]
        if not is_close(pipeline(perturbed)[index], logits[index]):
            raise ContractError(
                "Frames affect one another in eval mode, which leaks between test frames. Take no "
                "statistics over dimension 0, and set batch_first=True on recurrent and attention "
                "layers."
            )

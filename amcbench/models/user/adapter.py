"""Convert a network's input to the layout that it expects, and extract its logits."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from amcbench.models.user.keras_network import KerasNetwork
from amcbench.utils.errors import ContractError, InputError
from amcbench.utils.options import parse_list

DEFAULT_LAYOUT = "N2L"
"""Batch, channels, samples. `2` denotes the channel axis, whatever its size."""
COMMON_LAYOUTS = ("N12L", "NL2", "N2L1")
RARE_LAYOUTS = ("N21L", "N1L2", "NL21")
LAYOUTS = (DEFAULT_LAYOUT, *COMMON_LAYOUTS, *RARE_LAYOUTS)
_MIN_PROBABILITY = 1e-30


def apply_layout(inputs: Tensor, layout: str) -> Tensor:
    if layout.index("L") < layout.index("2"):
        inputs = inputs.transpose(1, 2).contiguous()
    return inputs.unsqueeze(layout.index("1")) if "1" in layout else inputs


def format_layout(layout: str) -> str:
    return f"[{', '.join(layout)}]"


@dataclass(frozen=True)
class AdapterOptions:
    """The options that every user's class or function accepts in addition to its parameters."""

    layout: str | None = None
    logits: str | int | None = None
    penalty: str | float | None = None

    def __post_init__(self) -> None:
        if self.layout not in (None, *LAYOUTS):
            raise InputError(f"layout={self.layout} is unknown. Choose from: {', '.join(LAYOUTS)}.")
        if not all(isinstance(weight, int | float) for weight in self.penalty_weights):
            raise InputError(f"penalty takes a weight or a list of weights, not '{self.penalty}'.")

    @property
    def penalty_weights(self) -> list[Any]:
        return [] if self.penalty is None else parse_list(self.penalty) or [self.penalty]


@dataclass(frozen=True)
class OutputSpec:
    """The paths, such as `1.0`, of the logits and penalties in a network's output."""

    logits_path: str = ""
    is_softmax: bool = False
    penalties: tuple[tuple[str, float], ...] = ()
    ignored_paths: tuple[str, ...] = ()
    unused_penalty_paths: tuple[str, ...] = ()
    has_singleton_axes: bool = False

    def __call__(self, output: Any) -> tuple[Tensor, list[Tensor]]:
        tensors = dict(_iter_tensors(output))
        logits = (
            tensors[self.logits_path].flatten(1)
            if self.has_singleton_axes
            else tensors[self.logits_path]
        )
        if self.is_softmax:
            logits = logits.float().clamp_min(_MIN_PROBABILITY).log()
        return logits, [weight * tensors[path].sum() for path, weight in self.penalties]

    def iter_notes(self) -> Iterator[str]:
        if self.logits_path:
            yield f"logits from output {self.logits_path}"
        if self.is_softmax:
            yield "its final softmax is undone"
        if self.penalties:
            terms = (f"{weight:g} × output {path}" for path, weight in self.penalties)
            yield f"added to the loss: {' + '.join(terms)}"
        if self.ignored_paths:
            yield f"ignored: output {', '.join(self.ignored_paths)}"
        if self.unused_penalty_paths:
            yield (
                f"to add output {', '.join(self.unused_penalty_paths)} to the loss, set :penalty=1"
            )


def _iter_tensors(output: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    if isinstance(output, Tensor):
        yield ".".join(path), output
        return
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    elif isinstance(output, list | tuple):
        output = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    for key, value in output.items() if isinstance(output, Mapping) else ():
        yield from _iter_tensors(value, (*path, str(key)))


def find_output_path(logits: Tensor, output: Any) -> str | None:
    return next(
        (path for path, tensor in _iter_tensors(output) if torch.equal(tensor, logits)), None
    )


def infer_output_spec(
    output: Any, num_frames: int, num_classes: int, options: AdapterOptions
) -> OutputSpec:
    tensors = dict(_iter_tensors(output))
    candidates = {
        path: tensor.flatten(1)
        for path, tensor in tensors.items()
        if tensor.is_floating_point() and tensor.squeeze().shape == (num_frames, num_classes)
        if len(tensor) == num_frames
    }
    if options.logits is not None and not isinstance(output, Tensor):
        candidates = {
            path: tensor for path, tensor in candidates.items() if path == str(options.logits)
        }
    if not candidates:
        shapes = (f"{path}{path and ': '}{list(tensor.shape)}" for path, tensor in tensors.items())
        actual = f"shape is {', '.join(shapes)}" if tensors else f"is a {type(output).__name__}"
        requirement = "Return" if options.logits is None else f"Output {options.logits} must hold"
        raise ContractError(
            f"The model's output {actual} for {num_frames} frames and {num_classes} classes. "
            f"{requirement} one logit for each class: {[num_frames, num_classes]}. An argument "
            "named num_classes receives the number."
        )
    logits_path = _select_logits_path(candidates)
    scalar_paths = [
        path
        for path, tensor in tensors.items()
        if tensor.numel() == 1 and tensor.is_floating_point()
    ]
    weights = options.penalty_weights * (
        len(scalar_paths) if len(options.penalty_weights) == 1 else 1
    )
    penalties = tuple(zip(scalar_paths, weights, strict=False))
    if weights and scalar_paths and len(weights) != len(scalar_paths):
        raise InputError(
            f"penalty={options.penalty} has {len(weights)} weights. Give one weight, or one for "
            f"each of output {', '.join(scalar_paths)}."
        )
    return OutputSpec(
        logits_path,
        _are_probabilities(candidates[logits_path]),
        penalties,
        tuple(path for path in tensors if path != logits_path and path not in dict(penalties)),
        () if weights else tuple(scalar_paths),
        tensors[logits_path].dim() > 2,
    )


def _are_probabilities(values: Tensor) -> bool:
    return bool((values >= 0).all() and (values.sum(dim=1) - 1).abs().max() <= 1e-5)


def _select_logits_path(candidates: Mapping[str, Tensor]) -> str:
    """Return the path of the logits. Candidates must be equal after softmax, or one named so."""
    paths = sorted(candidates, key=lambda path: _are_probabilities(candidates[path]))
    if named_paths := [path for path in paths if path.lower() in ("logits", "logit")]:
        return named_paths[0]
    first, *others = (
        tensor if _are_probabilities(tensor) else tensor.softmax(dim=1)
        for tensor in map(candidates.get, paths)
        if tensor is not None
    )
    if not all(torch.allclose(other, first, rtol=0, atol=1e-7) for other in others):
        raise InputError(
            f"Output {' and output '.join(candidates)} could each be the logits. Choose one by "
            f"adding {' or '.join(f':logits={path}' for path in candidates)} to the model's name."
        )
    return paths[0]


class Adapter:
    """Replaces a network's `forward`, so that its class and `state_dict` keys are unchanged."""

    def __init__(self, network: nn.Module, layout: str, output_specs: Sequence[OutputSpec]) -> None:
        """Wrap `network`. `output_specs` holds the spec for eval mode, then for training mode."""
        self.network, self.layout, self.output_specs = network, layout, output_specs
        self.original_forward = network.forward

    def forward(self, inputs: Tensor) -> Tensor:
        return self.forward_with_penalties(inputs)[0]

    def forward_with_penalties(self, inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.output_specs[self.network.training](
            self.original_forward(apply_layout(inputs, self.layout))
        )


def install_adapter(network: nn.Module, layout: str, output_specs: Sequence[OutputSpec]) -> None:
    if layout != DEFAULT_LAYOUT or any(spec != OutputSpec() for spec in output_specs):
        vars(network)["forward"] = Adapter(network, layout, output_specs).forward


def get_layout(network: nn.Module) -> str:
    adapter = getattr(network.forward, "__self__", None)
    return adapter.layout if isinstance(adapter, Adapter) else DEFAULT_LAYOUT


def has_ignored_outputs(network: nn.Module) -> bool:
    adapter = getattr(network.forward, "__self__", None)
    return isinstance(adapter, Adapter) and any(spec.ignored_paths for spec in adapter.output_specs)


def forward_with_extra_loss(network: nn.Module, inputs: Tensor) -> tuple[Tensor, Any]:
    """Return the logits, and the sum of the penalties and Keras losses (None without any)."""
    adapter = getattr(network.forward, "__self__", None)
    if isinstance(adapter, Adapter) and adapter.output_specs[network.training].penalties:
        logits, losses = adapter.forward_with_penalties(inputs)
    else:
        logits, losses = network(inputs), []
    for module in network.modules():
        losses += module.losses if isinstance(module, KerasNetwork) else []
    return logits, sum(loss.float().sum() for loss in losses) if losses else None

"""Search for the constructor call and input layout with which a network returns logits."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from amcbench.models.user.adapter import (
    DEFAULT_LAYOUT,
    LAYOUTS,
    RARE_LAYOUTS,
    AdapterOptions,
    OutputSpec,
    apply_layout,
    find_output_path,
    format_layout,
    infer_output_spec,
    install_adapter,
)
from amcbench.models.user.arguments import ConstructorCall
from amcbench.models.user.errors import get_source_location, prefix_location, wrap_user_errors
from amcbench.models.user.importing import use_fixed_seed
from amcbench.models.user.keras_network import KerasNetwork, wrap_keras
from amcbench.utils.errors import ContractError, InputError
from amcbench.utils.signatures import get_named_parameters

CallGenerator = Callable[[tuple[int, ...]], Iterable[ConstructorCall]]
"""Maps an input shape to the candidate constructor calls. The first keeps every default."""
_CONVOLUTIONS = torch.conv1d, torch.conv2d
_RECURRENT_FUNCTIONS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu
LAYER_FUNCTIONS = *_CONVOLUTIONS, *_RECURRENT_FUNCTIONS, functional.linear
_MAX_INPUT_ROWS = 16


class _LayerCounter(TorchFunctionMode):
    """Counts the layers that run, and detects whether the first one treats channels as time."""

    def __init__(self) -> None:
        self.num_layers, self.is_transposed = 0, False
        self.is_unbatched = False
        """Whether a convolution took the batch axis for its channels."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _CONVOLUTIONS and len(args) > 1 and args[0].dim() < args[1].dim():
            self.is_unbatched = True
        result = func(*args, **kwargs or {})
        if not self.num_layers and func in _CONVOLUTIONS and len(args) > 1:
            kernel = args[1].shape[2:]
            sizes = args[0].shape[-len(kernel) :]
            time_kernel_size = kernel[sizes.index(max(sizes))]
            self.is_transposed = time_kernel_size < max(kernel) or max(sizes) < args[1].shape[1]
        elif not self.num_layers and func in _RECURRENT_FUNCTIONS:
            self.is_transposed = (
                max(args[0].shape[:-1]) < args[0].shape[-1] and args[0].shape[1] < 5
            )
        self.num_layers += func in LAYER_FUNCTIONS
        return result


@dataclass
class LayoutCandidate:
    network: nn.Module
    layout: str
    call: str
    output_spec: OutputSpec
    keeps_defaults: bool
    is_transposed: bool
    """The first layer slides over the channels instead of time, which is rarely intended."""

    @property
    def priority(self) -> tuple[bool, ...]:
        return (
            not self.keeps_defaults,
            self.is_transposed,
            self.layout in RARE_LAYOUTS,
            self.layout != DEFAULT_LAYOUT,
        )

    @property
    def is_conclusive(self) -> bool:
        """Whether the search can stop. Keras is channels-last, so it must match on every count."""
        if isinstance(self.network, KerasNetwork):
            return not any(self.priority)
        return self.keeps_defaults or not self.is_transposed


@torch.no_grad()
def build_adapted_network(
    generate_calls: CallGenerator,
    inputs: Tensor,
    num_classes: int,
    options: AdapterOptions,
    is_versioned: bool = False,
) -> tuple[nn.Module, str]:
    """Return a network from `inputs` to logits, in eval mode, and a summary of its adaptation.

    With `is_versioned`, the output is assumed to have the same structure in training mode.
    """
    search = _LayoutSearch(generate_calls, inputs, num_classes, options)
    candidate = search.find_best_candidate()
    training_spec = (
        None
        if is_versioned
        else _infer_training_output_spec(candidate, inputs, num_classes, options)
    )
    output_specs = candidate.output_spec, training_spec or candidate.output_spec
    if options.penalty_weights and not output_specs[1].penalties:
        raise InputError(
            f"penalty={options.penalty} requires a scalar tensor in the output of "
            f"{type(candidate.network).__name__}.forward(), which has none. Remove :penalty."
        )
    install_adapter(candidate.network, candidate.layout, output_specs)
    return candidate.network, "; ".join(
        filter(None, [candidate.call, *_iter_notes(candidate, output_specs[1])])
    )


def _iter_notes(candidate: LayoutCandidate, training_spec: OutputSpec) -> Iterator[str]:
    if candidate.layout != DEFAULT_LAYOUT:
        yield f"input as {format_layout(candidate.layout)}"
    if isinstance(candidate.network, KerasNetwork) and len(candidate.network.input_shapes) > 1:
        yield "its inputs get the frame or, in turn, its rows"
    yield from (eval_notes := list(candidate.output_spec.iter_notes()))
    yield from (
        f"in training, {note}" for note in training_spec.iter_notes() if note not in eval_notes
    )


def _infer_training_output_spec(
    candidate: LayoutCandidate, inputs: Tensor, num_classes: int, options: AdapterOptions
) -> OutputSpec | None:
    """Infer the training-mode output spec, or return None if the forward pass fails.

    It runs on a copy, to preserve the running statistics. Training reports any failure.
    """
    if any(isinstance(module, KerasNetwork) for module in candidate.network.modules()):
        return None
    try:
        with use_fixed_seed():
            network_inputs, network_copy = (
                apply_layout(inputs, candidate.layout),
                copy.deepcopy(candidate.network),
            )
            eval_logits, _ = candidate.output_spec(network_copy(network_inputs.clone()))
            network_copy.training = True  # root only, so that the submodules stay in eval mode
            root_training_output = network_copy(network_inputs.clone())
            output = network_copy.train()(network_inputs.clone())
    except (Exception, SystemExit):
        return None
    # With several heads in training mode, select the one that matches the eval-mode logits.
    if options.logits is None and (path := find_output_path(eval_logits, root_training_output)):
        with suppress(ContractError):
            return infer_output_spec(
                output, len(inputs), num_classes, replace(options, logits=path)
            )
    return infer_output_spec(output, len(inputs), num_classes, options)


class _LayoutSearch:
    def __init__(
        self,
        generate_calls: CallGenerator,
        inputs: Tensor,
        num_classes: int,
        options: AdapterOptions,
    ) -> None:
        self.generate_calls, self.inputs, self.num_classes, self.options = (
            generate_calls,
            inputs,
            num_classes,
            options,
        )
        self.rng_state = torch.get_rng_state()
        self.failures: list[tuple[tuple[int, int], ContractError]] = []
        """Each error with (stage, num_layers). Stages: 0 constructor, 1 forward, 2 output."""

    def find_best_candidate(self) -> LayoutCandidate:
        first = self._try_layout(self.options.layout or DEFAULT_LAYOUT)
        if first and first.is_conclusive:
            return first
        can_search = self.options.layout is None and self.inputs.dim() == 3
        candidates = [
            candidate
            for candidate in (first, *map(self._try_layout, LAYOUTS[1:] * can_search))
            if candidate
        ]
        if not candidates:
            raise max(self.failures, key=lambda failure: failure[0])[1]
        best_priority = min(candidate.priority for candidate in candidates)
        best, *ties = (candidate for candidate in candidates if candidate.priority == best_priority)
        if ties:
            layouts = [candidate.layout for candidate in (best, *ties)]
            raise InputError(
                f"The model accepts input as {' and as '.join(map(format_layout, layouts))}. Add "
                f"{' or '.join(f':layout={layout}' for layout in layouts)} to its name."
            )
        return best

    def _try_layout(self, layout: str) -> LayoutCandidate | None:
        inputs, insert_index = apply_layout(self.inputs, layout), len(self.failures)
        for call_index, call in enumerate(self.generate_calls(tuple(inputs.shape[1:]))):
            counter, stage = _LayerCounter(), 0
            try:
                network = self._construct_network(call)
                stage += 1
                output = self._run_forward(network, inputs, counter)
                stage += 1
                output_spec = self._inspect_output(network, output)
            except ContractError as error:
                # On a tie in (stage, num_layers), report the call with the most inferred arguments.
                self.failures.insert(insert_index, ((stage, counter.num_layers), error))
                continue
            is_transposed = counter.is_transposed
            if isinstance(network, KerasNetwork):
                is_transposed |= network.has_transposed_input(*self.inputs.shape[-2:])
            return LayoutCandidate(
                network, layout, call[1], output_spec, not call_index, is_transposed
            )
        return None

    def _construct_network(self, call: ConstructorCall) -> nn.Module:
        construct, call_text = call
        torch.set_rng_state(self.rng_state)
        with wrap_user_errors(f"to build{call_text and ' as '}{call_text}"):
            network = wrap_keras(construct())
        if not isinstance(network, nn.Module):
            raise ContractError(
                f"The builder returns a {type(network).__name__}. Return a torch nn.Module or a "
                "Keras model."
            )
        return network.eval()

    def _run_forward(self, network: nn.Module, inputs: Tensor, counter: _LayerCounter) -> Any:
        if len(required := _get_required_parameters(network)) > 1:
            raise ContractError(
                prefix_location(
                    get_source_location(network.forward),
                    f"forward() needs {', '.join(required[1:])} as well, but a model receives only "
                    f"frames. Compute that from {required[0]} in forward(), or give it a default.",
                )
            )
        try:
            with counter:
                return network(inputs.clone())
        except (Exception, SystemExit):
            hint = self._get_forward_hint(network, counter)
            with wrap_user_errors(f"on input of shape {list(inputs.shape)}", hint):
                raise

    def _get_forward_hint(self, network: nn.Module, counter: _LayerCounter) -> str:
        num_rows, length = self.inputs.shape[1], self.inputs.shape[-1]
        input_sizes = (
            getattr(module, "in_channels", None) or getattr(module, "input_size", None)
            for module in network.modules()
            if isinstance(module, nn.Conv1d | nn.Conv2d | nn.RNNBase | nn.Linear)
        )
        expected_rows = next(input_sizes, None) or 1
        fails_at_input = not counter.num_layers or counter.is_unbatched
        if fails_at_input and 1 < expected_rows < _MAX_INPUT_ROWS and expected_rows != num_rows:
            return (
                f"Its first layer takes {expected_rows} channels, and its input has {num_rows}: "
                "add a preprocessor that computes them, with --preprocess FILE.py:NAME."
            )
        return (
            f"Frames have {length} samples: size its layers for that, or reshape in forward(). "
            "An argument named seq_len receives the number."
        )

    def _inspect_output(self, network: nn.Module, output: Any) -> OutputSpec:
        try:
            return infer_output_spec(output, len(self.inputs), self.num_classes, self.options)
        except ContractError as error:
            raise ContractError(
                prefix_location(get_source_location(network.forward), str(error))
            ) from None


def _get_required_parameters(network: nn.Module) -> list[str]:
    with suppress(ValueError, TypeError):  # compiled code may have no signature
        parameters = get_named_parameters(network.forward)
        return [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    return []

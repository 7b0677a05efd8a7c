"""Wrap a Keras 3 model on the torch backend, so that it trains as it does in Keras."""

import os
import re
import sys
from typing import Any, Self

import torch
from torch import Tensor, nn

from amcbench.utils.errors import ContractError

_SEQUENCE_LAYER_PATTERN = re.compile("Conv1D|LSTM|GRU|RNN|Bidirectional")
_STATISTIC_PATTERN = re.compile("(moving_)?(mean|variance)|count|total|seed_generator_state")


def prefer_torch_backend() -> None:
    """Set KERAS_BACKEND=torch, unless Keras is imported and its backend is already fixed."""
    if "keras" not in sys.modules:
        os.environ["KERAS_BACKEND"] = "torch"


def is_keras(value: object) -> bool:
    keras = sys.modules.get("keras")
    return keras is not None and isinstance(value, keras.layers.Layer)


class KerasNetwork(nn.Module):
    """Adds what a Keras module lacks: support for `train()`, and stable `state_dict` keys."""

    model: Any

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise ContractError(
                "The Keras model does not use the torch backend. Install Keras 3, and set "
                "KERAS_BACKEND=torch before it is imported."
            )
        vars(self)["model"] = model  # not as a submodule
        self.variables = nn.ParameterDict()
        self._register_variables()

    def _register_variables(self) -> None:
        """Register the weights, running statistics and seed generator states as parameters."""
        for index, variable in enumerate(self.model.variables):
            self.variables[f"{index}_{variable.name}".replace(".", "_")] = variable.value
        self._constrained = [weight for weight in self.model.trainable_weights if weight.constraint]
        self.cpu()  # Keras builds on a GPU if it finds one

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Register the variables again, since Keras copies a model into new tensors."""
        super().__setstate__(state)
        device = next(self.parameters(), torch.empty(0)).device
        self._register_variables()
        self.to(device)

    @property
    def losses(self) -> list[Tensor]:
        """The regularizer losses, and those from `add_loss` in the last forward pass."""
        with self._use_device_of(next(self.parameters(), torch.empty(0))):
            return list(self.model.losses)

    def get_statistics(self) -> list[Tensor]:
        """Return the variables that torch would keep as buffers: statistics and RNG states."""
        return [
            variable.value
            for variable in self.model.non_trainable_variables
            if _STATISTIC_PATTERN.fullmatch(variable.name)
        ]

    def _use_device_of(self, tensor: Tensor) -> Any:
        return sys.modules["keras"].device(str(tensor.device))

    def train(self, mode: bool = True) -> Self:
        if mode:  # seed Keras's global RNG from torch's, for layers without a seed generator
            sys.modules["keras"].utils.set_random_seed(int(torch.randint(2**31, ())))
        elif self.training:
            self._apply_constraints()
        return super().train(mode)

    def zero_dropout_rates(self) -> None:
        for layer in self.model._flatten_layers():
            rate_attributes = ["rate"] * ("Dropout" in type(layer).__name__)
            for name in vars(layer).keys() & {
                *rate_attributes,
                "dropout",
                "_dropout",
                "recurrent_dropout",
            }:
                if isinstance(getattr(layer, name), float):
                    setattr(layer, name, 0.0)

    @torch.no_grad()
    def _apply_constraints(self) -> None:
        """Apply the weight constraints before use, equivalent to Keras's after each step."""
        for variable in self._constrained:
            with self._use_device_of(variable.value):
                variable.value.data.copy_(variable.constraint(variable))

    def forward(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self.training:
            self._apply_constraints()
        was_built = self.model.built
        with self._use_device_of(inputs if isinstance(inputs, Tensor) else inputs[0]):
            output = self.model(
                self._distribute_inputs(inputs), *args, **{"training": self.training} | kwargs
            )
        if not was_built:
            self._register_variables()
        return output

    def _distribute_inputs(self, inputs: Any) -> Any:
        """Give each of several model inputs the whole frame or the next channel, by shape."""
        shapes = self.input_shapes
        if len(shapes) < 2 or not isinstance(inputs, Tensor) or inputs.dim() != 3:
            return inputs
        num_channels, length = int(inputs.shape[1]), int(inputs.shape[2])
        sizes = [tuple(size for size in shape if size != 1) for shape in shapes]
        frames_by_shape = {
            (num_channels, length): inputs,
            (length, num_channels): inputs.transpose(1, 2),
        }
        if sizes.count((length,)) not in (0, num_channels) or not {
            *frames_by_shape,
            (length,),
        } >= set(sizes):
            raise ContractError(
                f"The Keras model has the input shapes {', '.join(map(str, shapes))}, but frames "
                f"are {num_channels, length}. Derive the other inputs within the model."
            )
        channels = iter(inputs.unbind(1))
        return [
            (frames_by_shape[size] if size in frames_by_shape else next(channels)).reshape(
                -1, *shape
            )
            for size, shape in zip(sizes, shapes, strict=True)
        ]

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        model_inputs = (self.model.built and getattr(self.model, "inputs", None)) or ()
        return [tuple(tensor.shape[1:]) for tensor in model_inputs]

    def has_transposed_input(self, num_channels: int, length: int) -> bool:
        """Return whether a layer treats the channels as time steps."""
        return any(
            tuple((layer.get_build_config() or {}).get("input_shape", ()))[1:]
            == (num_channels, length)
            for layer in self.model.modules()
            if is_keras(layer) and _SEQUENCE_LAYER_PATTERN.search(type(layer).__name__)
        )

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # for a torch model that reaches into its Keras part
            if name.startswith("_") or "model" not in vars(self):
                raise
            return getattr(self.model, name)


def wrap_keras(network: Any) -> Any:
    """Return `network` with itself or each Keras submodule wrapped in a `KerasNetwork`."""
    if is_keras(network):
        return KerasNetwork(network)
    if "keras" in sys.modules and isinstance(network, nn.Module):
        for name, child in network.named_children():
            if (wrapped := wrap_keras(child)) is not child:
                setattr(network, name, wrapped)
    return network

"""Serializes a module's state as named tensors: its `state_dict` and plain attributes."""

import io
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Tensors = dict[str, Tensor]
OTHER_STATE_KEY = "(other state)"
_BASE_MODULE_ATTRIBUTES = {*vars(nn.Module())}


def pack_value(value: object) -> Tensor:
    content = io.BytesIO()
    torch.save(value, content)
    return torch.frombuffer(bytearray(content.getvalue()), dtype=torch.uint8)


def unpack_value(packed: Tensor) -> Any:
    """Load only tensors and built-in values, so that a file cannot run code."""
    return torch.load(io.BytesIO(packed.numpy().tobytes()), "cpu", weights_only=True)


def copy_to_cpu(tensors: Tensors) -> Tensors:
    # Copies also separate tied weights, which safetensors refuses.
    return {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}


def _is_serializable(value: object) -> bool:
    if type(value) in (list, tuple, set, deque):
        return all(map(_is_serializable, value))  # type: ignore[call-overload]
    if type(value) is dict:
        return _is_serializable(list(value.items()))
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.grad_fn is None
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return type(value) in (bool, int, float, complex, str, bytes, type(None), torch.Generator)


class ModuleState:
    """Create it before training. A plain attribute is saved only if it has changed since."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self._initial_values = {
            name: _encode_value(value) for name, value in self._get_attributes().items()
        }

    def _get_attributes(self) -> dict[str, Any]:
        return {
            f"{path}.{name}": value
            for path, module in self.module.named_modules()
            if (library := type(module).__module__.partition(".")[0]) != "keras"
            for name, value in vars(module).items()
            if name not in _BASE_MODULE_ATTRIBUTES
            and not (library == "torch" and name.startswith("_"))
            if _is_serializable(value)
        }

    def capture(self) -> Tensors:
        state_dict = self.module.state_dict()
        tensors = {name: value for name, value in state_dict.items() if isinstance(value, Tensor)}
        extra = {
            name: _encode_value(value) for name, value in state_dict.items() if name not in tensors
        }
        attributes = {
            name: encoded
            for name, value in self._get_attributes().items()
            if _is_different(encoded := _encode_value(value), self._initial_values.get(name))
        }
        others = {OTHER_STATE_KEY: pack_value([extra, attributes])} if extra or attributes else {}
        return copy_to_cpu(tensors) | others

    def restore(self, tensors: Tensors) -> None:
        tensors = dict(tensors)
        extra, attributes = (
            unpack_value(tensors.pop(OTHER_STATE_KEY)) if OTHER_STATE_KEY in tensors else ({}, {})
        )
        device = next((weight.device for weight in self.module.parameters()), torch.device("cpu"))
        self.module.load_state_dict(
            tensors | {k: _decode_value(v, device) for k, v in extra.items()}
        )
        current, modules = self._get_attributes(), dict(self.module.named_modules())
        constants = {
            name: self._initial_values[name]
            for name in self._initial_values.keys() & current.keys()
        }
        for name, encoded in (constants | attributes).items():
            path, _, attribute = name.rpartition(".")
            if path not in modules or (name not in attributes and _contains_tensor(encoded)):
                continue
            # An unchanged value keeps its identity, since other modules may share the object.
            if name not in current or _is_different(encoded, _encode_value(current[name])):
                target_device = (
                    current[name].device if isinstance(current.get(name), Tensor) else device
                )
                vars(modules[path])[attribute] = _decode_value(encoded, target_device)


def _encode_value(value: Any) -> tuple[str, Any]:
    """Return a copy of `value` in a form that `unpack_value` accepts."""
    if isinstance(value, torch.Generator):
        return "generator", (str(value.device), value.get_state())
    if isinstance(value, np.ndarray):
        return "array", torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        return "tensor", value.detach().cpu().clone()
    if isinstance(value, dict):
        return "dict", [_encode_value(item) for item in value.items()]
    if isinstance(value, deque):
        return "deque", [_encode_value(list(value)), _encode_value(value.maxlen)]
    if isinstance(value, list | tuple | set):
        return type(value).__name__, [_encode_value(item) for item in value]
    return "value", value.item() if isinstance(value, np.generic) else value


def _decode_value(encoded: tuple[str, Any], device: torch.device) -> Any:
    kind, value = encoded
    if kind == "generator":
        is_usable = value[0] == "cpu" or device.type != "cpu"
        return torch.Generator(value[0]).set_state(value[1]) if is_usable else torch.Generator()
    if kind in ("array", "tensor"):
        return value.numpy().copy() if kind == "array" else value.to(device, copy=True)
    if kind == "value":
        return value
    items = [_decode_value(item, device) for item in value]
    return (
        deque(*items)
        if kind == "deque"
        else {"dict": dict, "list": list, "set": set}.get(kind, tuple)(items)
    )


def _is_different(encoded: tuple[str, Any], other: tuple[str, Any] | None) -> bool:
    """Compare two encoded values. Tensors always differ, as they may be randomly initialized."""
    return not other or _contains_tensor(encoded) or _contains_tensor(other) or encoded != other


def _contains_tensor(encoded: tuple[str, Any]) -> bool:
    kind, value = encoded
    if kind in ("generator", "array", "tensor", "value"):
        return kind != "value"
    return any(map(_contains_tensor, value))

"""Detect tensors that a model leaves on the CPU, using the meta device in place of a GPU."""

import sys
import traceback
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amcbench.models.pipeline import make_probe_frames
from amcbench.models.user.errors import (
    DEVICE_HINT,
    find_user_location,
    format_user_error,
    is_device_error,
    prefix_location,
)
from amcbench.models.user.keras_network import KerasNetwork
from amcbench.utils.errors import ContractError

_COPY_FUNCTIONS = {"to", "cpu", "type", "type_as"}
_INDEXING_FUNCTIONS = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# Functions that accept a CPU tensor on a GPU too: as a copy source, a shape or sequence lengths.
_MIXED_DEVICE_FUNCTIONS = {
    *_COPY_FUNCTIONS,
    *("copy_", "new_tensor", "expand_as", "view_as", "reshape_as", "tensor_split"),
    *("_pack_padded_sequence", "_pad_packed_sequence", "__set__"),
}
_RECURRENT_FUNCTIONS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def _collect_tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for element in value for tensor in _collect_tensors(element)]
    return [value] if isinstance(value, Tensor) else []


class _DeviceMismatchMode(TorchFunctionMode):
    """Enforces CUDA's rules on mixing devices, which differ from the meta device's."""

    def __init__(self) -> None:
        self.error_message: str | None = None
        self._origins: dict[int, tuple[str, Tensor]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        tensors = _collect_tensors([*args, *kwargs.values()])
        cpu_tensors = [tensor for tensor in tensors if tensor.is_cpu and tensor.dim()]
        if name in _RECURRENT_FUNCTIONS:
            cpu_tensors = [tensor for tensor in cpu_tensors if tensor.is_floating_point()]
        if cpu_tensors and any(tensor.is_meta for tensor in tensors):
            if name in ("__setitem__", "copy_") and args[0].is_cpu:
                return args[0]
            if name not in _MIXED_DEVICE_FUNCTIONS and not (
                name in _INDEXING_FUNCTIONS and args[0].is_meta
            ):
                self.record_mismatch(cpu_tensors[0])
        try:
            is_meta_recurrence = (
                name in _RECURRENT_FUNCTIONS and args[0].is_meta and args[0].dim() == 3
            )
            result = _run_single_step(func, *args) if is_meta_recurrence else func(*args, **kwargs)
        except NotImplementedError:
            if name not in _COPY_FUNCTIONS:
                raise
            # A meta tensor has no values to copy to the CPU.
            result = func(torch.ones(args[0].shape, dtype=args[0].dtype), *args[1:], **kwargs)
        for output in _collect_tensors(result):
            if output.is_cpu:
                origin = self._get_origin(cpu_tensors[0]) if cpu_tensors else _get_caller_location()
                self._origins.setdefault(id(output), (origin, output))
        return result

    def _get_origin(self, tensor: Tensor) -> str:
        return self._origins.get(id(tensor), ("",))[0]

    def record_mismatch(self, tensor: Tensor, is_operand: bool = True) -> None:
        origin, location = self._get_origin(tensor), _get_caller_location() if is_operand else ""
        source = f" (from {origin})" if location and origin not in ("", location) else ""
        error_message = f"On a GPU, a tensor here{source} would be on the CPU. {DEVICE_HINT}"
        self.error_message = self.error_message or prefix_location(
            location or origin, error_message
        )


def _run_single_step(recurrence: Any, sequence: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Run one time step and repeat its output, since each step is slow on the meta device."""
    time_axis = int(arguments[-1])  # batch_first
    output, *states = recurrence(sequence.narrow(time_axis, 0, 1), *arguments)
    return output.repeat_interleave(sequence.shape[time_axis], time_axis), *states


def _get_caller_location() -> str:
    return find_user_location(traceback.walk_stack(sys._getframe()))


@torch.no_grad()
def find_device_mismatch(pipeline: nn.Module, frame_length: int) -> tuple[str | None, bool]:
    """Return any device error message, and whether both forward passes completed.

    `pipeline` is moved to the meta device, and is unusable afterwards.
    """
    if any(isinstance(module, KerasNetwork) for module in pipeline.modules()):
        return None, True  # Keras manages its tensors' devices
    checker, is_complete = _DeviceMismatchMode(), True
    for training in False, True:
        try:
            frames, _ = (
                make_probe_frames(3, frame_length).to("meta"),
                pipeline.to("meta").train(training),
            )
            with checker:
                logits = pipeline(frames)
            if logits.is_cpu:
                checker.record_mismatch(logits, is_operand=False)
        except (Exception, SystemExit) as error:
            is_complete = False
            if "CUDA" in str(error) and is_device_error(error):
                checker.error_message = checker.error_message or format_user_error(
                    error, "without a GPU"
                )
    return checker.error_message, is_complete


@torch.no_grad()
def require_single_device(pipeline: nn.Module, frame_length: int, device: torch.device) -> None:
    """Raise `ContractError` if `pipeline`, already moved to `device`, mixes devices."""
    if device.type == "cpu":
        return
    try:
        pipeline(make_probe_frames(3, frame_length).to(device))
    except Exception as error:
        if not is_device_error(error):
            raise
        raise ContractError(format_user_error(error, f"on {device}")) from error

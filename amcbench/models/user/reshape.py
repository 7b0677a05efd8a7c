"""Detects a reshape of a network's input that is valid in only one of two layouts."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from amcbench.models.user.adapter import format_layout, get_layout
from amcbench.models.user.layout import LAYER_FUNCTIONS
from amcbench.utils.errors import InputError

_RESHAPE_NAMES = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten"}


class _ReshapeDetector(TorchFunctionMode):
    """Finds a reshape, before the first layer, that splits the input elsewhere than by row."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape, self.has_run_layer = _squeeze_shape(shape), False
        self.flattened: list[Tensor] = []
        self.mixed_shape: list[int] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        self.has_run_layer |= func in LAYER_FUNCTIONS
        if self.has_run_layer or getattr(func, "__name__", "") not in _RESHAPE_NAMES or not args:
            return result
        if _squeeze_shape(args[0].shape) == self.shape or any(args[0] is t for t in self.flattened):
            strides = np.cumprod(_squeeze_shape(result.shape)[::-1])
            if strides[0] >= math.prod(self.shape[1:]):
                self.flattened.append(result)
            elif self.shape[-1] not in strides:
                self.mixed_shape = self.mixed_shape or list(result.shape[1:])
        return result


def _squeeze_shape(shape: torch.Size) -> tuple[int, ...]:
    return tuple(size for size in shape if size > 1)


@torch.no_grad()
def require_unmixed_input(network: nn.Module, inputs: Tensor) -> None:
    """Raise `InputError` if `network` reshapes `inputs` so that one axis mixes rows and time."""
    layout = get_layout(network)
    if len(_squeeze_shape(inputs.shape)) != 3 or layout.index("L") < layout.index("2"):
        return
    with _ReshapeDetector(inputs.shape) as detector:
        network(inputs)
    if detector.mixed_shape:
        transposed = layout.translate(str.maketrans("2L", "L2"))
        raise InputError(
            f"The model reshapes each frame to {detector.mixed_shape}, which mixes I, Q and time "
            f"in the layout {format_layout(layout)}. Add "
            f":layout={transposed} to its name if it expects I and Q side by side, or "
            f":layout={layout} to keep this."
        )

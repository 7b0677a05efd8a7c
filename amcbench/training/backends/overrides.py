"""Redirects the torch functions that a model calls to faster equivalents, while it trains."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from amcbench.training.backends import channels_last
from amcbench.training.backends.cpu import conv as cpu_conv
from amcbench.training.backends.cpu.dropout import dropout
from amcbench.training.backends.cpu.gru import gru
from amcbench.training.backends.cpu.linear import linear
from amcbench.training.backends.cuda import conv as cuda_conv
from amcbench.training.backends.cuda import deterministic, recurrent

Function = Callable[..., Any]
Override = list[tuple[Function, Function]]
"""Torch functions, each with a candidate that takes its arguments or returns NotImplemented."""
OVERRIDE_NAMES = "float32", "linear", "convolution", "recurrence", "dropout", "padding", "triton"
_RECURRENCES = torch.gru, torch.lstm, torch.rnn_relu, torch.rnn_tanh
_ATTENTIONS = functional.scaled_dot_product_attention, functional.multi_head_attention_forward


def _to_float32(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_to_float32(item) for item in value)
    return value.float() if isinstance(value, Tensor) and value.dtype == torch.bfloat16 else value


def _call_in_float32(function: Function, device_type: str, *args: Any, **kwargs: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return function(*_to_float32(args), **{k: _to_float32(v) for k, v in kwargs.items()})


def _small_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Keep a small dense layer in float32: it gains nothing, and rounded logits lose signal."""
    if input.dim() != 2 or weight.numel() > 8192:
        return NotImplemented
    return _call_in_float32(functional.linear, input.device.type, input, weight, bias)


def _small_conv(conv: Function, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Keep a few small filters as they are: they do not repay a change of layout or precision."""
    if len(weight) >= 48 or weight.numel() > cpu_conv.SMALL_WEIGHT_SIZE:
        return NotImplemented
    return _call_in_float32(conv, "cpu", input, weight, *args, **kwargs)


def _list_channels_last_overrides(conv2d: Function) -> Override:
    return [
        (torch.conv1d, partial(channels_last.conv1d, conv2d)),
        (torch.conv2d, conv2d),
        (functional.pad, channels_last.pad),
        (functional.batch_norm, channels_last.batch_norm),
        (Tensor.view, channels_last.view),
    ]


@cache
def get_overrides(device_type: str) -> dict[str, Override]:
    """Return a device's overrides by name. A function's candidates are tried in this order."""
    overrides: dict[str, Override] = {"float32": [(functional.linear, _small_linear)]}
    if device_type == "cuda":
        overrides["triton"] = [(f, recurrent.run_recurrence) for f in (torch.gru, torch.lstm)]
        # Autocast would run cuDNN's recurrences in float16, where small gradients underflow.
        layerwise = [(f, partial(deterministic.run_layers_separately, f)) for f in _RECURRENCES]
        overrides["recurrence"] = [
            (function, partial(_call_in_float32, candidate, "cuda"))
            for function, candidate in layerwise
        ]
        overrides["convolution"] = _list_channels_last_overrides(cuda_conv.conv2d)
        overrides["padding"] = [(functional.pad, deterministic.pad)]
    if device_type == "cpu":
        # Attention's backward pass takes several times as long in bfloat16.
        overrides["float32"] += [(f, partial(_call_in_float32, f, "cpu")) for f in _ATTENTIONS]
        overrides["linear"] = [(functional.linear, linear)]
        overrides["recurrence"] = [(torch.gru, gru)]
        overrides["dropout"] = [(functional.dropout, dropout)]
    if device_type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512"):
        overrides["convolution"] = [
            *((conv, partial(_small_conv, conv)) for conv in (torch.conv1d, torch.conv2d)),
            *_list_channels_last_overrides(cpu_conv.conv2d),
            (torch.randn_like, cpu_conv.randn_like),
            (functional.gelu, cpu_conv.gelu),
        ]
    return overrides


class _OverrideMode(TorchFunctionMode):
    def __init__(self, device_type: str, names: Sequence[str]) -> None:
        self.candidates = defaultdict[Function, list[Function]](list)
        for name, override in get_overrides(device_type).items():
            for function, candidate in override if name in names else ():
                self.candidates[function].append(candidate)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # A reentrant checkpoint runs without gradients, and recomputes outside this mode.
        candidates = self.candidates.get(func, ()) if torch.is_grad_enabled() else ()
        for candidate in (*candidates, func):
            if (result := candidate(*args, **kwargs)) is not NotImplemented:
                break
        if torch.conv2d in self.candidates and isinstance(result, Tensor):
            channels_last.keep_gradient_layout(result)
        return result


@contextmanager
def apply_overrides(device_type: str, names: Sequence[str] = OVERRIDE_NAMES) -> Iterator[None]:
    if not names:
        yield
        return
    # Recomputed activations would get torch's dropout masks instead of those first used.
    message = "the model recomputes activations"
    with disable_saved_tensors_hooks(message), _OverrideMode(device_type, names):
        yield

"""Deterministic versions of the CUDA operations that torch's own settings do not cover."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Reflect by slicing. torch's kernel accumulates its gradient with atomic additions."""
    margins = {-1 - i: pad[2 * i : 2 * i + 2] for i in range(len(pad) // 2)}
    if mode != "reflect" or any(
        not 0 <= margin < input.shape[axis] for axis, pair in margins.items() for margin in pair
    ):
        return NotImplemented
    for axis, (before, after) in margins.items():
        first, last = input.narrow(axis, 1, before), input.narrow(axis, -1 - after, after)
        input = torch.cat([first.flip(axis), input, last.flip(axis)], axis)
    return input


def run_layers_separately(rnn: Callable[..., tuple[Tensor, ...]], *args: Any) -> tuple[Tensor, ...]:
    """Call `rnn`, such as `torch.lstm`, with torch's dropout between its layers.

    cuDNN's dropout has one random state per process, which cannot be saved or replayed.
    """
    x, state, weights, has_biases, num_layers, dropout, training, bidirectional, batch_first = args
    is_packed = isinstance(has_biases, list)
    if is_packed or not (dropout and training and num_layers > 1):
        return rnn(*args)
    num_weights, final_states = len(weights) // num_layers, []
    for layer in range(num_layers):
        if isinstance(state, Tensor):
            layer_state: Any = state.chunk(num_layers)[layer]
        else:
            layer_state = [tensor.chunk(num_layers)[layer] for tensor in state]
        x = functional.dropout(x, dropout) if layer else x
        layer_weights = weights[layer * num_weights : (layer + 1) * num_weights]
        with warnings.catch_warnings(action="ignore"):  # cuDNN warns that it copies the weights.
            x, *final_state = rnn(
                x, layer_state, layer_weights, has_biases, 1, 0.0, True, bidirectional, batch_first
            )
        final_states.append(final_state)
    return x, *map(torch.cat, zip(*final_states, strict=True))


def make_attention_deterministic(loss: Tensor) -> None:
    """Enable torch's strict mode for the backward pass of fused attention, and only there.

    Elsewhere, strict mode would reject a model that has a layer without a deterministic kernel.
    """
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        return
    stack = [loss.grad_fn] if loss.grad_fn else []
    visited = set(stack)
    while stack:
        node = stack.pop()
        if node.name().startswith("ScaledDotProduct"):
            node.register_prehook(lambda _: torch.set_deterministic_debug_mode("error"))
            node.register_hook(lambda *_: torch.set_deterministic_debug_mode("warn"))
        children = {child for child, _ in node.next_functions if child and child not in visited}
        visited |= children
        stack += children

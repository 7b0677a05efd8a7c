"""GRU and LSTM layers of up to 128 units: one matrix product, then one Triton kernel."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

# The largest output gradient is scaled to this. float16 then covers 4,000 times more, and
# 250,000 times less at full precision.
_SCALED_MAX_GRADIENT = 16
# (kernel, is_lstm, block size) to (frames per program, warps, transposed): the fastest on an H100.
_LAUNCH_CONFIGS = {
    ("forward", False, 64): (8, 4, True),
    ("backward", False, 64): (8, 8, False),
    ("forward", False, 128): (8, 8, True),
    ("backward", False, 128): (8, 4, True),
    ("forward", True, 128): (8, 8, True),
    ("backward", True, 128): (8, 8, False),
}


def _get_block_size(hidden_size: int) -> int:
    return max(16, 1 << (hidden_size - 1).bit_length())


def _launch(name: str, is_lstm: bool, states: Tensor, *tensors: Tensor) -> None:
    from amcbench.training.backends.cuda import recurrent_kernels

    _, batch_size, hidden_size = states.shape
    block_size = _get_block_size(hidden_size)
    tile_size, num_warps, transposed = _LAUNCH_CONFIGS.get(
        (name, is_lstm, block_size), (16, 8 if block_size >= 64 else 4, False)
    )
    kernel = getattr(recurrent_kernels, name)[(-(-batch_size // tile_size),)]
    sizes = batch_size, len(states) - 1, hidden_size, block_size, tile_size
    kernel(*tensors, *sizes, is_lstm, transposed, num_warps=num_warps, num_stages=1)


class _Recurrence(torch.autograd.Function):
    """Maps projected inputs to the state at each step, and to an LSTM's last cell."""

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, weight: Tensor, bias: Tensor, state: Tensor, cell: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`bias` is that of a GRU's hidden term of n. A GRU ignores `cell`."""
        num_steps, (batch_size, hidden_size) = len(projected), state.shape
        is_lstm = len(weight) == 4 * hidden_size
        states = projected.new_empty(num_steps + 1, batch_size, hidden_size)
        cells = torch.empty_like(states if is_lstm else states[:1], dtype=torch.float32)
        states[0], cells[0] = state, cell
        gates = states.new_empty(num_steps, batch_size, 4 * hidden_size, dtype=torch.float16)
        _launch("forward", is_lstm, states, projected, weight, bias, states, cells, gates)
        ctx.save_for_backward(weight, states, cells, gates)
        return states.detach()[1:], cells[-1].clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_states: Tensor, grad_cell: Tensor) -> tuple[Tensor | None, ...]:
        weight, states, cells, gates = ctx.saved_tensors
        hidden_size, is_lstm = states.shape[2], len(cells) > 1
        grads = grad_states.contiguous(), grad_cell.contiguous()
        largest = torch.stack([torch.linalg.vector_norm(g, torch.inf).float() for g in grads]).max()
        scale = _SCALED_MAX_GRADIENT / largest.clamp(min=1e-30)
        grad_gates = torch.empty_like(gates, dtype=states.dtype)
        grad_initial = cells.new_empty(2, *cells.shape[1:])
        memory = cells if is_lstm else states
        tensors = *grads, scale, weight, memory, gates, grad_gates, grad_initial
        _launch("backward", is_lstm, states, *tensors)
        grad_weight = grad_gates.flatten(0, 1).T @ states[:-1].flatten(0, 1)
        if is_lstm:
            return grad_gates, grad_weight, None, *grad_initial
        grad_projected, grad_hidden_term = grad_gates.split(3 * hidden_size, 2)
        grad_weight = torch.cat([grad_weight[: 2 * hidden_size], grad_weight[3 * hidden_size :]])
        grad_bias = grad_hidden_term.sum((0, 1), dtype=torch.float32)
        return grad_projected, grad_weight, grad_bias, grad_initial[0], None


def _run_direction(x: Tensor, weights: list[Tensor], *state: Tensor) -> tuple[Tensor, Tensor]:
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    hidden_size = weight_hh.shape[1]
    bias_n = bias_hh[2 * hidden_size :]
    if len(state) == 1:
        bias_hh = functional.pad(bias_hh[: 2 * hidden_size], (0, hidden_size))
    if padding := -x.shape[2] % 8:  # Tensor cores need a multiple of 8 features.
        x, weight_ih = functional.pad(x, (0, padding)), functional.pad(weight_ih, (0, padding))
    projected = functional.linear(x.contiguous(), weight_ih, bias_ih + bias_hh)
    return _Recurrence.apply(projected, weight_hh.contiguous(), bias_n, state[0], state[-1])


def is_supported(device: torch.device, weight_hh: Tensor) -> bool:
    """Check that the precision is at most TF32's, and that the weights fit in shared memory."""
    block_size, num_gates = (
        _get_block_size(weight_hh.shape[1]),
        len(weight_hh) // weight_hh.shape[1],
    )
    if not (
        device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32 and find_spec("triton")
    ):
        return False
    shared_bytes = torch.cuda.get_device_properties(device).shared_memory_per_block_optin
    return block_size <= 128 and 2.5 * num_gates * block_size**2 <= shared_bytes


def run_recurrence(*args: Any) -> tuple[Tensor, ...]:
    """Replace `torch.gru` or `torch.lstm`, except with packed sequences or projections."""
    x, state, weights, has_biases, num_layers, dropout, training, bidirectional, batch_first = args
    num_directions = 1 + bool(bidirectional)
    if has_biases is not True or len(weights) != 4 * num_layers * num_directions:
        return NotImplemented
    if weights[1].dtype != torch.float32 or not is_supported(x.device, weights[1]):
        return NotImplemented
    initial_states = [state] if isinstance(state, Tensor) else state
    x, final_states = x.transpose(0, 1) if batch_first else x, []
    for layer in range(num_layers):
        x, outputs = functional.dropout(x, dropout, training) if layer else x, []
        for index in range(layer * num_directions, (layer + 1) * num_directions):
            is_reversed = index % num_directions
            output, cell = _run_direction(
                x.flip(0) if is_reversed else x,
                weights[4 * index : 4 * index + 4],
                *(tensor[index] for tensor in initial_states),
            )
            final_states.append((output[-1], cell)[: len(initial_states)])
            outputs.append(output.flip(0) if is_reversed else output)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(
        torch.stack, zip(*final_states, strict=True)
    )

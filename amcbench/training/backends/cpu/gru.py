"""A GRU for the CPU, with its backward pass written out.

torch's own records a dozen small operations a time step and sums weight gradients step by step.
Here only the recurrence goes step by step; the rest is done for as many steps at once as fit the
cache. Matrix products take the input's precision. The state and the gates stay float32.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from amcbench.training.backends.cpu.dropout import dropout
from amcbench.training.backends.cpu.linear import add_matmul, matmul

_BLOCK_ELEMENTS = 400_000
_tanh_backward = torch.ops.aten.tanh_backward.grad_input


def _split_into_blocks(num_steps: int, batch_size: int, hidden_size: int) -> list[slice]:
    size = max(_BLOCK_ELEMENTS // (batch_size * 3 * hidden_size), 1)
    return [slice(start, min(start + size, num_steps)) for start in range(0, num_steps, size)]


class _Layer(torch.autograd.Function):
    """One direction of one layer, over [steps, batch, features]. Gates are ordered r, z, n."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        initial_state: Tensor,
        w_ih: Tensor,
        w_hh: Tensor,
        b_ih: Tensor,
        b_hh: Tensor,
    ) -> Tensor:
        num_steps, (batch_size, hidden_size) = len(x), initial_state.shape
        states = x.new_empty(num_steps + 1, batch_size, hidden_size)
        states[0] = initial_state
        state, h = states.unbind(), initial_state.float()
        (w_input_rz, w_input_n), (b_input_rz, b_input_n), (b_state_rz, b_state_n) = (
            tensor.split(2 * hidden_size) for tensor in (w_ih, b_ih, b_hh)
        )
        w_state_rz, w_state_n = (weight.T.contiguous() for weight in w_hh.split(2 * hidden_size))
        saved: list[Tensor] = []
        for block in _split_into_blocks(num_steps, batch_size, hidden_size):
            inputs = x[block].flatten(0, 1)
            input_rz = matmul(inputs, w_input_rz.T, b_input_rz + b_state_rz).split(batch_size)
            input_n = matmul(inputs, w_input_n.T, b_input_n).float().split(batch_size)
            for t, rz, n in zip(range(block.start, block.stop), input_rz, input_n, strict=True):
                r, z = add_matmul(rz, state[t], w_state_rz).float().sigmoid_().chunk(2, 1)
                gated = matmul(state[t], w_state_n, b_state_n).float().mul_(r)
                values = n.add_(gated).numpy()
                np.tanh(values, out=values)  # up to ten times as fast as torch's
                retained = (h - n).mul_(z)
                h = n + retained
                state[t + 1].copy_(h)
                saved += r, z, gated, n, retained
        ctx.save_for_backward(x, states, w_ih, w_hh, *saved)
        return states[1:].clone()  # the caller may write to it

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, states, w_ih, w_hh, *saved = ctx.saved_tensors
        num_steps, batch_size, hidden_size = grad.shape
        dx = torch.empty_like(x) if ctx.needs_input_grad[0] else None
        dw_ih, dw_hh = torch.zeros(w_ih.T.shape), torch.zeros(w_hh.T.shape)
        db, dh, step_grads = (
            torch.zeros(4 * hidden_size),
            torch.zeros(batch_size, hidden_size),
            grad.unbind(),
        )
        # The gates' gradients overlap: n, r, z for the input, and r, z, n for the state.
        w_ih = w_ih.roll(hidden_size, 0)
        for block in reversed(_split_into_blocks(num_steps, batch_size, hidden_size)):
            d_gates = x.new_empty(block.stop - block.start, batch_size, 4 * hidden_size)
            d_input, d_state = d_gates[..., :-hidden_size], d_gates[..., hidden_size:]
            by_step = zip(
                range(block.start, block.stop), *d_gates.chunk(4, 2), d_state, strict=True
            )
            for t, dn, dr, dz, through_reset, d_recurrent in reversed(list(by_step)):
                r, z, gated, n, retained = saved[5 * t : 5 * t + 5]
                carried = dh.add_(step_grads[t]) * z
                dh -= carried  # now the gradient of n
                torch.mul(dh, retained, out=dz)
                dn.copy_(_tanh_backward(dh, n, grad_input=dh))
                torch.mul(dh, r, out=through_reset)
                torch.mul(dh.addcmul_(dh, r, value=-1), gated, out=dr)
                dh = carried.add_(matmul(d_recurrent, w_hh))
            d_input, d_state = d_input.flatten(0, 1), d_state.flatten(0, 1)
            dw_ih += matmul(x[block].flatten(0, 1).T, d_input)
            dw_hh += matmul(states[block].flatten(0, 1).T, d_state)
            db += d_gates.flatten(0, 1).sum(0)
            if dx is not None:
                dx[block] = matmul(d_input, w_ih).unflatten(0, (-1, batch_size))
        return (
            dx,
            dh,
            dw_ih.T.roll(-hidden_size, 0),
            dw_hh.T,
            db[:-hidden_size].roll(-hidden_size),
            db[hidden_size:],
        )


def gru(
    x: Tensor,
    initial_state: Tensor,
    weights: list[Tensor],
    has_biases: bool,
    num_layers: int,
    p: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, Tensor]:
    """Replace `torch.gru`, which `nn.GRU` calls, except for packed sequences."""
    if isinstance(weights, Tensor) or not has_biases or x.dtype == torch.float64:
        return NotImplemented
    dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
    x = (x.transpose(0, 1) if batch_first else x).to(dtype).contiguous()
    final_states: list[Tensor] = []

    def run_direction(x: Tensor) -> Tensor:
        index = len(final_states)
        layer_weights = (weight.to(dtype) for weight in weights[4 * index : 4 * index + 4])
        output = _Layer.apply(x, initial_state[index], *layer_weights)
        final_states.append(output[-1])
        return output

    for layer in range(num_layers):
        x = dropout(x, p, training) if layer else x
        x = (
            torch.cat([run_direction(x), run_direction(x.flip(0)).flip(0)], 2)
            if bidirectional
            else run_direction(x)
        )
    return x.transpose(0, 1) if batch_first else x, torch.stack(final_states)

"""Triton kernels for the recurrence of one GRU or LSTM layer, with torch's gate order.

One program keeps `weight_hh` on chip and runs a tile of the batch through all time steps. The state
stays in float32 registers. Products take float16 operands, which have the mantissa of TF32, scaled
into float16's range. There are no atomic operations, so results are deterministic.

Tensors are [time, batch, gates × hidden]. `states` and `cells` begin with the initial state. Each
loop loads the next step's inputs first, which hides the memory latency. Tiles are [batch, hidden],
or [hidden, batch] if `TRANSPOSED`.
"""

# mypy: ignore-errors
import os

import triton
import triton.language as tl

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns if it is unset.
_STATE_SCALE = tl.constexpr(256.0)
_MAX_FLOAT16 = tl.constexpr(65504.0)
_kernel = triton.jit(do_not_specialize=["batch_size", "num_steps"])


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _get_tile(
    batch_size,
    H: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_B: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):
    if TRANSPOSED:
        rows = (tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B))[None, :]
        columns = tl.arange(0, BLOCK_H)[:, None]
    else:
        rows = (tl.program_id(0) * BLOCK_B + tl.arange(0, BLOCK_B))[:, None]
        columns = tl.arange(0, BLOCK_H)[None, :]
    return rows, columns, (rows < batch_size) & (columns < H)


@triton.jit
def _load_weight(weight, gate, H: tl.constexpr, BLOCK_H: tl.constexpr, TRANSPOSE: tl.constexpr):
    rows, columns = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_H)[None, :]
    offsets = columns * H + rows if TRANSPOSE else rows * H + columns
    return tl.load(weight + gate * H * H + offsets, (rows < H) & (columns < H), 0.0).to(tl.float16)


@triton.jit
def _dot(x, weight, total, TRANSPOSED: tl.constexpr):
    if TRANSPOSED:
        return tl.dot(weight, x, total)
    else:  # noqa: RET505
        return tl.dot(x, weight, total)


@triton.jit
def _to_operand(x, scale):
    return tl.clamp(x * scale, -_MAX_FLOAT16, _MAX_FLOAT16).to(tl.float16)


@triton.jit
def _load_gates(pointers, mask, H: tl.constexpr, IS_LSTM: tl.constexpr):
    return (
        tl.load(pointers, mask, 0.0),
        tl.load(pointers + H, mask, 0.0),
        tl.load(pointers + 2 * H, mask, 0.0),
        tl.load(pointers + 3 * H, mask, 0.0) if IS_LSTM else 0.0,
    )


@triton.jit
def _store_gates(pointers, mask, first, second, third, fourth, H: tl.constexpr):
    tl.store(pointers, first, mask)
    tl.store(pointers + H, second, mask)
    tl.store(pointers + 2 * H, third, mask)
    tl.store(pointers + 3 * H, fourth, mask)


@_kernel
def forward(
    projected, weight, bias, states, cells, gates, batch_size, num_steps,
    H: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_B: tl.constexpr, IS_LSTM: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Fill `states`, an LSTM's `cells`, and `gates`: i, f, g, o, or r, z, n, hidden term of n."""
    rows, columns, mask = _get_tile(batch_size, H, BLOCK_H, BLOCK_B, TRANSPOSED)
    w_0 = _load_weight(weight, 0, H, BLOCK_H, not TRANSPOSED)
    w_1 = _load_weight(weight, 1, H, BLOCK_H, not TRANSPOSED)
    w_2 = _load_weight(weight, 2, H, BLOCK_H, not TRANSPOSED)
    offsets, gate_offsets = rows * H + columns, rows * 4 * H + columns
    input_size: tl.constexpr = (4 if IS_LSTM else 3) * H
    input_offsets = rows * input_size + columns
    state = tl.load(states + offsets, mask, 0.0).to(tl.float32)
    if IS_LSTM:
        w_3 = _load_weight(weight, 3, H, BLOCK_H, not TRANSPOSED)
        cell = tl.load(cells + offsets, mask, 0.0)
    else:
        b_n = tl.load(bias + columns, columns < H, 0.0)
    inputs = _load_gates(projected + input_offsets, mask, H, IS_LSTM)
    for step in range(num_steps):
        x_0, x_1, x_2, x_3 = inputs
        projected += tl.where(step + 1 < num_steps, batch_size, 0) * input_size
        inputs = _load_gates(projected + input_offsets, mask, H, IS_LSTM)
        operand = (state * _STATE_SCALE).to(tl.float16)
        gate_0 = tl.sigmoid(_dot(operand, w_0, None, TRANSPOSED) * (1 / _STATE_SCALE) + x_0)
        gate_1 = tl.sigmoid(_dot(operand, w_1, None, TRANSPOSED) * (1 / _STATE_SCALE) + x_1)
        if IS_LSTM:
            gate_2 = _tanh(_dot(operand, w_2, None, TRANSPOSED) * (1 / _STATE_SCALE) + x_2)
            gate_3 = tl.sigmoid(_dot(operand, w_3, None, TRANSPOSED) * (1 / _STATE_SCALE) + x_3)
            cell = gate_1 * cell + gate_0 * gate_2
            state = gate_3 * _tanh(cell)
            cells += batch_size * H
            tl.store(cells + offsets, cell, mask)
        else:
            gate_3 = _dot(operand, w_2, None, TRANSPOSED) * (1 / _STATE_SCALE) + b_n
            gate_2 = _tanh(x_2 + gate_0 * gate_3)
            state = gate_2 + gate_1 * (state - gate_2)
        states += batch_size * H
        tl.store(states + offsets, state, mask)
        _store_gates(gates + gate_offsets, mask, gate_0, gate_1, gate_2, gate_3, H)
        gates += batch_size * 4 * H


@_kernel
def backward(
    grad_states, grad_cell, grad_scale, weight, memory, gates, grad_gates, grad_initial,
    batch_size, num_steps,
    H: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_B: tl.constexpr, IS_LSTM: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """Fill `grad_gates`, and `grad_initial` for the state and the cell.

    `memory` is an LSTM's `cells` or a GRU's `states`. `grad_states` leaves out the initial state.
    """
    rows, columns, mask = _get_tile(batch_size, H, BLOCK_H, BLOCK_B, TRANSPOSED)
    w_0 = _load_weight(weight, 0, H, BLOCK_H, TRANSPOSED)
    w_1 = _load_weight(weight, 1, H, BLOCK_H, TRANSPOSED)
    w_2 = _load_weight(weight, 2, H, BLOCK_H, TRANSPOSED)
    offsets, gate_offsets = rows * H + columns, rows * 4 * H + columns
    last = (num_steps - 1) * tl.cast(batch_size, tl.int64) * H
    grad_states, memory = grad_states + last, memory + last
    gates, grad_gates = gates + 4 * last, grad_gates + 4 * last
    scale = tl.load(grad_scale)
    inverse_scale = 1 / scale
    if IS_LSTM:
        w_3 = _load_weight(weight, 3, H, BLOCK_H, TRANSPOSED)
        cell = tl.load(memory + batch_size * H + offsets, mask, 0.0)
        d_cell = tl.load(grad_cell + offsets, mask, 0.0)
    next_gates = _load_gates(gates + gate_offsets, mask, H, True)
    next_previous = tl.load(memory + offsets, mask, 0.0)
    next_grad = tl.load(grad_states + offsets, mask, 0.0)
    d_state = tl.zeros(mask.shape, tl.float32)
    for step in range(num_steps - 1, -1, -1):
        gate_0, gate_1 = next_gates[0].to(tl.float32), next_gates[1].to(tl.float32)
        gate_2, gate_3 = next_gates[2].to(tl.float32), next_gates[3].to(tl.float32)
        d_state, previous = d_state + next_grad, next_previous.to(tl.float32)
        stride = tl.where(step > 0, batch_size, 0) * H
        grad_states, memory, gates = grad_states - stride, memory - stride, gates - 4 * stride
        next_gates = _load_gates(gates + gate_offsets, mask, H, True)
        next_previous = tl.load(memory + offsets, mask, 0.0)
        next_grad = tl.load(grad_states + offsets, mask, 0.0)
        if IS_LSTM:
            squashed = _tanh(cell)
            d_cell += d_state * gate_3 * (1 - squashed * squashed)
            d_0 = d_cell * gate_2 * gate_0 * (1 - gate_0)
            d_1 = d_cell * previous * gate_1 * (1 - gate_1)
            d_2 = d_cell * gate_0 * (1 - gate_2 * gate_2)
            d_3 = d_state * squashed * gate_3 * (1 - gate_3)
            d_cell, cell = d_cell * gate_1, previous
            total = _dot(_to_operand(d_2, scale), w_2, None, TRANSPOSED)
            total = _dot(_to_operand(d_3, scale), w_3, total, TRANSPOSED)
        else:
            d_2 = d_state * (1 - gate_1) * (1 - gate_2 * gate_2)
            d_1 = d_state * (previous - gate_2) * gate_1 * (1 - gate_1)
            d_0 = d_2 * gate_3 * gate_0 * (1 - gate_0)
            d_3 = d_2 * gate_0
            total = _dot(_to_operand(d_3, scale), w_2, d_state * gate_1 * scale, TRANSPOSED)
        total = _dot(_to_operand(d_0, scale), w_0, total, TRANSPOSED)
        d_state = _dot(_to_operand(d_1, scale), w_1, total, TRANSPOSED) * inverse_scale
        _store_gates(grad_gates + gate_offsets, mask, d_0, d_1, d_2, d_3, H)
        grad_gates -= batch_size * 4 * H
    tl.store(grad_initial + offsets, d_state, mask)
    if IS_LSTM:
        tl.store(grad_initial + batch_size * H + offsets, d_cell, mask)

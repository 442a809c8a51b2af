"""sum_lstm, fused. A row longer than one block is recomputed for each norm, not kept in memory."""

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import sum_lstm_operands
from hwbench_portable.triton_kernels.launching import row_launch
from hwbench_portable.triton_kernels.rows import load, row_of, store


@triton.jit
def _gate(
    states: tl.tensor,
    z4: tl.tensor,
    alpha: tl.tensor,
    quarter: tl.constexpr,
    at: tl.tensor,
    dim: tl.tensor,
) -> tl.tensor:
    """Quarter 0 is f, 1 is i, 2 is o and 3 is g."""
    start = tl.cast(dim, tl.int64) * quarter
    return load(states + start, at, dim) + alpha * load(z4 + start, at, dim)


@triton.jit
def _activated(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, at: tl.tensor, dim: tl.tensor
) -> tl.tensor:
    if weight is not None:
        x *= load(weight, at, dim)
    if bias is not None:
        x += load(bias, at, dim)
    return x * tl.sigmoid(1.702 * x)


@triton.jit
def _cell(
    states: tl.tensor,
    z4: tl.tensor,
    alpha: tl.tensor,
    prev_cell: tl.tensor,
    candidate: tl.tensor,
    at: tl.tensor,
    dim: tl.tensor,
) -> tl.tensor:
    kept = load(prev_cell, at, dim) * tl.sigmoid(_gate(states, z4, alpha, 0, at, dim))
    return kept + candidate * tl.sigmoid(_gate(states, z4, alpha, 1, at, dim))


@triton.jit
def _kernel(
    states: tl.tensor,
    z4: tl.tensor,
    prev_cell: tl.tensor,
    w_cell: tl.tensor,
    b_cell: tl.tensor,
    w_state: tl.tensor,
    b_state: tl.tensor,
    h: tl.tensor,
    c: tl.tensor,
    states_stride: tl.tensor,
    z4_stride: tl.tensor,
    prev_stride: tl.tensor,
    batch: tl.tensor,
    dim: tl.tensor,
    alpha: tl.tensor,
    eps_cell: tl.tensor,
    eps_state: tl.tensor,
    BLOCK: tl.constexpr,
    WHOLE_ROW: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), batch, tl.num_programs(0)):
        s, z = row_of(states, row, states_stride), row_of(z4, row, z4_stride)
        prev = row_of(prev_cell, row, prev_stride)
        h_row, c_row = row_of(h, row, dim), row_of(c, row, dim)
        # Masked elements load as zero and stay zero through every step, which keeps the sums right.
        if WHOLE_ROW:
            g = _gate(s, z, alpha, 3, offsets, dim)
            g *= tl.rsqrt(tl.sum(g * g) / dim + eps_cell)
            cell = _cell(
                s, z, alpha, prev, _activated(g, w_cell, b_cell, offsets, dim), offsets, dim
            )
            gate = tl.sigmoid(_gate(s, z, alpha, 2, offsets, dim))
            store(c_row, offsets, dim, cell)
            cell *= tl.rsqrt(tl.sum(cell * cell) / dim + eps_state)
            store(h_row, offsets, dim, _activated(cell, w_state, b_state, offsets, dim) * gate)
        else:
            squares = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, dim, BLOCK):
                g = _gate(s, z, alpha, 3, start + offsets, dim)
                squares += g * g
            g_scale = tl.rsqrt(tl.sum(squares) / dim + eps_cell)

            squares = tl.zeros((BLOCK,), tl.float32)
            for start in range(0, dim, BLOCK):
                at = start + offsets
                g = _gate(s, z, alpha, 3, at, dim) * g_scale
                cell = _cell(s, z, alpha, prev, _activated(g, w_cell, b_cell, at, dim), at, dim)
                store(c_row, at, dim, cell)
                squares += cell * cell
            c_scale = tl.rsqrt(tl.sum(squares) / dim + eps_state)

            for start in range(0, dim, BLOCK):
                at = start + offsets
                g = _gate(s, z, alpha, 3, at, dim) * g_scale
                cell = _cell(s, z, alpha, prev, _activated(g, w_cell, b_cell, at, dim), at, dim)
                gate = tl.sigmoid(_gate(s, z, alpha, 2, at, dim))
                store(h_row, at, dim, _activated(cell * c_scale, w_state, b_state, at, dim) * gate)


def sum_lstm(
    device: Device,
    states: Tensor,
    z4: Tensor,
    prev_cell: Tensor,
    w_cell: Tensor | None,
    b_cell: Tensor | None,
    w_state: Tensor | None,
    b_state: Tensor | None,
    alpha: float,
    eps_cell: float,
    eps_state: float,
) -> tuple[Tensor, Tensor]:
    by_row, weights = sum_lstm_operands(
        device, states, z4, prev_cell, w_cell, b_cell, w_state, b_state
    )
    h, c = prev_cell.new_empty(prev_cell.shape), prev_cell.new_empty(prev_cell.shape)
    grid, options = row_launch(device, h.shape, tensors_held=2)
    strides = (tensor.stride(0) for tensor in by_row)
    scalars = map(float, (alpha, eps_cell, eps_state))
    _kernel[grid](*by_row, *weights, h, c, *strides, *h.shape, *scalars, **options)
    return h, c

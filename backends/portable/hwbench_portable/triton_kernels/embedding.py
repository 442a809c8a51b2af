"""embedding. The backward pass sorts the ids, so that it sums in float32 and needs no atomics.

An id outside the table gives a row of NaN and no gradient: checking it would stall the device.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable
from hwbench_portable.operands import dense_rows, matrix_shape, require, require_indices
from hwbench_portable.triton_kernels.launching import block_for, grid_of
from hwbench_portable.triton_kernels.rows import load_tile, row_of, store, store_tile

_TILE = 2048
# The backward pass adds this many tokens of one id at a time.
_RUN = 8


@triton.jit
def _forward_kernel(
    table: tl.tensor,
    ids: tl.tensor,
    y: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    tokens: tl.tensor,
    TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(dim, BLOCK)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, TOKENS) * blocks, tl.num_programs(0)):
        token = (tile // blocks * TOKENS + tl.arange(0, TOKENS))[:, None]
        columns = (tile % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
        row = tl.load(ids + token, mask=token < tokens, other=-1)
        known = (row >= 0) & (row < vocab)
        found = load_tile(table, row, stride, columns, known & (columns < dim))
        inside = (token < tokens) & (columns < dim)
        store_tile(y, token, dim, columns, inside, tl.where(known, found, float("nan")))


@triton.jit
def _backward_kernel(
    dy: tl.tensor,
    sorted_ids: tl.tensor,
    order: tl.tensor,
    run_ends: tl.tensor,
    d_table: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    tokens: tl.tensor,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(dim, BLOCK)
    for tile in range(tl.program_id(0), tokens * blocks, tl.num_programs(0)):
        first = tile // blocks
        row = tl.load(sorted_ids + first)
        starts_run = row != tl.load(sorted_ids + first - 1, mask=first > 0, other=-1)
        if starts_run & (row >= 0) & (row < vocab):
            columns = tile % blocks * BLOCK + tl.arange(0, BLOCK)
            end = tl.load(run_ends + first)
            total = tl.zeros((RUN, BLOCK), tl.float32)
            for start in range(first, end, RUN):
                at = (start + tl.arange(0, RUN))[:, None]
                token = tl.load(order + at, mask=at < end, other=0)
                inside = (at < end) & (columns[None, :] < dim)
                total += load_tile(dy, token, stride, columns[None, :], inside)
            store(row_of(d_table, row, dim), columns, dim, tl.sum(total, 0))


def embedding(device: Device, table: Tensor, ids: Tensor) -> Tensor:
    require(device, (table, matrix_shape(table)))
    require_indices(device, ids, ids.numel())
    forward, backward = partial(_forward, device), partial(_backward, device, len(table))
    return differentiable(device, forward, backward, dense_rows(table), ids.contiguous())


def _forward(device: Device, table: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    (vocab, dim), tokens = table.shape, len(ids)
    block = min(block_for(device, dim), _TILE // device.limits["least_gathered"])
    grid = grid_of(device, triton.cdiv(tokens, _TILE // block) * triton.cdiv(dim, block))
    y = table.new_empty((tokens, dim))
    _forward_kernel[grid](table, ids, y, table.stride(0), vocab, dim, tokens, _TILE // block, block)
    return y, ids


def _backward(device: Device, vocab: int, dy: Tensor, ids: Tensor) -> tuple[Tensor, None]:
    dy, (tokens, dim) = dense_rows(dy), dy.shape
    sorted_ids, order = ids.sort(stable=True)
    run_ends = torch.searchsorted(sorted_ids, sorted_ids, right=True, out_int32=True)
    d_table = dy.new_zeros((vocab, dim))
    block = min(triton.next_power_of_2(dim), 2 * _TILE // _RUN)
    _backward_kernel[grid_of(device, tokens * triton.cdiv(dim, block))](
        dy, sorted_ids, order, run_ends, d_table, dy.stride(0), vocab, dim, tokens, _RUN, block
    )
    return d_table, None

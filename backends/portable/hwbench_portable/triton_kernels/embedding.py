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
# The backward pass adds up a run of equal ids in tiles of this many tokens and columns. A long
# run would be one long chain of loads, so the programs of its first tokens each take a slice.
_RUN, _RUN_BLOCK = 4, 1024
_LONG_RUN, _SLICE = 64, 64
# Sorting by counting compares this many ids with this many others at a time.
_RANKED, _COMPARED = 8, 512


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


@triton.jit(do_not_specialize=["tokens"])
def _sort_kernel(
    ids: tl.tensor,
    sorted_ids: tl.tensor,
    order: tl.tensor,
    run_starts: tl.tensor,
    run_ends: tl.tensor,
    tokens: tl.tensor,
    RANKED: tl.constexpr,
    COMPARED: tl.constexpr,
) -> None:
    """A token's place is the number of lower ids, and of equal ones that come before it."""
    for first in range(tl.program_id(0) * RANKED, tokens, tl.num_programs(0) * RANKED):
        token = first + tl.arange(0, RANKED)
        own = tl.load(ids + token, mask=token < tokens, other=0)
        lower = tl.zeros((RANKED, COMPARED), tl.int32)
        equal, earlier = lower, lower
        for start in range(0, tokens, COMPARED):
            other = (start + tl.arange(0, COMPARED))[None, :]
            theirs = tl.load(ids + other, mask=other < tokens, other=0)
            same = (other < tokens) & (theirs == own[:, None])
            lower += ((other < tokens) & (theirs < own[:, None])).to(tl.int32)
            equal += same.to(tl.int32)
            earlier += (same & (other < token[:, None])).to(tl.int32)
        run_start = tl.sum(lower, 1)
        place = run_start + tl.sum(earlier, 1)
        tl.store(sorted_ids + place, own, mask=token < tokens)
        tl.store(order + place, token, mask=token < tokens)
        tl.store(run_starts + place, run_start, mask=token < tokens)
        tl.store(run_ends + place, run_start + tl.sum(equal, 1), mask=token < tokens)


@triton.jit
def _store_sum(
    dy: tl.tensor,
    order: tl.tensor,
    d_row: tl.tensor,
    stride: tl.tensor,
    dim: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    left: tl.tensor,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = left + tl.arange(0, BLOCK)
    total = tl.zeros((RUN, BLOCK), tl.float32)
    for start in range(first, end, RUN):
        at = (start + tl.arange(0, RUN))[:, None]
        token = tl.load(order + at, mask=at < end, other=0)
        inside = (at < end) & (columns[None, :] < dim)
        total += load_tile(dy, token, stride, columns[None, :], inside)
    store(d_row, columns, dim, tl.sum(total, 0))


@triton.jit
def _backward_kernel(
    dy: tl.tensor,
    sorted_ids: tl.tensor,
    order: tl.tensor,
    run_starts: tl.tensor,
    run_ends: tl.tensor,
    d_table: tl.tensor,
    stride: tl.tensor,
    vocab: tl.tensor,
    dim: tl.tensor,
    tokens: tl.tensor,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    LONG_RUN: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    blocks = tl.cdiv(dim, BLOCK)
    for tile in range(tl.program_id(0), tokens * blocks, tl.num_programs(0)):
        place, left = tile // blocks, tile % blocks * BLOCK
        row = tl.load(sorted_ids + place)
        first, end = tl.load(run_starts + place), tl.load(run_ends + place)
        known, d_row = (row >= 0) & (row < vocab), row_of(d_table, row, dim)
        is_long = end - first >= tl.maximum(BLOCK // SLICE, RUN + 1)
        if known & is_long & (place - first < BLOCK // SLICE):
            own = left + (place - first) * SLICE
            _store_sum(dy, order, d_row, stride, dim, first, end, own, LONG_RUN, SLICE)
        if known & ~is_long & (place == first):
            _store_sum(dy, order, d_row, stride, dim, first, end, left, RUN, BLOCK)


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
    d_table = dy.new_zeros((vocab, dim))
    block = min(block_for(device, dim), _RUN_BLOCK)
    _backward_kernel[grid_of(device, tokens * triton.cdiv(dim, block))](
        *(dy, *_runs(device, ids), d_table, dy.stride(0), vocab, dim, tokens),
        *(_RUN, block, _LONG_RUN, min(block, _SLICE)),
    )
    return d_table, None


def _runs(device: Device, ids: Tensor) -> list[Tensor]:
    """The ids in order. For each, its token, and where its run of equal ids starts and ends."""
    tokens = len(ids)
    if tokens > device.limits["counted_ids"]:
        sorted_ids, order = ids.sort(stable=True)
        search = partial(torch.searchsorted, sorted_ids, sorted_ids, out_int32=True)
        return [sorted_ids, order, search(), search(right=True)]
    runs = [ids.new_empty(tokens), *(ids.new_empty(tokens, dtype=torch.int32) for _ in range(3))]
    grid = grid_of(device, triton.cdiv(tokens, _RANKED))
    _sort_kernel[grid](ids, *runs, tokens, _RANKED, _COMPARED)
    return runs

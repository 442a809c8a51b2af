"""moe, as: sort by expert, gate and up with swiglu, quantise if in FP8, down, weighted sum.

An entry is one of a token's choices: token·top_k + turn. Every buffer has a row for each entry, and
every grid follows from the shapes, so the host never learns a count. A token with an id that is
neither −1 nor an expert's gets a row of NaN: refusing it would stall the device.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.chips import ProductTile
from hwbench_portable.operands import aligned, decline_gradients
from hwbench_portable.product_operands import FP8_BLOCK, require_moe
from hwbench_portable.quant_formats import require_present
from hwbench_portable.serving_operands import FP8, decline_fp8
from hwbench_portable.triton_kernels.launching import grid_of, warps_for
from hwbench_portable.triton_kernels.moe.grouped import grouped_kernel
from hwbench_portable.triton_kernels.moe.sorting import sorted_into_tiles
from hwbench_portable.triton_kernels.products import tile_for
from hwbench_portable.triton_kernels.quantize_fp8 import quantize_fp8
from hwbench_portable.triton_kernels.rows import load_tile, row_of, store

# The entries and columns that the weighted sum reads at once.
_TURNS, _COLUMNS = 8, 256


@triton.jit(do_not_specialize=["tokens", "top_k", "experts"])
def _sum_kernel(
    parts: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    experts: tl.tensor,
    hidden: tl.tensor,
    TURNS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    across = tl.cdiv(hidden, COLUMNS)
    for piece in range(tl.program_id(0), tokens * across, tl.num_programs(0)):
        token, columns = piece // across, piece % across * COLUMNS + tl.arange(0, COLUMNS)
        total = tl.zeros((COLUMNS,), tl.float32)
        for first in range(0, top_k, TURNS):
            turn = first + tl.arange(0, TURNS)
            entry = token * top_k + turn
            expert = tl.load(ids + entry, mask=turn < top_k, other=-1)
            weight = tl.load(weights + entry, mask=turn < top_k, other=0.0)
            inside = (turn[:, None] < top_k) & (columns[None, :] < hidden)
            # Rows that no expert wrote are loaded too, so that no load waits for another.
            part = load_tile(parts, entry[:, None], hidden, columns[None, :], inside)
            is_expert = (expert >= 0) & (expert < experts)
            otherwise = tl.where(expert == -1, 0.0, float("nan"))
            total += tl.sum(
                tl.where(is_expert[:, None], part * weight[:, None], otherwise[:, None]), 0
            )
        store(row_of(y, token, hidden), columns, hidden, total)


def moe(
    device: Device,
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    weights: Tensor,
    ids: Tensor,
    x_scales: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
) -> Tensor:
    require_moe(x, w_gate_up, w_down, weights, ids, x_scales, gate_up_scales, down_scales)
    decline_fp8(device, x)
    decline_gradients(x, w_gate_up, w_down, weights, x_scales, gate_up_scales, down_scales)
    require_present(device, x)
    (tokens, top_k), (experts, hidden, ff) = ids.shape, w_down.shape
    ids, is_fp8, tuning = aligned(ids), x.dtype == FP8, device.limits["products"]
    choices = tuning.fp8_experts if is_fp8 else tuning.experts
    tile = tile_for(choices, ids.numel() / experts, hidden, ff)
    assert not is_fp8 or FP8_BLOCK % tile.depth == 0, f"{tile} spans two scales"
    # One token's experts differ, so sorting would join nothing.
    order, tiles = (ids, ids) if tokens == 1 else sorted_into_tiles(device, ids, experts, tile.rows)
    multiply = partial(_multiply, device, tile, order, tiles)

    middle = x.new_empty((ids.numel(), ff), dtype=torch.float32 if is_fp8 else torch.bfloat16)
    multiply(x, x_scales, w_gate_up, gate_up_scales, middle)
    parts = x.new_empty((ids.numel(), hidden), dtype=torch.bfloat16)
    read, read_scales = quantize_fp8(device, middle) if is_fp8 else (middle, None)
    multiply(read, read_scales, w_down, down_scales, parts)

    y = parts.new_empty((tokens, hidden))
    _sum_kernel[grid_of(device, tokens * triton.cdiv(hidden, _COLUMNS))](
        *(parts, aligned(weights), ids, y, tokens, top_k, experts, hidden, _TURNS, _COLUMNS),
        num_warps=warps_for(device, _COLUMNS, per_thread=8),
    )
    return y


def _multiply(
    device: Device,
    tile: ProductTile,
    order: Tensor,
    tiles: Tensor,
    x: Tensor,
    x_scales: Tensor | None,
    matrices: Tensor,
    matrix_scales: Tensor | None,
    out: Tensor,
) -> None:
    (experts, n, k), slots = matrices.shape, tiles.shape[1]
    operands = (None if t is None else aligned(t) for t in (x, x_scales, matrices, matrix_scales))
    grouped_kernel[grid_of(device, slots * triton.cdiv(n, tile.columns))](
        *(*operands, out, order, tiles, experts, slots, int(order is not tiles)),
        *(len(out) // len(x), out.shape[1], k),
        *(tile.rows, tile.columns, tile.depth),
        GATED=n > out.shape[1],
        SWAPPED=tile.rows < device.limits["products"].swapped_below,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )

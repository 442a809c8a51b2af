"""append_kv. A program moves a tile of k and the same tile of v: several heads, of any tokens.

The caches may have any strides, so views of one tensor and head-major pages need no copy.
"""

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import aligned, decline_gradients, require
from hwbench_portable.serving_operands import (
    FP8,
    FP8_MAX,
    decline_fp8,
    require_append_kv,
    vectorisable,
)
from hwbench_portable.triton_kernels.fp8 import as_e4m3
from hwbench_portable.triton_kernels.launching import block_for, grid_of, warps_for

# A few rows are spread over more threads, since only their latency counts.
_TILE, _SMALL_TILE, _SMALL_PER_THREAD = 2048, 512, 4
_STORE_BYTES = 16
_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit
def _stored(values: tl.tensor, scale: tl.tensor, IS_FP8: tl.constexpr) -> tl.tensor:
    if IS_FP8:
        wide = values.to(tl.float32) / scale
        # Comparisons leave a NaN alone, where a minimum would replace it.
        wide = tl.where(wide > _FP8_MAX, _FP8_MAX, tl.where(wide < -_FP8_MAX, -_FP8_MAX, wide))
        stored = as_e4m3(wide)
    else:
        stored = values
    return stored


@triton.jit(do_not_specialize=["rows", "capacity"])
def _kernel(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    k_token: tl.tensor,
    k_head: tl.tensor,
    v_token: tl.tensor,
    v_head: tl.tensor,
    k_cache_page: tl.tensor,
    k_cache_slot: tl.tensor,
    k_cache_head: tl.tensor,
    k_cache_column: tl.tensor,
    v_cache_page: tl.tensor,
    v_cache_slot: tl.tensor,
    v_cache_head: tl.tensor,
    v_cache_column: tl.tensor,
    rows: tl.tensor,
    capacity: tl.tensor,
    k_scale: tl.tensor,
    v_scale: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    IS_FP8: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS) * BLOCKS, tl.num_programs(0)):
        row = (tile // BLOCKS * ROWS + tl.arange(0, ROWS))[:, None]
        column = (tile % BLOCKS * BLOCK + tl.arange(0, BLOCK))[None, :]
        token, head = (row // HEADS).to(tl.int64), (row % HEADS).to(tl.int64)
        inside = (row < rows) & (column < WIDTH)
        # The rows are loaded whatever their slots are, so that no load waits for another.
        slot = tl.load(slots + token, mask=row < rows, other=-1)
        keys = tl.load(k + token * k_token + head * k_head + column, mask=inside, other=0.0)
        values = tl.load(v + token * v_token + head * v_head + column, mask=inside, other=0.0)
        kept = inside & (slot >= 0) & (slot < capacity)
        page, place = (slot // PAGE).to(tl.int64), (slot % PAGE).to(tl.int64)
        k_row = k_cache + page * k_cache_page + place * k_cache_slot + head * k_cache_head
        v_row = v_cache + page * v_cache_page + place * v_cache_slot + head * v_cache_head
        far = column.to(tl.int64)
        tl.store(k_row + far * k_cache_column, _stored(keys, k_scale, IS_FP8), mask=kept)
        tl.store(v_row + far * v_cache_column, _stored(values, v_scale, IS_FP8), mask=kept)


def append_kv(
    device: Device,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    require_append_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    require(device, (k, k.shape))
    decline_gradients(k, v, k_cache, v_cache)
    decline_fp8(device, k_cache)
    (tokens, kv_heads, width), (pages, page_size) = k.shape, k_cache.shape[:2]
    (k,), (v,), rows = vectorisable(k), vectorisable(v), tokens * kv_heads
    is_small = k.numel() <= _SMALL_TILE * device.limits["cores"]
    tile = _SMALL_TILE if is_small else _TILE
    per_thread = _SMALL_PER_THREAD if is_small else _STORE_BYTES // k_cache.itemsize
    block = min(block_for(device, width), tile // device.limits["least_gathered"])
    grid = grid_of(device, triton.cdiv(rows, tile // block) * triton.cdiv(width, block))
    _kernel[grid](
        *(k, v, k_cache, v_cache, aligned(slots)),
        *(*k.stride()[:2], *v.stride()[:2], *k_cache.stride(), *v_cache.stride()),
        *(rows, pages * page_size, float(k_scale), float(v_scale)),
        *(kv_heads, width, page_size, k_cache.dtype == FP8, tile // block, block),
        num_warps=warps_for(device, tile, per_thread),
    )

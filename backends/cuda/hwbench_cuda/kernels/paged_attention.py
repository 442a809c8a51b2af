"""paged_attention: one launch for the sequences that decode, and one for those that are prefilled.

The host reads no index, so a call can be captured in a CUDA graph.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels import tiled_attention
from hwbench_cuda.kernels.hopper import MOST_INT32, TYPES, ceil_div, counters, int32s
from hwbench_cuda.launch import Program, run
from hwbench_portable.operands import aligned, decline_gradients, require
from hwbench_portable.serving_operands import FP8, require_paged_attention, vectorisable

# A sequence with more packed queries than this is prefilled.
_MOST_DECODE_ROWS = 32
# A prefill does not split its keys. So on a long context, a chunk with only this many rows for each
# SM goes through the decoding kernel, which does.
_LONG_CONTEXT, _FEW_ROWS_AN_SM = 2048, 11
_MANY_HEADS = 256


class DecodeTiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    blocks: int
    """That an SM holds at once."""


def decode_tiling(rows: int, head_bytes: int, cache_heads: int) -> DecodeTiling:
    """`cache_heads` counts the kv heads of all sequences."""
    keys = 32 if head_bytes <= 128 else 16
    if rows > 8:
        return DecodeTiling(16, keys, warps=8, blocks=1)
    # One block an SM leaves the fewest pieces to join. Of several, one reads while another starts.
    return DecodeTiling(8, keys, *((4, 3) if cache_heads >= _MANY_HEADS else (8, 1)))


@cache
def decode_program(
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    dim: int,
    group: int,
    page_size: int,
    tiling: DecodeTiling,
) -> Program:
    types = {"element": TYPES[dtype], "cache": TYPES[cache_dtype]}
    sizes = {"dim": dim, "group": group, "page": page_size}
    return Program.of("paged_decode", "", **types, **sizes, **tiling._asdict())


def paged_attention(
    device: CudaDevice,
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lengths: Tensor,
    q_starts: Tensor,
    scale: float,
    k_scale: float,
    v_scale: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    require_paged_attention(
        q, k_cache, v_cache, page_table, kv_lengths, q_starts, scale, k_scale, v_scale, window
    )
    require(device, (q, q.shape))
    decline_gradients(q, k_cache, v_cache)
    (tokens, heads, dim), (pages, page_size, kv_heads, _) = q.shape, k_cache.shape
    tiled_attention.require_heads(q, kv_heads)
    sequences, group = len(page_table), heads // kv_heads
    capacity = page_table.shape[1] * page_size
    window = min(window or capacity, capacity)
    # Only the choice of kernels and tiles rests on these guesses: that every sequence has a query,
    # and that they have equally many if they can, as drafted tokens do.
    most_decode_tokens = max(_MOST_DECODE_ROWS // group, 1)
    are_drafts = tokens % sequences == 0 and tokens // sequences <= most_decode_tokens
    most_tokens = tokens - sequences + 1
    needs_splitting = (
        window >= _LONG_CONTEXT and most_tokens * heads <= _FEW_ROWS_AN_SM * device.multiprocessors
    )
    has_prefill = most_tokens > most_decode_tokens and not needs_splitting
    if has_prefill and not _can_prefill(k_cache, scale):
        if not are_drafts:
            raise NotImplementedError(
                "a prefill needs a 16-bit cache, a positive scale, "
                f"and pages in multiples of {tiled_attention.LEAST_BOX}"
            )
        has_prefill = False
    (q,), (k_cache, v_cache) = vectorisable(q), vectorisable(k_cache, v_cache)
    if page_table.stride(1) != 1:
        page_table = page_table.contiguous()
    strides = [*_in_chunks(q), *_in_chunks(k_cache)]
    int32s(2 * capacity + tokens, tokens * heads, page_table.stride(0), *strides)
    if (pages - 1) * strides[2] + (page_size - 1) * strides[3] >= 2**32 - 1:
        raise NotImplementedError("needs a cache that spans less than 64 GiB")

    o, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    indices = (page_table, aligned(kv_lengths), aligned(q_starts))
    tensors = (q, k_cache, v_cache, *indices, o, lse, counters(device))
    sizes = (sequences, tokens, kv_heads, pages, capacity, window)
    fields = (
        [tensor.data_ptr() for tensor in tensors],
        [*strides, page_table.stride(0)],
        int32s(*sizes, most_decode_tokens if has_prefill else MOST_INT32),
    )
    batch = np.array([(*fields, scale * k_scale, v_scale)], tiled_attention.BATCH)

    rows = group * (1 if has_prefill and not are_drafts else round(tokens / sequences) or 1)
    tiling = decode_tiling(rows, dim * k_cache.itemsize, sequences * kv_heads)
    shares = max(device.multiprocessors * tiling.blocks // kv_heads, 1)
    piece_floats = tiling.rows * (dim + 4 + 2)
    run(
        device,
        decode_program(q.dtype, k_cache.dtype, dim, group, page_size, tiling),
        *((shares * kv_heads,), 32 * tiling.warps),
        *(batch, lse.new_empty((shares, 2, kv_heads, piece_floats))),
        shared_bytes=4 * tiling.warps * piece_floats,
    )
    if has_prefill:
        program = tiled_attention.program_for(
            q.dtype, dim, group, page_size, causal=True, windowed=window < capacity
        )
        tiles = (ceil_div(tokens, tiled_attention.ROWS // group) + sequences - 1) * kv_heads
        tiled_attention.attend_in_tiles(device, program, batch, tiles, q, k_cache, v_cache)
    return o, lse


def _can_prefill(k_cache: Tensor, scale: float) -> bool:
    whole_boxes = k_cache.shape[1] % tiled_attention.LEAST_BOX == 0
    return whole_boxes and k_cache.dtype != FP8 and scale > 2.0**-100


def _in_chunks(x: Tensor) -> list[int]:
    """All strides but the last, in units of 16 bytes."""
    sides = zip(x.shape[:-1], x.stride(), strict=False)
    return [stride * x.itemsize // 16 * (size > 1) for size, stride in sides]

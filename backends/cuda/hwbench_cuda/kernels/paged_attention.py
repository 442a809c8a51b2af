"""paged_attention: one launch for the sequences that decode, and one for those that are prefilled.

The host reads no index, so a call can be captured in a CUDA graph.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels import paged_plan, tiled_attention
from hwbench_cuda.kernels.hopper import MOST_INT32, TYPES, counters, int32s
from hwbench_cuda.kernels.paged_plan import DecodeTiling
from hwbench_cuda.launch import Program, ceil_div, run
from hwbench_portable.operands import aligned, decline_gradients, require
from hwbench_portable.serving_operands import require_paged_attention, vectorisable

_JOINING_THREADS = 128


@cache
def decode_program(
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    dim: int,
    group: int,
    page_size: int,
    tiling: DecodeTiling,
    is_long: bool = False,
) -> Program:
    """`is_long` is for a line of steps that may not be counted in 32 bits."""
    types = {"element": TYPES[dtype], "cache": TYPES[cache_dtype]}
    types["place"] = "size_t" if is_long else "unsigned"
    sizes = {"dim": dim, "group": group, "page": page_size}
    return Program.of("paged_decode", "", **types, **sizes, **tiling._asdict())


@cache
def joining_program(dtype: torch.dtype, dim: int, parts: int) -> Program:
    return Program.of("join_parts", element=TYPES[dtype], dim=dim, parts=parts)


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
    sequences, capacity = len(page_table), page_table.shape[1] * page_size
    window = min(window or capacity, capacity)
    plan = paged_plan.plan_for(q, k_cache, sequences, window, scale, device.multiprocessors)
    (q,), (k_cache, v_cache) = vectorisable(q), vectorisable(k_cache, v_cache)
    if page_table.stride(1) != 1:
        page_table = page_table.contiguous()
    strides = [*_in_chunks(q), *_in_chunks(k_cache)]
    int32s(2 * capacity + tokens, tokens * heads, page_table.stride(0), *strides)
    if (pages - 1) * strides[2] + (page_size - 1) * strides[3] >= 2**32 - 1:
        raise NotImplementedError("needs a cache that spans less than 64 GiB")

    o, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    written = [x.new_empty((plan.parts, *x.shape)) if plan.parts > 1 else x for x in (o, lse)]
    kv_lengths, q_starts = aligned(kv_lengths), aligned(q_starts)
    tensors = (q, k_cache, v_cache, page_table, kv_lengths, q_starts, *written, counters(device))
    fields = (
        [tensor.data_ptr() for tensor in tensors],
        [*strides, page_table.stride(0)],
        int32s(sequences, tokens, kv_heads, pages, capacity, window, plan.most_decode_tokens),
    )
    batch = np.array([(*fields, scale * k_scale, v_scale)], tiled_attention.BATCH)
    if plan.decode:
        # With starts that make no sense, every sequence may own all the tokens.
        rows = min(tokens, plan.most_decode_tokens) * heads // kv_heads
        is_long = sequences * plan.decode.most_steps(rows, capacity + 1) > MOST_INT32
        _decode(device, plan.decode, is_long, batch, q, k_cache)
    if plan.prefill_tiles:
        program = tiled_attention.program_for(
            q.dtype, dim, heads // kv_heads, page_size, True, window < capacity, plan.parts
        )
        tiles = plan.prefill_tiles * plan.parts
        tiled_attention.attend_in_tiles(device, program, batch, tiles, q, k_cache, v_cache)
    if plan.parts > 1:
        run(
            *(device, joining_program(q.dtype, dim, plan.parts)),
            *((ceil_div(o.numel() // 8, _JOINING_THREADS),), _JOINING_THREADS),
            *(*written, q_starts, o, lse),
            *int32s(sequences, tokens, heads),
        )
    return o, lse


def _decode(
    device: CudaDevice,
    tiling: DecodeTiling,
    is_long: bool,
    batch: np.ndarray,
    q: Tensor,
    k_cache: Tensor,
) -> None:
    page_size, kv_heads, dim = k_cache.shape[1:]
    shares = max(device.multiprocessors * tiling.blocks // kv_heads, 1)
    # The source's `Piece`: padded rows, and two statistics for each.
    piece_floats = tiling.rows * (dim + 4 + 2)
    group = q.shape[1] // kv_heads
    run(
        device,
        decode_program(q.dtype, k_cache.dtype, dim, group, page_size, tiling, is_long),
        *((kv_heads, shares), 32 * tiling.warps),
        *(batch, q.new_empty((shares, 2, kv_heads, piece_floats), dtype=torch.float32)),
        shared_bytes=4 * tiling.warps * piece_floats,
    )


def _in_chunks(x: Tensor) -> list[int]:
    """All strides but the last, in units of 16 bytes."""
    sides = zip(x.shape[:-1], x.stride(), strict=False)
    return [stride * x.itemsize // 16 * (size > 1) for size, stride in sides]

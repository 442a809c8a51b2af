"""paged_attention. The host reads no index, so a call can be captured in a CUDA graph.

A sequence's queries for one kv head are *packed*: row r is token r // group, and head r % group of
that kv head's group. A tile of such rows reads each key once for all of its heads.

1. `attend_kernel` takes the sequences with few queries. Their keys are split evenly among one wave
   of programs, however ragged the batch is: see `schedule`.
2. `merge_kernel` joins the tiles that several programs had a piece of.
3. If some sequence may have many queries, `attend_kernel` runs again for those, with large tiles
   and one program for each.

A chip's `PagedTiles` holds every constant that tunes this.
"""

import torch
import triton
from torch import Tensor

from hwbench import Device
from hwbench_portable.chips import AttentionTile
from hwbench_portable.operands import aligned, decline_gradients, require
from hwbench_portable.serving_operands import decline_fp8, require_paged_attention, vectorisable
from hwbench_portable.triton_kernels.launching import grid_of
from hwbench_portable.triton_kernels.paged_attention.attend import attend_kernel
from hwbench_portable.triton_kernels.paged_attention.merge import merge_kernel

_WIDEST = 256
# The size of head for which a chip's tiles are given.
_HEAD_BYTES = 256
_MOST_INT32 = 2**31 - 1


def paged_attention(
    device: Device,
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
    decline_fp8(device, k_cache)
    (tokens, heads, dim), (pages, page_size, kv_heads, _) = q.shape, k_cache.shape
    if dim > _WIDEST:
        raise NotImplementedError(f"needs a head_dim of at most {_WIDEST}")
    sequences, columns = page_table.shape
    group, capacity = heads // kv_heads, columns * page_size
    tuning, width = device.limits["paged_attention"], max(16, triton.next_power_of_2(dim))
    decode, prefill = (_fitted(t, width * q.itemsize) for t in (tuning.decode, tuning.prefill))

    def most_tiles(tile: AttentionTile) -> int:
        return (tokens * group + min(sequences, tokens) * (tile.queries - 1)) // tile.queries

    window = min(window or capacity, capacity)
    most_keys = min(window + tokens, capacity)
    most_steps = most_tiles(decode) * (triton.cdiv(most_keys, decode.keys) + tuning.starting_steps)
    if max(2 * most_steps, 2 * capacity, tokens * heads) > _MOST_INT32:
        raise NotImplementedError("its work has to be counted in 32 bits")
    wave = min(device.limits["cores"] * tuning.programs_per_core, device.limits["programs"])
    shares = max(1, min(wave // kv_heads, most_steps // tuning.least_steps))

    o, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)
    pieces = lse.new_empty((shares, 2, kv_heads, decode.queries, width))
    piece_lse, cuts = lse.new_empty(pieces.shape[:-1]), q_starts.new_empty((shares, 3))
    (q,), (k_cache, v_cache) = vectorisable(q), vectorisable(k_cache, v_cache)
    if page_table.stride(1) != 1 or page_table.data_ptr() % 16:
        page_table = aligned(page_table)
    kv_lengths, q_starts = aligned(kv_lengths), aligned(q_starts)

    def attend(tile: AttentionTile, shares: int, least: int, most: int, split: bool) -> None:
        """For the sequences with more than `least` packed rows, and up to `most`."""
        attend_kernel[(shares * kv_heads,)](
            *(q, k_cache, v_cache, page_table, kv_lengths, q_starts, o, lse),
            *(pieces, piece_lse, cuts, *q.stride()[:2], *k_cache.stride()[:3]),
            *(page_table.stride(0), sequences, tokens, kv_heads, group, pages, capacity, window),
            *(least, most, float(scale * k_scale), float(v_scale)),
            *(split, tuning.indices, tuning.least_steps if split else 1, tuning.starting_steps),
            *(page_size, dim, width, tile.queries, tile.keys, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
            **({"maxnreg": tuning.decode_registers} if split and tuning.decode_registers else {}),
        )

    # Only the choice of tiles rests on the guess that every sequence has a query.
    has_prefill = (tokens - sequences + 1) * group > tuning.most_decode_rows
    attend(decode, shares, 0, tuning.most_decode_rows if has_prefill else _MOST_INT32, split=True)
    side_by_side = min(group, decode.queries)
    merge_kernel[grid_of(device, shares * kv_heads * side_by_side)](
        *(pieces, piece_lse, cuts, q_starts, o, lse),
        *(shares, side_by_side, sequences, tokens, kv_heads, group, dim, width, decode.queries),
    )
    if has_prefill:
        tiles = max(1, min(most_tiles(prefill), device.limits["programs"] // kv_heads))
        attend(prefill, tiles, tuning.most_decode_rows, _MOST_INT32, split=False)
    return o, lse


def _fitted(tile: AttentionTile, head_bytes: int) -> AttentionTile:
    """Larger heads get a tile that takes about the same room."""
    times = max(1, head_bytes // _HEAD_BYTES)
    queries, keys = (max(16, side // times) for side in (tile.queries, tile.keys))
    # The default depth means that the chip needs no slices.
    depth = _WIDEST if tile.depth >= _HEAD_BYTES // 2 else tile.depth
    return tile._replace(queries=queries, keys=keys, depth=depth)

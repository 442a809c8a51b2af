"""Joins the pieces of the tiles that were cut, in a fixed order, so that the bits repeat.

`pieces` is [shares, 2, kv_heads, ROWS, WIDTH]: a share's piece of a tile that an earlier one
started, and its piece of a tile that it starts. `cuts` is [shares, 3], and describes the second:
the last share that has a piece of that tile, its first packed row in all of q, and its rows.
"""

import triton
import triton.language as tl

from hwbench_portable.triton_kernels.attention.tiles import LOG2_E
from hwbench_portable.triton_kernels.paged_attention.keys import LOWEST, finished
from hwbench_portable.triton_kernels.paged_attention.schedule import clamped

# The pieces that are loaded together.
_PIECES = tl.constexpr(32)


@triton.jit
def piece_at(
    share: tl.tensor, opens: tl.tensor, kv_head: tl.tensor, kv_heads: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    return ((2 * share + opens) * kv_heads + kv_head) * ROWS


@triton.jit(
    do_not_specialize=["shares", "side_by_side", "sequences", "tokens", "kv_heads", "group"]
)
def merge_kernel(
    pieces: tl.tensor,
    piece_lse: tl.tensor,
    cuts: tl.tensor,
    q_starts: tl.tensor,
    o: tl.tensor,
    lse: tl.tensor,
    shares: tl.tensor,
    side_by_side: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`side_by_side` programs share the rows of a tile."""
    columns, heads = tl.arange(0, WIDTH), kv_heads * group
    owned_from = clamped(tl.load(q_starts), 0, tokens)
    owned_to = clamped(tl.load(q_starts + sequences), owned_from, tokens)
    for index in range(tl.program_id(0), shares * kv_heads * side_by_side, tl.num_programs(0)):
        share, kv_head = index // side_by_side // kv_heads, index // side_by_side % kv_heads
        last_share, first_row = tl.load(cuts + 3 * share), tl.load(cuts + 3 * share + 1)
        for row in range(index % side_by_side, tl.load(cuts + 3 * share + 2), side_by_side):
            opening = piece_at(share, 1, kv_head, kv_heads, ROWS) + row
            opening_lse = tl.load(piece_lse + opening)
            highest = tl.maximum(opening_lse, LOWEST)
            total = tl.exp2(opening_lse - highest)
            mixed = tl.load(pieces + opening * WIDTH + columns) * total
            for start in range(share + 1, last_share + 1, _PIECES):
                later = start + tl.arange(0, _PIECES)
                at, exists = piece_at(later, 0, kv_head, kv_heads, ROWS) + row, later <= last_share
                logs = tl.load(piece_lse + at, mask=exists, other=float("-inf"))
                outputs = tl.load(
                    pieces + at[:, None] * WIDTH + columns[None, :], mask=exists[:, None], other=0.0
                )
                raised = tl.maximum(highest, tl.max(logs))
                weights, fade = tl.exp2(logs - raised), tl.exp2(highest - raised)
                mixed = mixed * fade + tl.sum(outputs * weights[:, None], 0)
                total, highest = total * fade + tl.sum(weights), raised
            mixed, log_total = finished(mixed, total, highest)
            packed = first_row + row
            out = tl.cast(packed // group * heads + kv_head * group + packed % group, tl.int64)
            tl.store(o + out * DIM + columns, mixed.to(o.dtype.element_ty), mask=columns < DIM)
            tl.store(lse + out, log_total / LOG2_E)

    # Rows of q that no sequence owns, as in a graph that was captured for a larger batch.
    unowned = (tokens - owned_to + owned_from) * heads
    for spare in range(tl.program_id(0), unowned, tl.num_programs(0)):
        skipped = tl.where(spare < owned_from * heads, 0, (owned_to - owned_from) * heads)
        blank = tl.cast(spare + skipped, tl.int64)
        zeros = tl.zeros((WIDTH,), o.dtype.element_ty)
        tl.store(o + blank * DIM + columns, zeros, mask=columns < DIM)
        tl.store(lse + blank, float("-inf"))

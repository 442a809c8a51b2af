"""A program's share of the steps, tile after tile of packed queries.

A whole tile goes to the outputs. A piece is stored for `merge`, with its own softmax finished and
its log-sum-exp in base 2.
"""

import triton
import triton.language as tl

from hwbench_portable.triton_kernels.attention.tiles import LOG2_E
from hwbench_portable.triton_kernels.paged_attention.keys import finished, leaves_the_cache, mix
from hwbench_portable.triton_kernels.paged_attention.merge import piece_at
from hwbench_portable.triton_kernels.paged_attention.schedule import find_share, work_of


@triton.jit(
    do_not_specialize=[
        *("table_stride", "sequences", "tokens", "kv_heads", "group", "pages", "capacity"),
        *("window", "least_rows", "most_rows"),
    ]
)
def attend_kernel(
    q: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    page_table: tl.tensor,
    kv_lengths: tl.tensor,
    q_starts: tl.tensor,
    o: tl.tensor,
    lse: tl.tensor,
    pieces: tl.tensor,
    piece_lse: tl.tensor,
    cuts: tl.tensor,
    token_stride: tl.tensor,
    q_head_stride: tl.tensor,
    page_stride: tl.tensor,
    slot_stride: tl.tensor,
    kv_head_stride: tl.tensor,
    table_stride: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    least_rows: tl.tensor,
    most_rows: tl.tensor,
    scale: tl.tensor,
    v_scale: tl.tensor,
    SPLIT: tl.constexpr,
    INDICES: tl.constexpr,
    LEAST_STEPS: tl.constexpr,
    STARTING_STEPS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    share, kv_head = tl.program_id(0) // kv_heads, tl.program_id(0) % kv_heads
    size, first_sequence, end_sequence, before = find_share(
        share, tl.num_programs(0) // kv_heads, kv_lengths, q_starts, sequences, tokens, group,
        capacity, window, least_rows, most_rows,
        SPLIT, INDICES, LEAST_STEPS, STARTING_STEPS, ROWS, KEYS,
    )  # fmt: skip
    head_offset = kv_head.to(tl.int64) * kv_head_stride
    columns = tl.arange(0, WIDTH)[None, :]
    # Of the tile that this share starts and does not finish, if there is one.
    last_share, cut_row, cut_rows = share, 0, 0
    for sequence in range(first_sequence, end_sequence):
        begin, count, length, tiles, steps = work_of(
            sequence, kv_lengths, q_starts, sequences, tokens, group, capacity, window,
            least_rows, most_rows, SPLIT, STARTING_STEPS, ROWS, KEYS,
        )  # fmt: skip
        table = page_table + tl.cast(sequence, tl.int64) * table_stride
        # The share, in this sequence's steps.
        first_step = tl.maximum(share * size - before, 0)
        end_step = tl.minimum((share + 1) * size - before, tiles * steps)
        for turn in range(first_step // steps, tl.cdiv(end_step, steps)):
            # The last tiles see the most keys, so they go first.
            first_row = (tiles - 1 - turn) * ROWS
            rows = tl.minimum(count * group - first_row, ROWS)
            # Spare rows repeat the last, and are not stored.
            row = first_row + tl.minimum(tl.arange(0, ROWS), rows - 1)
            is_row = (tl.arange(0, ROWS) < rows)[:, None]
            token = (begin + row // group).to(tl.int64)
            head = (kv_head * group + row % group).to(tl.int64)
            q_rows = q + (token * token_stride + head * q_head_stride)[:, None]

            cached = length - count
            earliest, latest = cached + first_row // group, cached + (first_row + rows - 1) // group
            low, high = tl.maximum(earliest + 1 - window, 0), latest + 1
            done, stop = tl.maximum(first_step - turn * steps, 0), end_step - turn * steps
            if SPLIT:
                high = tl.minimum(high, low + tl.minimum(stop, steps) * KEYS)
                low += done * KEYS
            is_lost = leaves_the_cache(table, low, tl.minimum(high, capacity), pages, PAGE, INDICES)
            is_lost |= length > capacity
            mixed, total, highest = mix(
                q_rows, cached + row // group, k_cache + head_offset, v_cache + head_offset, table,
                page_stride, slot_stride, low, tl.where(is_lost, low, tl.maximum(high, low)),
                latest + 1 - window, earliest + 1, window, scale * LOG2_E,
                not SPLIT, PAGE, DIM, WIDTH, KEYS, DEPTH,
            )  # fmt: skip
            total += tl.where(is_lost, float("nan"), 0.0)
            mixed, log_total = finished(mixed, total[:, None], highest[:, None])
            mixed *= v_scale

            is_piece = (done > 0) | (stop < steps) if SPLIT else False
            if is_piece:
                opens = done == 0
                at = piece_at(share, opens.to(tl.int32), kv_head, kv_heads, ROWS)
                at += tl.arange(0, ROWS)[:, None]
                tl.store(pieces + at * WIDTH + columns, mixed, mask=is_row)
                tl.store(piece_lse + at, log_total, mask=is_row)
                last_share = tl.where(opens, (before + (turn + 1) * steps - 1) // size, last_share)
                cut_row = tl.where(opens, begin * group + first_row, cut_row)
                cut_rows = tl.where(opens, rows, cut_rows)
            else:
                out = (token * kv_heads * group + head)[:, None]
                inside = is_row & (columns < DIM)
                tl.store(o + out * DIM + columns, mixed.to(o.dtype.element_ty), mask=inside)
                tl.store(lse + out, log_total / LOG2_E, mask=is_row)
        before += tiles * steps
    if SPLIT:  # noqa: SIM102 (the first is settled when it is compiled)
        if kv_head == 0:
            tl.store(cuts + 3 * share, last_share)
            tl.store(cuts + 3 * share + 1, cut_row)
            tl.store(cuts + 3 * share + 2, cut_rows)

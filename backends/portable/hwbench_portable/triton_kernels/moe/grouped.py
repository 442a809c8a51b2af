"""Either product of the layer: each tile of entries by its expert's matrix."""

import triton
import triton.language as tl

from hwbench_portable.triton_kernels.products import FP8_SIDE, tile_product
from hwbench_portable.triton_kernels.rows import row_of, store_tile


@triton.jit(do_not_specialize=["experts", "slots", "is_sorted", "entries_a_row"])
def grouped_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    matrices: tl.tensor,
    matrix_scales: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    is_sorted: tl.tensor,
    entries_a_row: tl.tensor,
    width: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    GATED: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> None:
    """Writes row e of `out`, which is `width` wide, from row e // entries_a_row of x.

    Entries that are not sorted are each a tile of their own, and `tiles` then holds the ids.
    A GATED matrix is gate above up. A tile takes their rows in turns, so one product gives both.
    """
    HALVES: tl.constexpr = 2 if GATED else 1
    WRITTEN: tl.constexpr = COLUMNS // HALVES
    across = tl.cdiv(width, WRITTEN)
    for piece in range(tl.program_id(0), slots * across, tl.num_programs(0)):
        slot, left = piece // across, piece % across * WRITTEN
        expert = tl.load(tiles + slot)
        first = tl.load(tiles + slots + slot, mask=is_sorted != 0, other=slot)
        end = tl.load(tiles + 2 * slots + slot, mask=is_sorted != 0, other=slot + 1)
        if (first < end) & (expert >= 0) & (expert < experts):
            place = first + tl.arange(0, ROWS)
            is_entry = place < end
            sorted_entry = tl.load(order + place, mask=place < end * is_sorted, other=0)
            entry = tl.where(is_sorted != 0, sorted_entry, place)
            source, turn = entry // entries_a_row, tl.arange(0, COLUMNS)
            column = left + turn // HALVES
            row = (expert.to(tl.int64) * HALVES + turn % HALVES) * width + column
            total = tile_product(
                row_of(x, source, k),
                row_of(matrices, row, k),
                is_entry,
                column < width,
                x_scales,
                matrix_scales,
                source.to(tl.int64) * (k // FP8_SIDE),
                row // FP8_SIDE * (k // FP8_SIDE),
                1,
                1,
                0,
                k,
                DEPTH,
                SWAPPED,
            )
            if GATED:
                gate, up = tl.split(tl.reshape(total, (ROWS, WRITTEN, 2)))
                result = gate * tl.sigmoid(gate) * up
            else:
                result = total
            columns = left + tl.arange(0, WRITTEN)[None, :]
            inside = is_entry[:, None] & (columns < width)
            store_tile(out, entry[:, None], width, columns, inside, result)

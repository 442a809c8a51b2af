"""scaled_matmul. Scales may have any strides, and one that k does not change has a step of 0."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import aligned, decline_gradients
from hwbench_portable.product_operands import FP8_BLOCK, require_scaled_matmul
from hwbench_portable.quant_formats import require_present
from hwbench_portable.serving_operands import decline_fp8
from hwbench_portable.triton_kernels.launching import grid_of
from hwbench_portable.triton_kernels.products import FP8_SIDE, SplitProduct, place_of, tile_product
from hwbench_portable.triton_kernels.rows import row_of, store_tile


@triton.jit(do_not_specialize=["m", "pieces", "a_row", "a_step", "b_row", "b_step"])
def _kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    a_scales: tl.tensor,
    b_scales: tl.tensor,
    a_row: tl.tensor,
    a_step: tl.tensor,
    b_row: tl.tensor,
    b_step: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    pieces: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BY_COLUMN: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> None:
    for piece in range(tl.program_id(0), pieces, tl.num_programs(0)):
        part, top, left = place_of(piece, m, n, ROWS, COLUMNS)
        rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS)
        if BY_COLUMN:
            scale_rows = tl.minimum(columns, n - 1)
        else:
            # The tile lies within one block of b.
            scale_rows = left // FP8_SIDE + tl.zeros((1,), tl.int32)
        total = tile_product(
            row_of(a, rows, k),
            row_of(b, columns, k),
            rows < m,
            columns < n,
            a_scales,
            b_scales,
            rows.to(tl.int64) * a_row,
            scale_rows.to(tl.int64) * b_row,
            a_step.to(tl.int64),
            b_step.to(tl.int64),
            part * span,
            tl.minimum(part * span + span, k),
            DEPTH,
            SWAPPED,
        )
        inside = (rows[:, None] < m) & (columns[None, :] < n)
        store_tile(c, part * m + rows[:, None], n, columns[None, :], inside, total)


def _strides(scales: Tensor) -> list[int]:
    return [stride * (size > 1) for size, stride in zip(scales.shape, scales.stride(), strict=True)]


def scaled_matmul(
    device: Device, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor
) -> Tensor:
    require_scaled_matmul(a, a_scales, b, b_scales)
    decline_fp8(device, a)
    decline_gradients(a, a_scales, b, b_scales)
    require_present(device, a, b)
    (m, k), n, tuning = a.shape, len(b), device.limits["products"]
    split = SplitProduct.of(device, tuning.fp8, a.new_empty((m, n), dtype=torch.bfloat16), k)
    tile, by_column = split.tile, len(b_scales) == n > 1
    assert FP8_BLOCK % tile.columns == FP8_BLOCK % tile.depth == 0, f"{tile} spans two scales"
    _kernel[grid_of(device, split.pieces)](
        *(aligned(a), aligned(b), split.written, a_scales, b_scales),
        *(*_strides(a_scales), *_strides(b_scales), m, n, k, split.pieces, split.span),
        *(tile.rows, tile.columns, tile.depth),
        BY_COLUMN=by_column,
        SWAPPED=tile.rows < tuning.swapped_below,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return split.result()

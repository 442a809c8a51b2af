"""add_rms_norm: residual += x, and then x = rms_norm(residual).

Rows that fit one block are read once, several at a time; longer ones, twice. The norm is of the
float32 sum, before it is rounded.
"""

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import decline_gradients, dense_rows, require
from hwbench_portable.serving_operands import require_add_rms_norm
from hwbench_portable.triton_kernels.launching import grid_of, row_launch, warps_for
from hwbench_portable.triton_kernels.rows import load, load_tile, row_of, store, store_tile

# Short rows are taken together, up to this many elements.
_LEAST_TILE = 2048


@triton.jit(do_not_specialize=["rows"])
def _short_rows_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS))[:, None]
        inside = (row < rows) & (columns < cols)
        # All three loads come before the first store, so that they are in flight together.
        gains = load(weight, columns, cols)
        total = load_tile(x, row, x_stride, columns, inside)
        total += load_tile(residual, row, residual_stride, columns, inside)
        store_tile(residual, row, residual_stride, columns, inside, total)
        scale = tl.rsqrt(tl.sum(total * total, 1)[:, None] / cols + eps)
        store_tile(x, row, x_stride, columns, inside, total * scale * gains)


@triton.jit(do_not_specialize=["rows"])
def _long_rows_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x_row, residual_row = row_of(x, row, x_stride), row_of(residual, row, residual_stride)
        squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, cols, BLOCK):
            total = load(x_row, start + offsets, cols) + load(residual_row, start + offsets, cols)
            squares += total * total
        scale = tl.rsqrt(tl.sum(squares) / cols + eps)
        for start in range(0, cols, BLOCK):
            at = start + offsets
            total = load(x_row, at, cols) + load(residual_row, at, cols)
            store(residual_row, at, cols, total)
            store(x_row, at, cols, total * scale * load(weight, at, cols))


def add_rms_norm(device: Device, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> None:
    require_add_rms_norm(x, residual, weight, eps)
    require(device, (x, x.shape))
    decline_gradients(x, residual, weight)
    changed = [dense_rows(x), dense_rows(residual)]
    strides = (tensor.stride(0) for tensor in changed)
    arguments = (*changed, dense_rows(weight), *strides, *x.shape, float(eps))
    grid, options = row_launch(device, x.shape)
    if options.pop("WHOLE_ROW"):
        block = options["BLOCK"]
        together = max(1, _LEAST_TILE // block)
        warps = warps_for(device, together * block, per_thread=16)
        grid = grid_of(device, triton.cdiv(len(x), together))
        _short_rows_kernel[grid](*arguments, together, block, num_warps=warps)
    else:
        _long_rows_kernel[grid](*arguments, **options)
    for given, dense in zip((x, residual), changed, strict=True):
        if dense is not given:
            given.copy_(dense)

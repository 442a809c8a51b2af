"""rms_norm. Rows that fit one block are read once, several at a time; longer ones, twice."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable
from hwbench_portable.operands import dense_rows, matrix_shape, require
from hwbench_portable.triton_kernels.launching import grid_of, row_launch, warps_for
from hwbench_portable.triton_kernels.rms_norm_backward import backward
from hwbench_portable.triton_kernels.rows import load, load_tile, row_of, store, store_tile

# Short rows are taken together, up to this many elements.
_LEAST_TILE = 2048


@triton.jit
def _short_rows_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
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
        values = load_tile(x, row, stride, columns, inside)
        scale = tl.rsqrt(tl.sum(values * values, 1)[:, None] / cols + eps)
        store_tile(y, row, cols, columns, inside, values * scale * load(weight, columns, cols))
        tl.store(scales + row, scale, mask=row < rows)


@triton.jit
def _long_rows_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    y: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        x_row, y_row = row_of(x, row, stride), row_of(y, row, cols)
        squares = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, cols, BLOCK):
            values = load(x_row, start + offsets, cols)
            squares += values * values
        scale = tl.rsqrt(tl.sum(squares) / cols + eps)
        for start in range(0, cols, BLOCK):
            at = start + offsets
            store(y_row, at, cols, load(x_row, at, cols) * scale * load(weight, at, cols))
        tl.store(scales + row, scale)


def rms_norm(device: Device, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, cols = matrix_shape(x)
    require(device, (x, (rows, cols)), (weight, (cols,)))
    halves = partial(_forward, device, float(eps)), partial(backward, device)
    return differentiable(device, *halves, dense_rows(x), dense_rows(weight))


def _forward(device: Device, eps: float, x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    rows, cols = x.shape
    y, scales = x.new_empty(x.shape), x.new_empty(rows, dtype=torch.float32)
    arguments = (x, weight, y, scales, x.stride(0), rows, cols, eps)
    grid, options = row_launch(device, x.shape)
    if options.pop("WHOLE_ROW"):
        block = options["BLOCK"]
        together = max(1, _LEAST_TILE // block)
        warps = warps_for(device, together * block, per_thread=32)
        grid = grid_of(device, triton.cdiv(rows, together))
        _short_rows_kernel[grid](*arguments, together, block, num_warps=warps)
    else:
        _long_rows_kernel[grid](*arguments, **options)
    return y, x, weight, scales

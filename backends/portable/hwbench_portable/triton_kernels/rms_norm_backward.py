"""rms_norm's backward pass.

One program for each core takes a share of the rows. Each keeps its own float32 part of the weight's
gradient, and a second kernel adds the parts up, so the bits are the same every time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import dense_rows
from hwbench_portable.triton_kernels.launching import grid_of, row_launch, warps_for
from hwbench_portable.triton_kernels.rows import load, load_tile, row_of, store, store_tile

_LEAST_TILE = 4096
# Shared memory for the tiles of x and dy that the pipeline prefetches.
_AHEAD_BYTES = 48 << 10
_MOST_PARTS_AT_ONCE = 256


@triton.jit
def _short_rows_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    dx: tl.tensor,
    parts: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)[None, :]
    weights = load(weight, columns, cols)
    dw = tl.zeros((ROWS, BLOCK), tl.float32)
    tiles = tl.cdiv(rows, ROWS)
    for done in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        # Last rows first: whatever ran before has left those in the cache.
        row = ((tiles - 1 - done) * ROWS + tl.arange(0, ROWS))[:, None]
        inside = (row < rows) & (columns < cols)
        scale = tl.load(scales + row, mask=row < rows, other=0.0)
        normed = load_tile(x, row, x_stride, columns, inside) * scale
        incoming = load_tile(dy, row, dy_stride, columns, inside)
        dw += incoming * normed
        incoming *= weights
        projection = tl.sum(incoming * normed, 1)[:, None] / cols
        store_tile(dx, row, cols, columns, inside, (incoming - normed * projection) * scale)
    store(row_of(parts, tl.program_id(0), cols), tl.arange(0, BLOCK), cols, tl.sum(dw, 0))


@triton.jit
def _long_rows_kernel(
    dy: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    dx: tl.tensor,
    parts: tl.tensor,
    dy_stride: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    offsets = tl.arange(0, BLOCK)
    dw = row_of(parts, tl.program_id(0), cols)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        dy_row, x_row = row_of(dy, row, dy_stride), row_of(x, row, x_stride)
        products = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, cols, BLOCK):
            at = start + offsets
            products += load(x_row, at, cols) * load(dy_row, at, cols) * load(weight, at, cols)
        scale = tl.load(scales + row)
        projection = tl.sum(products) * scale / cols
        for start in range(0, cols, BLOCK):
            at = start + offsets
            normed, incoming = load(x_row, at, cols) * scale, load(dy_row, at, cols)
            gradient = (incoming * load(weight, at, cols) - normed * projection) * scale
            store(row_of(dx, row, cols), at, cols, gradient)
            store(dw, at, cols, load(dw, at, cols) + incoming * normed)


@triton.jit
def _sum_kernel(
    parts: tl.tensor,
    dw: tl.tensor,
    count: tl.tensor,
    cols: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    for first in range(tl.program_id(0) * BLOCK, cols, tl.num_programs(0) * BLOCK):
        columns = first + tl.arange(0, BLOCK)
        total = tl.zeros((PARTS, BLOCK), tl.float32)
        for start in range(0, count, PARTS):
            part = (start + tl.arange(0, PARTS))[:, None]
            inside = (part < count) & (columns[None, :] < cols)
            total += load_tile(parts, part, cols, columns[None, :], inside)
        store(dw, columns, cols, tl.sum(total, 0))


def backward(
    device: Device, dy: Tensor, x: Tensor, weight: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor]:
    (rows, cols), limits = x.shape, device.limits
    dy, dx, dw = dense_rows(dy), x.new_empty(x.shape), weight.new_empty(cols)
    _, options = row_launch(device, x.shape, tensors_held=2)
    short, block = options.pop("WHOLE_ROW"), options["BLOCK"]
    together = max(1, min(_LEAST_TILE, limits["row_block"] // 2) // block)
    grid = grid_of(device, min(triton.cdiv(rows, together), limits["cores"]))
    parts = (x.new_empty if short else x.new_zeros)((*grid, cols), dtype=torch.float32)
    arguments = (dy, x, weight, scales, dx, parts, dy.stride(0), x.stride(0), rows, cols)
    if short:
        warps = warps_for(device, together * block, per_thread=8)
        stages = min(4, 1 + _AHEAD_BYTES // (2 * together * block * x.element_size()))
        _short_rows_kernel[grid](*arguments, together, block, stages, num_warps=warps)
    else:
        _long_rows_kernel[grid](*arguments, **options)
    added = min(_MOST_PARTS_AT_ONCE, triton.next_power_of_2(len(parts)))
    width = limits["row_block"] // 2 // added
    _sum_kernel[grid_of(device, triton.cdiv(cols, width))](
        parts, dw, len(parts), cols, added, width
    )
    return dx, dw

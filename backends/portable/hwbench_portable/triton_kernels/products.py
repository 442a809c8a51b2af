"""What scaled_matmul, w4a16_matmul and moe share. All multiply x [m, k] by weights [n, k].T.

Their tuning constants are the chip's `ProductTiles`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.chips import ProductTile
from hwbench_portable.product_operands import FP8_BLOCK
from hwbench_portable.triton_kernels.launching import grid_of, warps_for
from hwbench_portable.triton_kernels.rows import load, row_of, store

FP8_SIDE = tl.constexpr(FP8_BLOCK)
# Tiles are taken in groups of this many rows, so that neighbouring programs share operands in L2.
_GROUP = tl.constexpr(8)
_SUMMED_AT_ONCE = 512


@triton.jit
def tile_product(
    x: tl.tensor,
    weights: tl.tensor,
    x_inside: tl.tensor,
    weights_inside: tl.tensor,
    x_scales: tl.tensor,
    weight_scales: tl.tensor,
    x_scale_rows: tl.tensor,
    weight_scale_rows: tl.tensor,
    x_scale_step: tl.tensor,
    weight_scale_step: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
    SWAPPED: tl.constexpr,
) -> tl.tensor:
    """float32 [rows of x, rows of weights], summed over k from `first` to `end`.

    Each operand is a vector of pointers to its rows. Its scales are None, or come with the offset
    of each row's first one; the weights may share one. Scaling each step's sum also moves it out
    of the tensor core, which keeps too few bits of an FP8 total.
    """
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = weights.shape[0]
    if SWAPPED:
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
    else:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(end - first, DEPTH)):
        start = first + step * DEPTH
        if SWAPPED:
            left = _slice_of(weights, weights_inside, start, end, DEPTH, False)
            right = _slice_of(x, x_inside, start, end, DEPTH, True)
        else:
            left = _slice_of(x, x_inside, start, end, DEPTH, False)
            right = _slice_of(weights, weights_inside, start, end, DEPTH, True)
        if x_scales is None:
            total = tl.dot(left, right, total)
        else:
            block = start // FP8_SIDE
            of_x = tl.load(x_scales + x_scale_rows + block * x_scale_step, mask=x_inside, other=0.0)
            of_weights = tl.load(weight_scales + weight_scale_rows + block * weight_scale_step)
            if SWAPPED:
                scales = of_weights[:, None] * of_x[None, :]
            else:
                scales = of_x[:, None] * of_weights[None, :]
            total += tl.dot(left, right) * scales
    if SWAPPED:
        total = tl.trans(total)
    return total


@triton.jit
def _slice_of(
    rows: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    along = start + tl.arange(0, DEPTH)
    if TRANSPOSED:
        rows, inside, along = rows[None, :], inside[None, :], along[:, None]
    else:
        rows, inside, along = rows[:, None], inside[:, None], along[None, :]
    return tl.load(rows + along, mask=inside & (along < end), other=0.0)


@triton.jit
def place_of(
    piece: tl.tensor, m: tl.tensor, n: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Which part of k a piece of work has, and its first row and column."""
    down, across = tl.cdiv(m, ROWS), tl.cdiv(n, COLUMNS)
    tile = piece % (down * across)
    top, in_group = tile // (_GROUP * across) * _GROUP, tile % (_GROUP * across)
    height = tl.minimum(down - top, _GROUP)
    return piece // (down * across), (top + in_group % height) * ROWS, in_group // height * COLUMNS


@triton.jit(do_not_specialize=["parts"])
def _sum_kernel(
    partial: tl.tensor, c: tl.tensor, parts: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> None:
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        at = block * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for part in range(parts):
            total += load(row_of(partial, part, size), at, size)
        store(c, at, size, total)


def tile_for(tiles: Sequence[ProductTile], rows: float, *depths: int) -> ProductTile:
    if any(k % 16 for k in depths):
        # Such rows are loaded an element at a time, and a larger tile's addresses would spill.
        return tiles[0]._replace(depth=32)
    return next((tile for tile in tiles if rows <= tile.up_to), tiles[-1])


@dataclass(frozen=True)
class SplitProduct:
    """Where c has too few tiles to fill the chip, several programs share the k of each.

    They write float32 parts, which a second launch adds up in a fixed order.
    """

    device: Device
    tile: ProductTile
    c: Tensor
    written: Tensor
    """What the kernel writes: c itself, or [parts, m, n]."""
    pieces: int
    span: int
    """How much of k a piece has."""

    @classmethod
    def of(cls, device: Device, tiles: Sequence[ProductTile], c: Tensor, k: int) -> "SplitProduct":
        (m, n), tuning = c.shape, device.limits["products"]
        tile = tile_for(tiles, m, k)
        count = triton.cdiv(m, tile.rows) * triton.cdiv(n, tile.columns)
        wanted = tile.per_core * device.limits["cores"] // count
        parts = max(1, min(wanted, k // tuning.least_depth))
        span = triton.cdiv(k, parts * tile.depth) * tile.depth
        parts = triton.cdiv(k, span)
        written = c if parts == 1 else c.new_empty((parts, m, n), dtype=torch.float32)
        return cls(device, tile, c, written, parts * count, span)

    def result(self) -> Tensor:
        if self.written is not self.c:
            size = self.c.numel()
            _sum_kernel[grid_of(self.device, triton.cdiv(size, _SUMMED_AT_ONCE))](
                *(self.written, self.c, len(self.written), size, _SUMMED_AT_ONCE),
                num_warps=warps_for(self.device, _SUMMED_AT_ONCE, per_thread=4),
            )
        return self.c

"""matmul, for operands with any strides. Programs loop over the tiles of c."""

from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable_product
from hwbench_portable.operands import matrix_shape, require
from hwbench_portable.triton_kernels.launching import grid_of

# Grouped ordering, or L2 swizzling: tiles are taken in groups of this many rows, so that
# neighbouring programs share operands in the cache.
_GROUP_M = 8


@triton.jit
def _kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_row_stride: tl.tensor,
    a_col_stride: tl.tensor,
    b_row_stride: tl.tensor,
    b_col_stride: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    tiles_m, tiles_n = tl.cdiv(m, TILE_M), tl.cdiv(n, TILE_N)
    depth = tl.arange(0, TILE_K)
    for tile in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
        group_start = tile // (GROUP_M * tiles_n) * GROUP_M
        group_rows = tl.minimum(tiles_m - group_start, GROUP_M)
        in_group = tile % (GROUP_M * tiles_n)
        rows = ((group_start + in_group % group_rows) * TILE_M + tl.arange(0, TILE_M))[:, None]
        cols = (in_group // group_rows * TILE_N + tl.arange(0, TILE_N))[None, :]

        a_tile = a + rows.to(tl.int64) * a_row_stride + depth[None, :].to(tl.int64) * a_col_stride
        b_tile = b + depth[:, None].to(tl.int64) * b_row_stride + cols.to(tl.int64) * b_col_stride
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for start in range(0, k, TILE_K):
            left = tl.load(a_tile, mask=(rows < m) & (depth[None, :] < k - start), other=0.0)
            right = tl.load(b_tile, mask=(depth[:, None] < k - start) & (cols < n), other=0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
            a_tile += tl.cast(a_col_stride, tl.int64) * TILE_K
            b_tile += tl.cast(b_row_stride, tl.int64) * TILE_K
        c_tile = c + rows.to(tl.int64) * n + cols
        tl.store(c_tile, total.to(c.dtype.element_ty), mask=(rows < m) & (cols < n))


def matmul(device: Device, a: Tensor, b: Tensor) -> Tensor:
    (m, k), (_, n) = matrix_shape(a), matrix_shape(b)
    require(device, (a, (m, k)), (b, (k, n)))
    return differentiable_product(device, partial(_product, device), a, b)


def _product(device: Device, a: Tensor, b: Tensor) -> Tensor:
    limits, (m, k), n = device.limits, a.shape, b.shape[1]
    tile_m, tile_n, tile_k = limits["matmul_tile"]
    if a.element_size() == 4:
        tile_m, tile_n, tile_k = min(tile_m, 64), min(tile_n, 64), min(tile_k, 32)
    # tl.dot needs 16 a side. A short operand also narrows the tile, so that more programs work.
    tile_m = min(tile_m, max(16, triton.next_power_of_2(m)))
    tile_n = min(tile_n, max(16, triton.next_power_of_2(n)), max(64, 2 * tile_m))
    tiles = triton.cdiv(m, tile_m) * triton.cdiv(n, tile_n)
    c = a.new_empty((m, n))
    _kernel[grid_of(device, tiles)](
        *(a, b, c, m, n, k, *a.stride(), *b.stride(), tile_m, tile_n, tile_k, _GROUP_M),
        num_warps=8 if tile_m * tile_n >= 128 * 128 else 4,
        num_stages=limits["matmul_stages"],
    )
    return c

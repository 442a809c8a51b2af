"""matmul. Programs loop over the tiles of c.

One kernel takes operands with any strides. The other has TMA move the tiles, which needs each
operand's rows or columns to be dense and aligned.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable_product
from hwbench_portable.chips import MatmulTile
from hwbench_portable.operands import matrix_shape, require
from hwbench_portable.triton_kernels.launching import grid_of, has_tma
from hwbench_portable.triton_kernels.products import place_of

# What loading a row or column of a tile is taken to cost, in elements of c.
_LOAD_COST = 32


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
) -> None:
    depth = tl.arange(0, TILE_K)
    for tile in range(
        tl.program_id(0), tl.cdiv(m, TILE_M) * tl.cdiv(n, TILE_N), tl.num_programs(0)
    ):
        _, top, first = place_of(tile, m, n, TILE_M, TILE_N)
        rows, cols = (top + tl.arange(0, TILE_M))[:, None], (first + tl.arange(0, TILE_N))[None, :]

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


@triton.jit(do_not_specialize=["m", "n", "k"])
def _tma_kernel(
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    A_TRANSPOSED: tl.constexpr,
    B_TRANSPOSED: tl.constexpr,
    PERSISTENT: tl.constexpr,
    IN_HALVES: tl.constexpr,
) -> None:
    """a, b and c are tensor descriptors. What lies outside reads as zero, and is not stored."""
    tiles = tl.cdiv(m, TILE_M) * tl.cdiv(n, TILE_N)
    # Flattened, the two loops share a pipeline: a tile's loads start before the last is stored.
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=PERSISTENT):
        _, top, first = place_of(tile, m, n, TILE_M, TILE_N)
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in range(tl.cdiv(k, TILE_K)):
            left = _tile_at(a, top, step * TILE_K, A_TRANSPOSED)
            total = tl.dot(left, _tile_at(b, step * TILE_K, first, B_TRANSPOSED), total)
        if IN_HALVES:
            halves = tl.permute(tl.reshape(total, (TILE_M, 2, TILE_N // 2)), (0, 2, 1))
            low, high = tl.split(halves)
            c.store([top, first], low.to(c.dtype))
            c.store([top, first + TILE_N // 2], high.to(c.dtype))
        else:
            c.store([top, first], total.to(c.dtype))


@triton.jit
def _tile_at(x: tl.tensor, row: tl.tensor, col: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return tl.trans(x.load([col, row])) if TRANSPOSED else x.load([row, col])


def matmul(device: Device, a: Tensor, b: Tensor) -> Tensor:
    (m, k), (_, n) = matrix_shape(a), matrix_shape(b)
    require(device, (a, (m, k)), (b, (k, n)))
    return differentiable_product(device, partial(_product, device), a, b)


def _product(device: Device, a: Tensor, b: Tensor) -> Tensor:
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n))
    fitting = [t for t in device.limits["matmul_tma"] if t.rows <= m and t.columns <= n]
    use_tma = fitting and has_tma(device) and _suits_tma(c)
    if use_tma and all(_suits_tma(x) or _suits_tma(x.mT) for x in (a, b)):
        _launch_with_tma(device, _least_idle(device, fitting, c), a, b, c)
        return c
    tile = _for_few_rows(device, a, b, c) or _fitted(device, c)
    _kernel[grid_of(device, _count(tile, c))](
        *(a, b, c, m, n, k, *a.stride(), *b.stride(), tile.rows, tile.columns, tile.depth),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return c


def _count(tile: MatmulTile, c: Tensor) -> int:
    return triton.cdiv(c.shape[0], tile.rows) * triton.cdiv(c.shape[1], tile.columns)


def _fitted(device: Device, c: Tensor) -> MatmulTile:
    (m, n), (rows, columns, depth) = c.shape, device.limits["matmul_tile"]
    if c.element_size() == 4:
        rows, columns, depth = min(rows, 64), min(columns, 64), min(depth, 32)
    # tl.dot needs 16 a side. A short operand also narrows the tile, so that more programs work.
    rows = min(rows, max(16, triton.next_power_of_2(m)))
    columns = min(columns, max(16, triton.next_power_of_2(n)), max(64, 2 * rows))
    warps = 8 if rows * columns >= 128 * 128 else 4
    return MatmulTile(rows, columns, depth, warps, device.limits["matmul_stages"])


def _for_few_rows(device: Device, a: Tensor, b: Tensor, c: Tensor) -> MatmulTile | None:
    """The widest tile that gives most of the cores a program."""
    tiles = [tile for tile in device.limits["matmul_few_rows"] if len(c) <= tile.rows]
    # Other operands are loaded an element at a time, and a deep tile's addresses would spill.
    in_vectors = all(x.shape[1] % 16 == 0 and _is_aligned(x, 16) for x in (a, c))
    if not (tiles and in_vectors and (_is_aligned(b, 16) or _is_aligned(b.mT, 16))):
        return None
    return next((t for t in tiles if 3 * _count(t, c) >= 2 * device.limits["cores"]), tiles[-1])


def _least_idle(device: Device, tiles: Sequence[MatmulTile], c: Tensor) -> MatmulTile:
    """A smaller tile leaves fewer cores idle in the last wave, but loads more for each product."""

    def cost(tile: MatmulTile) -> int:
        waves = triton.cdiv(_count(tile, c), device.limits["cores"])
        return waves * (tile.rows * tile.columns + _LOAD_COST * (tile.rows + tile.columns))

    return min(tiles, key=cost)


def _is_aligned(x: Tensor, multiple: int) -> bool:
    """Whether x has dense 16-bit rows, which start a multiple of this many elements apart."""
    dense = x.element_size() == 2 and x.stride(1) == 1 and x.stride(0) >= x.shape[1]
    return dense and x.stride(0) % multiple == 0 and x.data_ptr() % 16 == 0


def _suits_tma(x: Tensor) -> bool:
    return _is_aligned(x, 8) and max(*x.shape, x.stride(0)) < 2**31


def _launch_with_tma(device: Device, tile: MatmulTile, a: Tensor, b: Tensor, c: Tensor) -> None:
    count = _count(tile, c)
    programs = min(count, tile.per_core * device.limits["cores"] or count)
    _tma_kernel[grid_of(device, programs)](
        _descriptor(a, tile.rows, tile.depth),
        _descriptor(b, tile.depth, tile.columns),
        _descriptor(c, tile.rows, tile.columns // (2 if tile.stored_in_halves else 1)),
        *(*c.shape, len(b), tile.rows, tile.columns, tile.depth),
        A_TRANSPOSED=not _suits_tma(a),
        B_TRANSPOSED=not _suits_tma(b),
        PERSISTENT=tile.per_core > 0,
        IN_HALVES=tile.stored_in_halves,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _descriptor(x: Tensor, rows: int, columns: int) -> Any:
    """Of x, or of its transpose if that has the dense rows."""
    from triton.tools.tensor_descriptor import TensorDescriptor

    x, block = (x, [rows, columns]) if _suits_tma(x) else (x.mT, [columns, rows])
    return TensorDescriptor(x, list(x.shape), list(x.stride()), block)

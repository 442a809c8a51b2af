"""quant_matvec. A program decodes a tile of weights once, and multiplies it by 16 columns."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.quant_formats import Format, format_named, matvec_shape, require_present
from hwbench_portable.triton_kernels.blocks import decode, decoding, half_at, signed_bytes
from hwbench_portable.triton_kernels.launching import grid_of, warps_for

# tl.dot needs 16 a side.
_COLS, _DEPTH = 16, 128
# Offsets within a tile are 32-bit.
_LONGEST_K = 1 << 26


# Unspecialised, so that one build for each format serves every shape, and the expert layer too.
@triton.jit(do_not_specialize=["rows", "k"])
def _kernel(
    weights: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    span: tl.tensor,
    rows: tl.tensor,
    k: tl.tensor,
    tables: tl.tensor,
    FORMAT: tl.constexpr,
    BLOCK_OCTETS: tl.constexpr,
    BLOCK_BYTES: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    OCTETS: tl.constexpr = DEPTH // 8
    RUNS: tl.constexpr = DEPTH // 32
    first_col, end_col = tl.load(span), tl.load(span + 1)
    row_bytes, x_bytes = k // (8 * BLOCK_OCTETS) * BLOCK_BYTES, k // 32 * 36
    row_tiles = tl.cdiv(rows, ROWS)
    tiles = row_tiles * tl.cdiv(end_col - first_col, COLS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        row, col = tile % row_tiles * ROWS, first_col + tile // row_tiles * COLS
        w_tile = weights + tl.cast(row, tl.int64) * row_bytes
        x_tile = x + tl.cast(col, tl.int64) * x_bytes
        w_part, x_part = tl.arange(0, ROWS * OCTETS)[:, None], tl.arange(0, COLS * RUNS)[:, None]
        w_row = tl.minimum(w_part // OCTETS, rows - 1 - row) * row_bytes
        x_row = tl.minimum(x_part // RUNS, end_col - 1 - col) * x_bytes
        total = tl.zeros((COLS, ROWS), tl.float32)
        for start in range(0, k, DEPTH):
            octet = tl.minimum(start // 8 + w_part % OCTETS, k // 8 - 1)
            block = w_row + octet // BLOCK_OCTETS * BLOCK_BYTES
            w = decode(w_tile, tables, block, octet % BLOCK_OCTETS, FORMAT)

            run = start // 32 + x_part % RUNS
            at = x_row + tl.minimum(run, k // 32 - 1) * 36
            d = tl.where(run < k // 32, half_at(x_tile, at), 0.0)
            a = d * tl.load(x_tile + (at + 4 + tl.arange(0, 32)[None, :])).to(tl.float32)

            a, w = tl.reshape(a, (COLS, DEPTH)), tl.reshape(w, (ROWS, DEPTH))
            total = tl.dot(a, tl.trans(w), total, input_precision="ieee")
        cols, in_row = col + tl.arange(0, COLS)[:, None], row + tl.arange(0, ROWS)[None, :]
        inside = (cols < end_col) & (in_row < rows)
        tl.store(y + cols.to(tl.int64) * rows + in_row, total, mask=inside)


def multiply(
    device: Device, format: Format, weights: Tensor, x: Tensor, y: Tensor, span: Tensor, cols: int
) -> None:
    """Fills rows span[0] to span[1] of y from those of x. `cols` is a guess at their number."""
    rows, k = y.shape[1], x.shape[1] // 36 * 32
    if k > _LONGEST_K:
        raise NotImplementedError(f"needs k of at most {_LONGEST_K}")
    # A chip that runs one program a core has room for a taller tile.
    tile_rows = 32 if device.limits["programs"] <= device.limits["cores"] else 16
    _kernel[grid_of(device, triton.cdiv(rows, tile_rows) * triton.cdiv(cols, _COLS))](
        *(signed_bytes(weights), signed_bytes(x), y, span, rows, k),
        **decoding(format, device.torch_device),
        ROWS=tile_rows,
        COLS=_COLS,
        DEPTH=_DEPTH,
        # With more to a thread, chips that have no float32 matrix unit run out of registers.
        num_warps=warps_for(device, tile_rows * _DEPTH, per_thread=8),
        num_stages=1,
    )


@cache
def _all_of(cols: int, device: str) -> Tensor:
    return torch.tensor([0, cols], dtype=torch.int32, device=device)


def quant_matvec(device: Device, weights: Tensor, x: Tensor, format: str) -> Tensor:
    layout = format_named(format)
    rows, _, cols = matvec_shape(weights, x, layout)
    require_present(device, weights, x)
    y = x.new_empty((cols, rows), dtype=torch.float32)
    multiply(device, layout, weights, x, y, _all_of(cols, device.torch_device), cols)
    return y

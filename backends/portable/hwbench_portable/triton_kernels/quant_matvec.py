"""quant_matvec: y[c, r] = Σ over parts of d·(scale·Σ(code − zero)·x + minimum·Σx).

A program takes ROWS rows and COLS columns, and walks along k, SHARES shares at a time. A share is
the 16 or 32 values of one thread. Tensors are [columns, rows, shares], so a thread decodes a weight
once for all the columns and unpacks x once for all the rows. Threads only meet in the last sum.

Not every chip has a dot product of bytes, so one int32 product takes two values at once: the upper
half of (a + b·2^16)·(y + x·2^16) is a·x + b·y. Several add up before that half can overflow.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.quant_formats import (
    Q8_1,
    BlockFormat,
    format_named,
    matvec_shape,
    require_present,
)
from hwbench_portable.triton_kernels.blocks import as_integers, decode, decoding, has_signed_codes
from hwbench_portable.triton_kernels.fields import from_half
from hwbench_portable.triton_kernels.launching import grid_of, warps_for

# With eight columns, the codebook formats spill registers.
_ROWS, _COLS = 4, 4
# Offsets within a tile are 32-bit.
_LONGEST_K = 1 << 26
_BOTH_HALVES = tl.constexpr(0x00010001)


@triton.jit
def _pair(word: tl.tensor, odd: tl.constexpr, SIGNED: tl.constexpr) -> tl.tensor:
    """The even bytes or the odd, in a half each. Signed ones get 128 added."""
    return (word >> 8 * odd & 255 * _BOTH_HALVES) ^ SIGNED * 128 * _BOTH_HALVES


@triton.jit
def _factor(x_word: tl.tensor, odd: tl.constexpr) -> tl.tensor:
    """A pair of x, swapped. It is also negated, since a half holds −2^15 but not 2^15."""
    pair = _pair(x_word, odd, 1)
    return 128 * _BOTH_HALVES - (pair << 16 | pair >> 16)


@triton.jit
def _upper_half(word: tl.tensor) -> tl.tensor:
    """With what a negative lower half has borrowed from it."""
    return word + (1 << 15) >> 16


# Unspecialised, so that a build serves every shape, and the expert layer too.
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
    HAS_MINIMUMS: tl.constexpr,
    BLOCK_OCTETS: tl.constexpr,
    BLOCK_LENGTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    SHARES: tl.constexpr,
    SHARE_OCTETS: tl.constexpr,
    SCALE_OCTETS: tl.constexpr,
    PAIRS_A_SUM: tl.constexpr,
    SIGNED: tl.constexpr,
) -> None:
    BLOCK_SHARES: tl.constexpr = BLOCK_OCTETS // SHARE_OCTETS
    X_SHARES: tl.constexpr = 4 // SHARE_OCTETS
    first_col, end_col = tl.load(span), tl.load(span + 1)
    shares, x_words = k // (8 * SHARE_OCTETS), k // 32 * 9
    row_length = shares // BLOCK_SHARES * BLOCK_LENGTH
    col_tiles = tl.cdiv(end_col - first_col, COLS)
    # Loads are flat. Given more axes, versions of Triton differ on which one gets the threads.
    w_place, x_place = tl.arange(0, ROWS * SHARES), tl.arange(0, COLS * SHARES)
    for tile in range(tl.program_id(0), col_tiles * tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row, col = tile // col_tiles * ROWS, first_col + tile % col_tiles * COLS
        w_tile = weights + tl.cast(row, tl.int64) * row_length
        x_tile = x + tl.cast(col, tl.int64) * x_words
        w_row = tl.minimum(w_place // SHARES, rows - 1 - row) * row_length
        x_row = tl.minimum(x_place // SHARES, end_col - 1 - col) * x_words
        totals = tl.zeros((COLS, ROWS, SHARES), tl.float32)
        for start in range(0, shares, SHARES):
            # Only the block is clamped, so what follows from a share's place in it never changes.
            w_share, x_share = start + w_place % SHARES, start + x_place % SHARES
            block = w_row + tl.minimum(w_share, shares - 1) // BLOCK_SHARES * BLOCK_LENGTH
            x_block = x_tile + (x_row + tl.minimum(x_share, shares - 1) // X_SHARES * 9)
            less_d = tl.where(x_share < shares, -from_half(tl.load(x_block)), 0.0)
            x_codes = x_block + 1 + x_place % X_SHARES * 4

            for first in tl.static_range(0, SHARE_OCTETS, SCALE_OCTETS):
                sums = tl.zeros((COLS, ROWS, SHARES), tl.int32)
                products = tl.zeros_like(sums)
                x_sums = tl.zeros((COLS, 1, SHARES), tl.int32)
                factors = tl.zeros_like(x_sums)
                for octet in tl.static_range(first, first + SCALE_OCTETS):
                    place = w_place % BLOCK_SHARES * SHARE_OCTETS + octet
                    low, high, zero, its_scale, its_minimum = decode(
                        tables, w_tile + block, place, FORMAT
                    )
                    if octet == first:
                        scale, minimum = its_scale, its_minimum
                    for i in tl.static_range(4):
                        pair = _pair(low if i < 2 else high, i % 2, SIGNED)
                        factor = _factor(tl.load(x_codes + (2 * octet + i // 2)), i % 2)
                        factor = tl.reshape(factor, (COLS, 1, SHARES))
                        products += tl.reshape(pair, (1, ROWS, SHARES)) * factor
                        factors += factor * _BOTH_HALVES
                        if (4 * octet + i + 1) % PAIRS_A_SUM == 0:
                            sums += _upper_half(products - (zero + 128 * SIGNED) * factors)
                            x_sums += _upper_half(factors)
                            products, factors = tl.zeros_like(products), tl.zeros_like(factors)
                d = tl.reshape(less_d, (COLS, 1, SHARES))
                totals += sums.to(tl.float32) * d * tl.reshape(scale, (1, ROWS, SHARES))
                if HAS_MINIMUMS:
                    totals += x_sums.to(tl.float32) * d * tl.reshape(minimum, (1, ROWS, SHARES))
        cols, in_row = col + tl.arange(0, COLS)[:, None], row + tl.arange(0, ROWS)[None, :]
        inside = (cols < end_col) & (in_row < rows)
        tl.store(y + cols.to(tl.int64) * rows + in_row, tl.sum(totals, 2), mask=inside)


def _sharing(format: BlockFormat, tile_cols: int) -> tuple[int, int]:
    """The shares in a step, and the octets in a share. Long ones spread the cost of a scale."""
    if tile_cols > 1:
        # A larger tile would fit neither in registers nor in an Ascend's buffer.
        return 64, 2
    # A thread reads two bytes at a time, which over 6 bits a value scatters long shares' loads.
    return (128, 2) if 8 * format.block_bytes > 6 * format.block_values else (64, 4)


def multiply(
    device: Device,
    format: BlockFormat,
    weights: Tensor,
    x: Tensor,
    y: Tensor,
    span: Tensor,
    cols: int,
) -> None:
    """Fills rows span[0] to span[1] of y from those of x. `cols` is a guess at their number."""
    rows, k = y.shape[1], x.shape[1] // 36 * 32
    if k > _LONGEST_K:
        raise NotImplementedError(f"needs k of at most {_LONGEST_K}")
    tile_cols = _COLS if cols > 1 else 1
    # A chip that runs one program a core has no registers to fit, and room for a larger tile.
    roomy = device.limits["programs"] <= device.limits["cores"]
    # More rows also share the sums of x that the K formats' minimums need.
    shares_sums = cols == 1 and format.has_minimums and format.block_values > Q8_1.block_values
    tile_rows = _ROWS * (2 if roomy or shares_sums else 1)
    shares, share_octets = _sharing(format, tile_cols)
    scale_octets = min(format.scale_values // 8, share_octets)
    _kernel[grid_of(device, triton.cdiv(rows, tile_rows) * triton.cdiv(cols, tile_cols))](
        *(as_integers(weights, format), as_integers(x, Q8_1), y, span, rows, k),
        **decoding(format, device.torch_device),
        ROWS=tile_rows,
        COLS=tile_cols,
        SHARES=shares,
        SHARE_OCTETS=share_octets,
        SCALE_OCTETS=scale_octets,
        PAIRS_A_SUM=min(1 << (128 // format.largest_code).bit_length() - 1, 4 * scale_octets),
        SIGNED=int(has_signed_codes(format)),
        num_warps=warps_for(device, shares, per_thread=1),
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

"""w4a16_matmul, as c.T = weights @ a.T.

wgmma takes only its left operand from registers, so that is where the decoded weights go. A few
rows of a then also fill a tile 16 wide, and not one of 64. The order of k is free, so the weights
are never interleaved: low nibbles meet a's even columns in one product, and high ones the odd.

Each tile of rows decodes the weights again. So for many rows they are decoded once, into memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import aligned, decline_gradients
from hwbench_portable.product_operands import MOST_DECODED_BYTES, W4_GROUPS, require_w4a16_matmul
from hwbench_portable.quant_formats import require_present
from hwbench_portable.triton_kernels.launching import grid_of, warps_for
from hwbench_portable.triton_kernels.matmul import matmul
from hwbench_portable.triton_kernels.products import SplitProduct, place_of
from hwbench_portable.triton_kernels.rows import row_of, store_tile

_DECODED_AT_ONCE = 2048


@triton.jit
def _int4(nibbles: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A nibble in the last bits of 1024 or 128 adds itself to that, with no conversion."""
    if tl.float16 == DTYPE:
        levels = (nibbles & 15 | 0x6400).to(DTYPE, bitcast=True) - 1032.0
    else:
        levels = (nibbles & 15 | 0x4300).to(DTYPE, bitcast=True) - 136.0
    return levels.to(DTYPE)


@triton.jit
def _e2m1(nibbles: tl.tensor) -> tl.tensor:
    """With no branch and no subnormal, which a chip might flush.

    Three bits that count on from bfloat16's 2 give e = 2, 3, 4, 6, 8, 12, 16 and 24. The size is
    the lesser of e / 4 and e / 2 − 1: their mean, less half of their distance. Each step is exact.
    """
    e = (nibbles << 6 & 0x1C0 | 0x4000).to(tl.bfloat16, bitcast=True)
    size = (e * 0.375 - 0.5 - tl.abs(e * 0.125 - 0.5)).to(tl.bfloat16)
    return (size.to(tl.int16, bitcast=True) | nibbles << 12 & -0x8000).to(tl.bfloat16, bitcast=True)


@triton.jit
def _e8m0(scales: tl.tensor) -> tl.tensor:
    """It is a float's exponent, but for its least value, which is a subnormal, and its NaN."""
    byte = scales.to(tl.int16) & 255
    bits = tl.where((byte == 0) | (byte == 255), byte << 7 | 0x40, byte << 7)
    return bits.to(tl.bfloat16, bitcast=True)


@triton.jit
def _weights(nibbles: tl.tensor, scales: tl.tensor, IS_INT4: tl.constexpr) -> tl.tensor:
    """The low four bits of `nibbles`, times `scales`, in the dtype of those."""
    levels = _int4(nibbles, scales.dtype) if IS_INT4 else _e2m1(nibbles)
    return (levels * scales).to(scales.dtype)


@triton.jit
def _added(
    total: tl.tensor, nibbles: tl.tensor, scales: tl.tensor, x: tl.tensor, IS_INT4: tl.constexpr
) -> tl.tensor:
    """total + weights @ x."""
    weights = _weights(nibbles, scales, IS_INT4)
    if weights.dtype == x.dtype:
        total = tl.dot(weights, x, total)
    else:
        # float16 lacks mxfp4's range. Two bfloat16 values hold a float16 exactly.
        wide = x.to(tl.float32)
        high = wide.to(tl.bfloat16)
        low = tl.where(wide == high.to(tl.float32), 0.0, wide - high.to(tl.float32))
        total = tl.dot(weights, low.to(tl.bfloat16), tl.dot(weights, high, total))
    return total


@triton.jit
def _slice_of(
    matrix: tl.tensor,
    rows: tl.tensor,
    height: tl.tensor,
    start: tl.tensor,
    width: tl.tensor,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    along = start + tl.arange(0, LENGTH)[None, :]
    inside = (rows < height) & (along < width)
    return tl.load(row_of(matrix, rows, width) + along, mask=inside, other=0)


@triton.jit(do_not_specialize=["m", "pieces", "steps"])
def _kernel(
    a: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    c: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    groups: tl.tensor,
    pieces: tl.tensor,
    steps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PAIRS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_INT4: tl.constexpr,
) -> None:
    """k is counted in pairs, which are bytes of codes. GROUP of them share a scale."""
    GROUPS: tl.constexpr = (PAIRS + GROUP - 1) // GROUP
    k = groups * GROUP
    for piece in range(tl.program_id(0), pieces, tl.num_programs(0)):
        part, top, left = place_of(piece, m, n, ROWS, COLUMNS)
        rows = top + tl.arange(0, ROWS)[:, None]
        columns = left + tl.arange(0, COLUMNS)[:, None]
        total = tl.zeros((COLUMNS, ROWS), tl.float32)
        for step in range(tl.minimum(steps, tl.cdiv(k, PAIRS) - part * steps)):
            start = (part * steps + step) * PAIRS
            both = _slice_of(codes, columns, n, start, k, PAIRS)
            factors = _slice_of(scales, columns, n, start // GROUP, groups, GROUPS)
            x = _slice_of(a, rows, m, 2 * start, 2 * k, 2 * PAIRS)
            even, odd = tl.split(tl.reshape(x, (ROWS, PAIRS, 2)))
            if not IS_INT4:
                factors = _e8m0(factors)
            spread = tl.broadcast_to(factors[:, :, None], (COLUMNS, GROUPS, PAIRS // GROUPS))
            spread, wide = tl.reshape(spread, (COLUMNS, PAIRS)), both.to(tl.int16)
            total = _added(total, wide, spread, tl.trans(even), IS_INT4)
            total = _added(total, wide >> 4, spread, tl.trans(odd), IS_INT4)
        across = top + tl.arange(0, ROWS)[None, :]
        store_tile(c, part * m + across, n, columns, (across < m) & (columns < n), total)


@triton.jit(do_not_specialize=["groups"])
def _decoding_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    weights: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
    IS_INT4: tl.constexpr,
) -> None:
    """The groups of all rows are counted together."""
    for block in range(tl.program_id(0), tl.cdiv(groups, GROUPS), tl.num_programs(0)):
        group = block * GROUPS + tl.arange(0, GROUPS)[:, None]
        wide = _slice_of(codes, group, groups, 0, GROUP, GROUP).to(tl.int16)
        factors = tl.load(scales + group, mask=group < groups, other=0)
        if not IS_INT4:
            factors = _e8m0(factors)
        pairs = tl.join(_weights(wide, factors, IS_INT4), _weights(wide >> 4, factors, IS_INT4))
        at = group * (2 * GROUP) + tl.arange(0, 2 * GROUP)[None, :]
        tl.store(weights + at, tl.reshape(pairs, (GROUPS, 2 * GROUP)), mask=group < groups)


def w4a16_matmul(device: Device, a: Tensor, codes: Tensor, scales: Tensor, format: str) -> Tensor:
    require_w4a16_matmul(a, codes, scales, format)
    decline_gradients(a, scales)
    require_present(device, a, codes)
    (m, k), n, is_int4 = a.shape, len(codes), format == "int4"
    codes, group = aligned(codes).view(torch.int8), W4_GROUPS[format] // 2
    scales = aligned(scales if is_int4 else scales.view(torch.int8))
    least_rows = device.limits["products"].decoded_from
    holds_weights = (is_int4 or a.dtype == torch.bfloat16) and codes.numel() <= MOST_DECODED_BYTES
    if least_rows is not None and m >= least_rows and holds_weights:
        weights, together = a.new_empty((n, k)), _DECODED_AT_ONCE // group
        _decoding_kernel[grid_of(device, triton.cdiv(scales.numel(), together))](
            *(codes, scales, weights, scales.numel(), together, group, is_int4),
            num_warps=warps_for(device, _DECODED_AT_ONCE, per_thread=16),
        )
        return matmul(device, aligned(a), weights.T)
    split = SplitProduct.of(device, device.limits["products"].w4a16, a.new_empty((m, n)), k)
    tile = split.tile
    _kernel[grid_of(device, split.pieces)](
        *(aligned(a), codes, scales, split.written),
        *(m, n, scales.shape[1], split.pieces, split.span // tile.depth),
        *(tile.rows, tile.columns, tile.depth // 2, group, is_int4),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return split.result()

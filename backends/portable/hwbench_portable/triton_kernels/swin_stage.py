"""swin_stage in one launch. A program takes a window through every step without leaving the chip.

A window's tokens are the 64 rows of each block, row by row. Sizes and shifts are even, so no 2×2
group straddles two windows or the image's border.
"""

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.swin_stage import prepare
from hwbench_portable.triton_kernels.launching import grid_of

_LOG2_E = tl.constexpr(1.4426950408889634)
_SCALE = tl.constexpr(32**-0.5)
# gelu(x) = x / (1 + 2^(x·(_GELU_LINEAR + _GELU_CUBIC·x²)))
_GELU_LINEAR = tl.constexpr(-2.302208198144325)
_GELU_CUBIC = tl.constexpr(-2.302208198144325 * 0.044715)


@triton.jit
def _mirrored(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    last = size - 1
    return last - tl.abs(tl.abs(at) % (2 * last) - last)


@triton.jit
def _pixel(row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """The flat index of the pixel that a read here gets."""
    return _mirrored(row, height) * width + _mirrored(column, width)


@triton.jit
def _within(row: tl.tensor, column: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    return (row >= 0) & (row < height) & (column >= 0) & (column < width)


@triton.jit
def _block(
    first: tl.tensor, STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    return tl.load(first + tl.arange(0, ROWS)[:, None] * STRIDE + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor) -> tl.tensor:
    wide = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 1) * (1 / 64) + 1e-6)
    gain = tl.load(weight + tl.arange(0, 64)).to(tl.float32)
    return (wide * scale[:, None] * gain[None, :]).to(tl.float16)


@triton.jit
def _attention(
    total: tl.tensor,
    own: tl.tensor,
    strips: tl.tensor,
    w_qk: tl.tensor,
    w_v: tl.tensor,
    bias: tl.tensor,
    w_out: tl.tensor,
) -> tl.tensor:
    """Adds to `total`. Blocks are powers of two, so the 96 keys come as 64 and 32."""
    for head in range(2):
        to_keys = _block(w_qk + head * 32, 64, 64, 32)
        keys = tl.dot(own, to_keys).to(tl.float16)
        strip_keys = tl.dot(strips, to_keys).to(tl.float16)
        head_bias = bias + head * 64 * 96
        scores = tl.dot(keys, tl.trans(keys)) * _SCALE + _block(head_bias, 96, 64, 64)
        strip_scores = tl.dot(keys, tl.trans(strip_keys)) * _SCALE
        strip_scores += _block(head_bias + 64, 96, 64, 32)
        highest = tl.maximum(tl.max(scores, 1), tl.max(strip_scores, 1))[:, None] * _LOG2_E
        powers = tl.exp2(scores * _LOG2_E - highest)
        strip_powers = tl.exp2(strip_scores * _LOG2_E - highest)
        share = 1.0 / (tl.sum(powers, 1) + tl.sum(strip_powers, 1))
        powers, strip_powers = powers.to(tl.float16), strip_powers.to(tl.float16)

        to_values = _block(w_v + head * 32, 64, 64, 32)
        mixed = tl.dot(powers, tl.dot(own, to_values).to(tl.float16))
        mixed = tl.dot(strip_powers, tl.dot(strips, to_values).to(tl.float16), mixed)
        mixed = (mixed * share[:, None]).to(tl.float16)
        total = tl.dot(mixed, _block(w_out + head * 32 * 64, 64, 32, 64), total)
    return total


@triton.jit
def _feed_forward(x: tl.tensor, mlp_norm: tl.tensor, w1: tl.tensor, w2: tl.tensor) -> tl.tensor:
    normed = _normed(x, mlp_norm)
    for first in range(0, 256, 64):
        hidden = tl.dot(normed, _block(w1 + first, 256, 64, 64))
        # Squaring a reciprocal root takes fewer instructions than Triton's division does.
        root = tl.rsqrt(1 + tl.exp2(hidden * (hidden * hidden * _GELU_CUBIC + _GELU_LINEAR)))
        x = tl.dot((hidden * root * root).to(tl.float16), _block(w2 + first * 64, 64, 64, 64), x)
    return x


@triton.jit
def _by_group(block: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """From [token, channel] to [2×2 group, corner, channel]."""
    rows = tl.permute(tl.reshape(block, (4, 2, 4, 2 * CHANNELS)), (0, 2, 1, 3))
    return tl.reshape(rows, (16, 4, CHANNELS))


@triton.jit
def _filtered(
    tokens: tl.tensor,
    w_filter: tl.tensor,
    colour: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """gate·filtered, as [token, RGBA]."""
    output, channel = tl.arange(0, 16)[None, :], tl.arange(0, 4)[None, :]
    at = w_filter + tl.arange(0, 64)[:, None] * 12 + output
    logits = tl.dot(tokens, tl.load(at, mask=output < 12, other=0.0))
    highest = tl.max(tl.where(output < 9, logits, float("-inf")), 1)
    total = tl.zeros((64,), tl.float32)
    filtered = tl.zeros((64, 4), tl.float32)
    gates = tl.zeros((64, 4), tl.float32)
    for tap in tl.static_range(9):
        weight = tl.exp2((tl.sum(tl.where(output == tap, logits, 0.0), 1) - highest) * _LOG2_E)
        pixel = _pixel(row + (tap // 3 - 1), column + (tap % 3 - 1), height, width)
        filtered += weight[:, None] * tl.load(colour + pixel[:, None] * 4 + channel)
        total += weight
    for gate in tl.static_range(3):
        logit = tl.sum(tl.where(output == 9 + gate, logits, 0.0), 1)
        gates = tl.where(channel == gate, logit[:, None], gates)
    return filtered / (total[:, None] * (1 + tl.exp2(gates * -_LOG2_E)))


@triton.jit(do_not_specialize=["height", "width", "shift_y", "shift_x"])
def _kernel(
    x: tl.tensor,
    colour: tl.tensor,
    attn_norm: tl.tensor,
    w_qk: tl.tensor,
    w_v: tl.tensor,
    bias: tl.tensor,
    w_out: tl.tensor,
    mlp_norm: tl.tensor,
    w1: tl.tensor,
    w2: tl.tensor,
    w_merge: tl.tensor,
    w_filter: tl.tensor,
    tokens: tl.tensor,
    merged: tl.tensor,
    passed: tl.tensor,
    rest: tl.tensor,
    half: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    shift_y: tl.tensor,
    shift_x: tl.tensor,
    ONE_EACH: tl.constexpr,
) -> None:
    across = tl.cdiv(width + shift_x, 8)
    windows = tl.cdiv(height + shift_y, 8) * across
    # Compilers lift every address out of a real loop, and a GPU has too few registers to keep them.
    for turn in range(1 if ONE_EACH else tl.cdiv(windows - tl.program_id(0), tl.num_programs(0))):
        window = tl.program_id(0) + turn * tl.num_programs(0)
        top, left = window // across * 8 - shift_y, window % across * 8 - shift_x
        token, strip, group = tl.arange(0, 64), tl.arange(0, 32), tl.arange(0, 16)
        channel, rgba = tl.arange(0, 64)[None, :], tl.arange(0, 4)[None, :]
        row, column = top + token // 8, left + token % 8
        pixel, inside = _pixel(row, column, height, width), _within(row, column, height, width)
        side, along = strip // 8 % 2 * 9 - 1, strip % 8
        strip_row = top + tl.where(strip < 16, side, along)
        strip_column = left + tl.where(strip < 16, along, side)
        strip_pixel = _pixel(strip_row, strip_column, height, width)

        own = tl.load(x + pixel[:, None] * 64 + channel)
        strips = _normed(tl.load(x + strip_pixel[:, None] * 64 + channel), attn_norm)
        attended = _attention(
            own.to(tl.float32), _normed(own, attn_norm), strips, w_qk, w_v, bias, w_out
        )
        result = _feed_forward(attended, mlp_norm, w1, w2).to(tl.float16)
        tl.store(tokens + pixel[:, None] * 64 + channel, result, mask=inside[:, None])

        group_row, group_column = top // 2 + group // 4, left // 2 + group % 4
        group_pixel = (group_row * (width // 2) + group_column)[:, None]
        group_inside = _within(group_row, group_column, height // 2, width // 2)[:, None]
        groups = tl.reshape(_by_group(result, 64), (16, 256))
        for first in range(0, 96, 32):
            part = tl.dot(groups, _block(w_merge + first, 96, 256, 32)).to(tl.float16)
            at = merged + group_pixel * 96 + first + tl.arange(0, 32)[None, :]
            tl.store(at, part, mask=group_inside)

        kept = _filtered(result, w_filter, colour, row, column, height, width)
        offsets = pixel[:, None] * 4 + rgba
        remainder = tl.load(colour + offsets) - kept
        tl.store(passed + offsets, kept.to(tl.float16), mask=inside[:, None])
        tl.store(rest + offsets, remainder.to(tl.float16), mask=inside[:, None])
        mean = tl.sum(_by_group(remainder, 4), 1) * 0.25
        tl.store(half + group_pixel * 4 + rgba, mean.to(tl.float16), mask=group_inside)


def swin_stage(
    device: Device, x: Tensor, colour: Tensor, shift: tuple[int, int], **weights: Tensor
) -> tuple[Tensor, ...]:
    stage = prepare(device, x, colour, shift, weights)
    grid = grid_of(device, stage.windows)
    _kernel[grid](
        *(*stage.inputs, *stage.outputs, *stage.geometry),
        ONE_EACH=grid == (stage.windows,),
        num_warps=4,
        num_stages=2,
    )
    return stage.outputs

"""swin_stage in one launch. A program takes a window through every step in on-chip memory.

A window's tokens are the 64 rows of each block, row by row. Sizes and shifts are even, so no 2×2
group straddles two windows or the image's border.

The order of the steps decides whether registers spill. A test compiles it and looks.
"""

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.swin_stage import prepare
from hwbench_portable.triton_kernels.launching import grid_of, warps_for

_LOG2_E = tl.constexpr(1.4426950408889634)
_SCALE = tl.constexpr(32**-0.5)
# gelu(x) = x / (1 + 2^(x·(_GELU_LINEAR + _GELU_CUBIC·x²)))
_GELU_LINEAR = tl.constexpr(-2.302208198144325)
_GELU_CUBIC = tl.constexpr(_GELU_LINEAR.value * 0.044715)


@triton.jit
def _mirrored(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    last = size - 1
    return last - tl.abs(tl.abs(at) % (2 * last) - last)


@triton.jit
def _mirrored_once(at: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Without a division. Correct one step outside the image, and still in it from further out."""
    last = size - 1
    return tl.maximum(last - tl.abs(tl.abs(at) - last), 0)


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
def _projected(own: tl.tensor, strips: tl.tensor, weights: tl.tensor) -> tuple[tl.tensor, ...]:
    """Onto one head. Blocks are powers of two, so the 96 keys come as 64 and 32."""
    block = _block(weights, 64, 64, 32)
    return tl.dot(own, block).to(tl.float16), tl.dot(strips, block).to(tl.float16)


@triton.jit
def _head(
    keys: tl.tensor,
    strip_keys: tl.tensor,
    values: tl.tensor,
    strip_values: tl.tensor,
    bias: tl.tensor,
) -> tl.tensor:
    scores = tl.dot(keys, tl.trans(keys)) * _SCALE + _block(bias, 96, 64, 64)
    strip_scores = tl.dot(keys, tl.trans(strip_keys)) * _SCALE + _block(bias + 64, 96, 64, 32)
    highest = tl.maximum(tl.max(scores, 1), tl.max(strip_scores, 1))[:, None] * _LOG2_E
    powers = tl.exp2(scores * _LOG2_E - highest)
    strip_powers = tl.exp2(strip_scores * _LOG2_E - highest)
    share = 1.0 / (tl.sum(powers, 1) + tl.sum(strip_powers, 1))
    mixed = tl.dot(powers.to(tl.float16), values)
    mixed = tl.dot(strip_powers.to(tl.float16), strip_values, mixed)
    return (mixed * share[:, None]).to(tl.float16)


@triton.jit
def _attention(
    own: tl.tensor,
    strips: tl.tensor,
    w_qk: tl.tensor,
    w_v: tl.tensor,
    bias: tl.tensor,
    w_out: tl.tensor,
) -> tl.tensor:
    # Projecting for both heads first frees the registers that hold the normed tokens.
    keys_0, strip_keys_0 = _projected(own, strips, w_qk)
    keys_1, strip_keys_1 = _projected(own, strips, w_qk + 32)
    values_0, strip_values_0 = _projected(own, strips, w_v)
    values_1, strip_values_1 = _projected(own, strips, w_v + 32)
    mixed_0 = _head(keys_0, strip_keys_0, values_0, strip_values_0, bias)
    mixed_1 = _head(keys_1, strip_keys_1, values_1, strip_values_1, bias + 64 * 96)
    total = tl.dot(mixed_0, _block(w_out, 64, 32, 64))
    return tl.dot(mixed_1, _block(w_out + 32 * 64, 64, 32, 64), total)


@triton.jit
def _feed_forward(
    x: tl.tensor, mlp_norm: tl.tensor, w1: tl.tensor, w2: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    normed = _normed(x, mlp_norm)
    for first in range(0, 256, STEP):
        hidden = tl.dot(normed, _block(w1 + first, 256, 64, STEP))
        # Squaring a reciprocal root takes fewer instructions than Triton's division does.
        root = tl.rsqrt(1 + tl.exp2(hidden * (hidden * hidden * _GELU_CUBIC + _GELU_LINEAR)))
        x = tl.dot((hidden * root * root).to(tl.float16), _block(w2 + first * 64, 64, STEP, 64), x)
    return x


@triton.jit
def _by_group(tokens: tl.tensor) -> tl.tensor:
    """A row for each 2×2 group, with its four tokens side by side."""
    return tl.reshape(tl.permute(tl.reshape(tokens, (4, 2, 4, 128)), (0, 2, 1, 3)), (16, 256))


@triton.jit
def _filtered(
    tokens: tl.tensor,
    w_filter: tl.tensor,
    colour: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """gate·filtered, in the first three of 16 columns, which is the fewest that `tl.dot` gives."""
    tap = tl.arange(0, 16)[None, :]
    if TRANSPOSED:
        output = tl.arange(0, 16)[:, None]
        at, across = w_filter + output + tl.arange(0, 64)[None, :] * 12, tl.trans(tokens)
        logits = tl.trans(tl.dot(tl.load(at, mask=output < 9, other=0.0), across))
        gates = tl.trans(tl.dot(tl.load(at + 9, mask=output < 3, other=0.0), across))
    else:
        at = w_filter + tl.arange(0, 64)[:, None] * 12 + tap
        logits = tl.dot(tokens, tl.load(at, mask=tap < 9, other=0.0))
        gates = tl.dot(tokens, tl.load(at + 9, mask=tap < 3, other=0.0))
    logits = tl.where(tap < 9, logits * _LOG2_E, float("-inf"))
    powers = tl.exp2(logits - tl.max(logits, 1)[:, None])
    # Spare columns read the last tap again, with a weight of 0.
    down, right = tl.minimum(tap, 8) // 3 - 1, tl.minimum(tap, 8) % 3 - 1
    near_row = _mirrored_once(row[:, None] + down, height)
    near = colour + (near_row * width + _mirrored_once(column[:, None] + right, width)) * 4
    filtered = tl.zeros((64, 16), tl.float32)
    for channel in tl.static_range(3):
        total = tl.sum(powers * tl.load(near + channel), 1)
        filtered = tl.where(tap == channel, total[:, None], filtered)
    return filtered / (tl.sum(powers, 1)[:, None] * (1 + tl.exp2(gates * -_LOG2_E)))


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
    STEP: tl.constexpr,
    ONE_EACH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    across = tl.cdiv(width + shift_x, 8)
    windows = tl.cdiv(height + shift_y, 8) * across
    # Compilers hoist every address out of a real loop, and a GPU lacks the registers to keep them.
    for turn in range(1 if ONE_EACH else tl.cdiv(windows - tl.program_id(0), tl.num_programs(0))):
        window = tl.program_id(0) + turn * tl.num_programs(0)
        top, left = window // across * 8 - shift_y, window % across * 8 - shift_x
        token, strip, group = tl.arange(0, 64), tl.arange(0, 32), tl.arange(0, 16)
        channel, rgba = tl.arange(0, 64)[None, :], tl.arange(0, 16)[None, :]
        row, column = top + token // 8, left + token % 8
        pixel, inside = _pixel(row, column, height, width), _within(row, column, height, width)
        side, along = strip // 8 % 2 * 9 - 1, strip % 8
        strip_row = top + tl.where(strip < 16, side, along)
        strip_column = left + tl.where(strip < 16, along, side)
        strip_pixel = _pixel(strip_row, strip_column, height, width)

        own = tl.load(x + pixel[:, None] * 64 + channel)
        strips = _normed(tl.load(x + strip_pixel[:, None] * 64 + channel), attn_norm)
        attended = _attention(_normed(own, attn_norm), strips, w_qk, w_v, bias, w_out)
        # x is read again, so that it holds no registers meanwhile.
        attended += tl.load(x + pixel[:, None] * 64 + channel, mask=inside[:, None], other=0.0)
        result = _feed_forward(attended, mlp_norm, w1, w2, STEP).to(tl.float16)
        tl.store(tokens + pixel[:, None] * 64 + channel, result, mask=inside[:, None])

        group_row, group_column = top // 2 + group // 4, left // 2 + group % 4
        group_pixel = (group_row * (width // 2) + group_column)[:, None]
        group_inside = _within(group_row, group_column, height // 2, width // 2)[:, None]
        groups = _by_group(result)
        for first in range(0, 96, 32):
            part = tl.dot(groups, _block(w_merge + first, 96, 256, 32)).to(tl.float16)
            at = merged + group_pixel * 96 + first + tl.arange(0, 32)[None, :]
            tl.store(at, part, mask=group_inside)

        kept = _filtered(result, w_filter, colour, row, column, height, width, TRANSPOSED)
        offsets, written = pixel[:, None] * 4 + rgba, inside[:, None] & (rgba < 4)
        remainder = tl.load(colour + offsets, mask=written, other=0.0) - kept
        tl.store(passed + offsets, kept.to(tl.float16), mask=written)
        tl.store(rest + offsets, remainder.to(tl.float16), mask=written)
        pairs = tl.sum(tl.reshape(remainder, (4, 2, 128)), 1)
        mean = (tl.sum(tl.reshape(pairs, (16, 2, 16)), 1) * 0.25).to(tl.float16)
        tl.store(half + group_pixel * 4 + rgba, mean, mask=group_inside & (rgba < 4))


def swin_stage(
    device: Device, x: Tensor, colour: Tensor, shift: tuple[int, int], **weights: Tensor
) -> tuple[Tensor, ...]:
    stage = prepare(device, x, colour, shift, weights)
    grid, step = grid_of(device, stage.windows), min(device.limits["matmul_tile"][2], 64)
    _kernel[grid](
        *(*stage.inputs, *stage.outputs, *stage.geometry),
        STEP=step,
        ONE_EACH=grid == (stage.windows,),
        # This keeps Hopper, the chip with TMA, from a 16-column wgmma. With Triton 3.6
        # and 3.7, ptxas 12.8 takes that operand's address from a register that it never set.
        TRANSPOSED=device.limits["copy_engine"],
        # A chip that takes shallow tiles is short of registers, so more threads share the window.
        num_warps=warps_for(device, 64 * 128, per_thread=step),
        num_stages=2 if device.limits["matmul_stages"] > 2 else 1,
    )
    return stage.outputs

"""rope. A program rotates several heads of one token, which share their sines and cosines.

The backward pass is the same rotation in the other direction.
"""

import math
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.autograd import differentiable
from hwbench_portable.operands import require
from hwbench_portable.triton_kernels.launching import block_for, grid_of

_PAIRS_PER_PROGRAM = 2048


@triton.jit
def _kernel(
    x: tl.tensor,
    y: tl.tensor,
    tokens: tl.tensor,
    seq: tl.tensor,
    heads: tl.tensor,
    log2_step: tl.tensor,
    direction: tl.tensor,
    HALF: tl.constexpr,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    pairs = tl.arange(0, PAIRS)[None, None, :]
    frequencies = tl.exp2(pairs * log2_step)
    head_tiles = tl.cdiv(heads, HEADS)
    for tile in range(tl.program_id(0), tl.cdiv(tokens, TOKENS) * head_tiles, tl.num_programs(0)):
        token = (tile // head_tiles * TOKENS + tl.arange(0, TOKENS))[:, None, None]
        head = (tile % head_tiles * HEADS + tl.arange(0, HEADS))[None, :, None]
        at = (token.to(tl.int64) * heads + head) * (2 * HALF) + pairs
        inside = (token < tokens) & (head < heads) & (pairs < HALF)
        u = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
        v = tl.load(x + at + HALF, mask=inside, other=0.0).to(tl.float32)
        angles = (token % seq).to(tl.float32) * frequencies
        cos, sin = tl.cos(angles), tl.sin(angles) * direction
        tl.store(y + at, (u * cos - v * sin).to(y.dtype.element_ty), mask=inside)
        tl.store(y + at + HALF, (v * cos + u * sin).to(y.dtype.element_ty), mask=inside)


def rope(device: Device, x: Tensor, theta: float) -> Tensor:
    if x.dim() != 4 or x.shape[3] % 2 or not theta > 0:
        raise ValueError("needs [batch, seq, heads, head_dim], an even head_dim and theta above 0")
    require(device, (x, x.shape))
    if x.shape[3] > device.limits["row_block"]:
        raise NotImplementedError(f"needs a head_dim of at most {device.limits['row_block']}")
    rotated = partial(_rotated, device, theta)
    return differentiable(device, lambda x: (rotated(1.0, x),), lambda dy: (rotated(-1.0, dy),), x)


def _rotated(device: Device, theta: float, direction: float, x: Tensor) -> Tensor:
    (batch, seq, heads, width), most = x.shape, _PAIRS_PER_PROGRAM
    pairs = block_for(device, width // 2)
    head_tile = max(1, min(triton.next_power_of_2(heads), most // pairs))
    token_tile = max(1, min(most // (pairs * head_tile), triton.next_power_of_2(batch * seq)))
    grid = grid_of(device, triton.cdiv(batch * seq, token_tile) * triton.cdiv(heads, head_tile))
    y = x.new_empty(x.shape)
    _kernel[grid](
        *(x.contiguous(), y, batch * seq, seq, heads, -2 * math.log2(theta) / width, direction),
        *(width // 2, token_tile, head_tile, pairs),
    )
    return y

"""quantize_q8_1. A tile is [blocks, 32 values], and a block is float16 d and s, then its codes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.quant_formats import quantised_shape, require_present
from hwbench_portable.triton_kernels.launching import grid_of

BLOCKS = 64


@triton.jit
def store_q8_1(
    codes: tl.tensor, halves: tl.tensor, first: tl.tensor, count: tl.tensor, values: tl.tensor
) -> None:
    """As `count` blocks from `first` on. `codes` and `halves` are the same memory."""
    block, start = tl.arange(0, values.shape[0])[:, None], tl.cast(first, tl.int64)
    d = tl.max(tl.abs(values), 1)[:, None] / 127.0
    steps = tl.abs(values) / tl.where(d > 0, d, 1.0)
    rounded = tl.floor(steps + 0.5) * tl.where(values < 0, -1.0, 1.0)
    at = codes + start * 36 + (block * 36 + 4 + tl.arange(0, 32)[None, :])
    tl.store(at, rounded.to(tl.int8), mask=block < count)
    head = halves + start * 18 + block * 18
    tl.store(head, d.to(tl.float16), mask=block < count)
    tl.store(head + 1, tl.sum(values, 1)[:, None].to(tl.float16), mask=block < count)


@triton.jit(do_not_specialize=["blocks"])
def _kernel(
    x: tl.tensor, codes: tl.tensor, halves: tl.tensor, blocks: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    block, lane = tl.arange(0, BLOCKS)[:, None], tl.arange(0, 32)[None, :]
    for first in range(tl.program_id(0) * BLOCKS, blocks, tl.num_programs(0) * BLOCKS):
        at = x + tl.cast(first, tl.int64) * 32 + (block * 32 + lane)
        values = tl.load(at, mask=block < blocks - first, other=0.0)
        store_q8_1(codes, halves, first, blocks - first, values)


def quantize_q8_1(device: Device, x: Tensor) -> Tensor:
    blocks, count = x.new_empty(quantised_shape(x), dtype=torch.uint8), x.numel() // 32
    require_present(device, x)
    _kernel[grid_of(device, triton.cdiv(count, BLOCKS))](
        x.contiguous(), blocks.view(torch.int8), blocks.view(torch.float16), count, BLOCKS
    )
    return blocks

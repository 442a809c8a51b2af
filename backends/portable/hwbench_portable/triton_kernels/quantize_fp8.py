"""quantize_fp8. A tile is [groups, 128 values], whichever rows those groups are in."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import aligned, decline_gradients, require
from hwbench_portable.product_operands import FP8_BLOCK, require_quantize_fp8
from hwbench_portable.serving_operands import FP8, FP8_MAX, decline_fp8
from hwbench_portable.triton_kernels.fp8 import as_e4m3
from hwbench_portable.triton_kernels.launching import grid_of, warps_for

_GROUPS = 16
_PER_THREAD = 16
_FP8_MAX = tl.constexpr(FP8_MAX)


@triton.jit(do_not_specialize=["groups"])
def _kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    groups: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tl.cdiv(groups, GROUPS), tl.num_programs(0)):
        group = tl.cast(tile, tl.int64) * GROUPS + tl.arange(0, GROUPS)
        at, inside = group[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], group < groups
        values = tl.load(x + at, mask=inside[:, None], other=0.0).to(tl.float32)
        scale = tl.max(tl.abs(values), 1) / _FP8_MAX
        steps = values / tl.where(scale > 0, scale, 1.0)[:, None]
        tl.store(codes + at, as_e4m3(steps), mask=inside[:, None])
        tl.store(scales + group, scale, mask=inside)


def quantize_fp8(device: Device, x: Tensor) -> tuple[Tensor, Tensor]:
    require_quantize_fp8(x)
    codes = x.new_empty(x.shape, dtype=FP8)
    scales = x.new_empty((len(x), x.shape[1] // FP8_BLOCK), dtype=torch.float32)
    decline_fp8(device, codes)
    decline_gradients(x)
    require(device, (x, x.shape))
    _kernel[grid_of(device, triton.cdiv(scales.numel(), _GROUPS))](
        *(aligned(x), codes, scales, scales.numel(), _GROUPS, FP8_BLOCK),
        num_warps=warps_for(device, _GROUPS * FP8_BLOCK, _PER_THREAD),
    )
    return codes, scales

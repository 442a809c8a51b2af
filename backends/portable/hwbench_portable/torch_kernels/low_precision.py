"""FP8 and 4-bit products for any device: the weights are decoded, and then multiplied."""

import torch
from torch import Tensor

from hwbench_portable.product_operands import (
    FP8_BLOCK,
    W4_GROUPS,
    require_quantize_fp8,
    require_scaled_matmul,
    require_w4a16_matmul,
)
from hwbench_portable.serving_operands import FP8, FP8_MAX


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    require_quantize_fp8(x)
    groups = x.float().unflatten(1, (x.shape[1] // FP8_BLOCK, FP8_BLOCK))
    scales = groups.abs().amax(-1, keepdim=True) / FP8_MAX
    codes = (groups / scales.where(scales != 0, 1)).clamp(-FP8_MAX, FP8_MAX)
    return codes.to(FP8).flatten(1), scales[..., 0]


def decoded_fp8(codes: Tensor, scales: Tensor) -> Tensor:
    """In float32, which is the narrowest dtype that does not round a scaled code much."""
    rows, k = codes.shape[-2:]
    if scales.shape[-2] not in (1, rows):
        scales = scales.repeat_interleave(FP8_BLOCK, -2)[..., :rows, :]
    parts = max(scales.shape[-1], 1)
    return (codes.float().unflatten(-1, (parts, k // parts)) * scales[..., None]).flatten(-2)


def scaled_matmul(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor) -> Tensor:
    require_scaled_matmul(a, a_scales, b, b_scales)
    return (decoded_fp8(a, a_scales) @ decoded_fp8(b, b_scales).T).bfloat16()


def decoded_w4(codes: Tensor, scales: Tensor, format: str) -> Tensor:
    """In the scales' dtype for int4, and for mxfp4 in bfloat16, which holds all of its range."""
    nibbles = torch.stack([codes & 15, codes >> 4], -1).reshape(*scales.shape, W4_GROUPS[format])
    if format == "int4":
        return ((nibbles.to(scales.dtype) - 8) * scales[..., None]).flatten(1)
    size = (nibbles & 7).bfloat16()
    levels = (size / 2).maximum(size - 2).maximum(2 * size - 8)
    # e8m0 is a float's exponent, but for its least value, which is a subnormal, and its NaN.
    bits = (scales.short() << 7).masked_fill((scales == 0), 0x40).masked_fill(scales == 255, 0x7FC0)
    return (levels.where(nibbles < 8, -levels) * bits.view(torch.bfloat16)[..., None]).flatten(1)


def w4a16_matmul(a: Tensor, codes: Tensor, scales: Tensor, format: str) -> Tensor:
    require_w4a16_matmul(a, codes, scales, format)
    weights = decoded_w4(codes, scales, format)
    if weights.dtype != a.dtype:
        return (a.float() @ weights.float().T).to(a.dtype)
    return a.contiguous() @ weights.T

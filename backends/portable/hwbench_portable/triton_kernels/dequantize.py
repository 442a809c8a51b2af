"""dequantize. Rows hold whole blocks, so all of them together are one long row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.quant_formats import decoded_shape, format_named, require_present
from hwbench_portable.triton_kernels.blocks import as_integers, decode, decoding
from hwbench_portable.triton_kernels.launching import grid_of, warps_for

_OCTETS = 512


@triton.jit(do_not_specialize=["blocks"])
def _kernel(
    data: tl.tensor,
    values: tl.tensor,
    blocks: tl.tensor,
    tables: tl.tensor,
    FORMAT: tl.constexpr,
    HAS_MINIMUMS: tl.constexpr,
    BLOCK_OCTETS: tl.constexpr,
    BLOCK_LENGTH: tl.constexpr,
    OCTETS: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = OCTETS // BLOCK_OCTETS
    octet, value = tl.arange(0, OCTETS)[:, None], tl.arange(0, 8)[None, :]
    flat = tl.arange(0, 8 * OCTETS)
    for first in range(tl.program_id(0) * BLOCKS, blocks, tl.num_programs(0) * BLOCKS):
        count, start = tl.minimum(blocks - first, BLOCKS), tl.cast(first, tl.int64)
        block = tl.minimum(octet // BLOCK_OCTETS, count - 1) * BLOCK_LENGTH
        low, high, zero, scale, minimum = decode(
            tables, data + start * BLOCK_LENGTH + block, octet % BLOCK_OCTETS, FORMAT
        )
        codes = tl.where(value < 4, low, high) << 24 - 8 * (value % 4) >> 24
        tile = scale * (codes - zero).to(tl.float32)
        if HAS_MINIMUMS:
            tile += minimum
        at = values + start * (8 * BLOCK_OCTETS) + flat
        tl.store(at, tl.reshape(tile, (8 * OCTETS,)), mask=flat < count * (8 * BLOCK_OCTETS))


def dequantize(device: Device, blocks: Tensor, format: str) -> Tensor:
    layout = format_named(format)
    values = blocks.new_empty(decoded_shape(blocks, layout), dtype=torch.float32)
    require_present(device, blocks)
    _kernel[grid_of(device, triton.cdiv(values.numel(), 8 * _OCTETS))](
        *(as_integers(blocks, layout), values, values.numel() // layout.block_values),
        **decoding(layout, device.torch_device),
        OCTETS=_OCTETS,
        num_warps=warps_for(device, 8 * _OCTETS, per_thread=16),
    )
    return values

"""clip_grad_norm, in three launches: each chunk's squares, their sum, and the scaling.

There are no atomics, so the norm repeats bit for bit.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.training_operands import require_lists, require_settings
from hwbench_portable.triton_kernels.launching import warps_for
from hwbench_portable.triton_kernels.rows import load, store
from hwbench_portable.triton_kernels.tensor_lists import CHUNK, TensorLists, find_chunk, pointer_at

_SUM_BLOCK = 4096


@triton.jit(do_not_specialize=["chunks"])
def _squares_kernel(
    sums: tl.tensor,
    owners: tl.tensor,
    table: tl.tensor,
    chunks: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
        addresses, start, length = find_chunk(owners, table, chunk)
        grad, at = pointer_at(addresses, DTYPE, ALIGNED) + start, tl.arange(0, CHUNK)
        # A load is vectorised only if its length is known to be a multiple of the vector.
        if length == CHUNK:
            values = tl.load(grad + at).to(tl.float32)
            tl.store(sums + chunk, tl.sum(values * values))
        else:
            values = load(grad, at, length)
            tl.store(sums + chunk, tl.sum(values * values))


@triton.jit(do_not_specialize=["chunks"])
def _norm_kernel(
    sums: tl.tensor,
    norm: tl.tensor,
    scale: tl.tensor,
    chunks: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, chunks, BLOCK):
        totals += load(sums, start + tl.arange(0, BLOCK), chunks)
    root = tl.sqrt(tl.sum(totals))
    tl.store(norm, root)
    tl.store(scale, tl.where(root > limit, limit / root, 1.0))


@triton.jit(do_not_specialize=["chunks"])
def _scale_kernel(
    scale: tl.tensor,
    owners: tl.tensor,
    table: tl.tensor,
    chunks: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    factor = tl.load(scale)
    if factor != 1.0:
        for done in range(tl.program_id(0), chunks, tl.num_programs(0)):
            # Last chunks first: the norm has left those in the cache.
            addresses, start, length = find_chunk(owners, table, chunks - 1 - done)
            grad, at = pointer_at(addresses, DTYPE, ALIGNED) + start, tl.arange(0, CHUNK)
            if length == CHUNK:
                tl.store(grad + at, (tl.load(grad + at).to(tl.float32) * factor).to(DTYPE))
            else:
                store(grad, at, length, load(grad, at, length) * factor)


def norm_and_scale(device: Device, lists: TensorLists, max_norm: float) -> tuple[Tensor, Tensor]:
    """Of the first list, and on the device."""
    sums, norm, scale = (
        torch.empty(shape, dtype=torch.float32, device=device.torch_device)
        for shape in ((lists.chunks,), (), ())
    )
    _squares_kernel[lists.grid](sums, **lists.arguments, num_warps=_warps(device))
    limit = float(max_norm) or math.inf
    _norm_kernel[(1,)](sums, norm, scale, lists.chunks, limit, _SUM_BLOCK, num_warps=8)
    return norm, scale


def _warps(device: Device) -> int:
    return warps_for(device, CHUNK.value, per_thread=16)


def clip_grad_norm(device: Device, grads: list[Tensor], max_norm: float) -> Tensor:
    require_settings(max_norm=max_norm)
    require_lists(grads)
    lists = TensorLists(device, grads)
    norm, scale = norm_and_scale(device, lists, max_norm)
    if max_norm:
        _scale_kernel[lists.grid](scale, **lists.arguments, num_warps=_warps(device))
        lists.write_back(0)
    return norm

"""append_kv, for rows and caches whose heads can be moved eight values at a time."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.hopper import TYPES, int32s
from hwbench_cuda.launch import Program, ceil_div, run
from hwbench_portable.operands import aligned, decline_gradients, require
from hwbench_portable.serving_operands import FP8, require_append_kv

_OCTET = 8
# Between these, a scale's reciprocal is a normal float32, and no subnormal value gets a code.
_LEAST_SCALE, _MOST_SCALE = 2.0**-100, 2.0**100


class AppendTiling(NamedTuple):
    threads: int
    octets: int
    apart: bool


class AppendLayout(NamedTuple):
    """The strides are in octets: that of k and v, and then the caches'."""

    page: int
    heads: int
    dim: int
    token_stride: int
    page_stride: int
    slot_stride: int
    head_stride: int


def tiling_for(octets: int, is_fp8: bool, multiprocessors: int) -> AppendTiling:
    streaming = AppendTiling(threads=512, octets=2, apart=False)
    if octets >= 2 * multiprocessors * streaming.threads * streaming.octets:
        return streaming
    # Only latency counts, and a thread that quantises both k and v takes longer.
    return AppendTiling(256, 1, apart=True) if is_fp8 else AppendTiling(128, 1, apart=False)


@lru_cache(maxsize=1024)
def program_for(
    dtype: torch.dtype, is_fp8: bool, layout: AppendLayout, tiling: AppendTiling
) -> Program:
    types = {"element": TYPES[dtype], "stored": "uint2" if is_fp8 else "uint4"}
    return Program.of("append_kv", "", **types, **layout._asdict(), **tiling._asdict())


def append_kv(
    device: CudaDevice,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    k_scale: float,
    v_scale: float,
) -> None:
    require_append_kv(k, v, k_cache, v_cache, slots, k_scale, v_scale)
    require(device, (k, k.shape))
    decline_gradients(k, v, k_cache, v_cache)
    (pages, page_size, heads, dim), is_fp8 = k_cache.shape, k_cache.dtype == FP8
    if k.dtype not in TYPES or dim % _OCTET:
        raise NotImplementedError(f"needs 16-bit rows, and a head_dim in multiples of {_OCTET}")
    if not all(_LEAST_SCALE < scale < _MOST_SCALE for scale in (k_scale, v_scale)):
        raise NotImplementedError("needs scales between 2^-100 and 2^100")
    token_stride, head_stride = _shared_strides(k, v)
    # Other strides may follow the count of tokens, and each would cost a compilation.
    if head_stride * _OCTET != dim or token_stride < heads * head_stride:
        raise NotImplementedError("needs each token's heads side by side")
    layout = AppendLayout(page_size, heads, dim, token_stride, *_shared_strides(k_cache, v_cache))
    octets = k.numel() // _OCTET
    tiling = tiling_for(octets, is_fp8, device.multiprocessors)
    run(
        *(device, program_for(k.dtype, is_fp8, layout, tiling)),
        *((ceil_div(octets, tiling.threads * tiling.octets), 1 + tiling.apart), tiling.threads),
        *(aligned(slots), k, v, k_cache, v_cache),
        *int32s(octets - 1, pages * page_size),
        *(np.float32(1 / float(scale)) for scale in (k_scale, v_scale)),
    )


def _shared_strides(first: Tensor, second: Tensor) -> list[int]:
    """All but the last, in octets. An axis of one, which may have any, counts as dense."""
    strides, dense = [], first.shape[-1]
    fits = all(x.stride(-1) == 1 and x.data_ptr() % 16 == 0 for x in (first, second))
    for axis in reversed(range(first.dim() - 1)):
        one, other = (x.stride(axis) if x.shape[axis] > 1 else dense for x in (first, second))
        fits &= one == other and one % _OCTET == 0
        strides.append(one // _OCTET)
        dense = one * first.shape[axis]
    if not fits:
        raise NotImplementedError("needs k and v with the same strides, and heads on 16 bytes")
    return strides[::-1]

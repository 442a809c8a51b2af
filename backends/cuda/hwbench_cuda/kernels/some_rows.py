"""The wgmma launch with the weights on the left, which scaled_matmul and w4a16_matmul share."""

from functools import cache, lru_cache
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.hopper import (
    BAND,
    MOST_SHARED_BYTES,
    ROW_BYTES,
    TYPES,
    WARPGROUP,
    Scaled,
    int32s,
    scales_of,
    tensor_map,
)
from hwbench_cuda.kernels.wgmma import wgmma
from hwbench_cuda.launch import Program, ceil_div, run

MOST_TOKENS = 64
# The share of SMs that clusters of each size are sure to fill. One must fit one part of the chip.
_USABLE = {1: 1, 2: 1, 4: 0.7, 8: 0.5}


class SomeRowsTiling(NamedTuple):
    tokens: int
    groups: int
    split: int


@lru_cache(maxsize=4096)
def tiling_for(is_int4: bool, m: int, n: int, steps: int, multiprocessors: int) -> SomeRowsTiling:
    tokens = min(max(8, 1 << (m - 1).bit_length()), MOST_TOKENS)

    def cost(tiling: SomeRowsTiling) -> float:
        """In steps. A step of int4 is mostly waiting, so a third warpgroup adds little to it."""
        blocks = ceil_div(m, tokens) * ceil_div(n, BAND * tiling.groups) * tiling.split
        waves = ceil(blocks / (multiprocessors * _USABLE[tiling.split]))
        own = ceil_div(steps, tiling.split) * (1.2 if tiling.groups == 3 else 1)
        return waves * (own + 3 + (tiling.split > 1))

    groups = (2, 3) if is_int4 and tokens < MOST_TOKENS else (2,)
    choices = (SomeRowsTiling(tokens, count, split) for count in groups for split in _USABLE)
    return min((tiling for tiling in choices if 4 * tiling.groups % tiling.split == 0), key=cost)


def _stages_and_bytes(is_int4: bool, tiling: SomeRowsTiling) -> tuple[int, int]:
    rows = BAND * tiling.groups
    of_x = tiling.tokens * (4 * ROW_BYTES if is_int4 else ROW_BYTES + 4)
    a_stage = rows * ROW_BYTES + of_x + 32
    once = 4 * rows * tiling.tokens * (tiling.split - 1) // tiling.split + 32
    # With more in flight, the first stage comes later and the last no sooner.
    stages = min((MOST_SHARED_BYTES - once) // a_stage, 4 if is_int4 else 5)
    return stages, stages * a_stage + once


@cache
def program_for(
    is_int4: bool, dtype: torch.dtype, tiling: SomeRowsTiling, by_block: bool
) -> Program:
    """`dtype` is the result's."""
    stages, shared_bytes = _stages_and_bytes(is_int4, tiling)
    return Program.of(
        "some_rows",
        wgmma("product", TYPES[dtype] if is_int4 else "E4M3", tiling.tokens, is_int4),
        is_int4=is_int4,
        element=TYPES[dtype],
        by_block=by_block,
        stages=stages,
        shared_bytes=shared_bytes,
        **tiling._asdict(),
    )


def multiply_some_rows(
    device: CudaDevice, x: Scaled, weights: Scaled, c: Tensor, by_block: bool = True
) -> None:
    (m, n), is_int4, row_bytes = c.shape, x.scales is None, weights.values.shape[1]
    tiling = tiling_for(is_int4, m, n, ceil_div(row_bytes, ROW_BYTES), device.multiprocessors)
    blocks = ceil_div(m, tiling.tokens) * ceil_div(n, BAND * tiling.groups) * tiling.split
    int32s(blocks, n + BAND * tiling.groups, 8 * row_bytes)
    run(
        *(device, program_for(is_int4, c.dtype, tiling, by_block)),
        *((blocks,), (tiling.groups + 1) * WARPGROUP),
        tensor_map(x.values.view(torch.uint8), min(m, tiling.tokens), ROW_BYTES),
        tensor_map(weights.values, BAND * tiling.groups, ROW_BYTES),
        *(scales_of(x.scales), scales_of(weights.scales), c),
        *int32s(m, n, row_bytes),
        shared_bytes=_stages_and_bytes(is_int4, tiling)[1],
    )

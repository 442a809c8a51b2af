"""The launch of either wgmma product of an expert layer, over entries that are sorted."""

from functools import cache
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

_GROUPS = 2


class ExpertTiling(NamedTuple):
    tokens: int
    bands: int
    most_stages: int


class Routing(NamedTuple):
    """What sort_entries.cu writes."""

    order: Tensor
    runs: Tensor
    top_k: int


def _stages_and_bytes(tiling: ExpertTiling, dtype: torch.dtype) -> tuple[int, int]:
    scales = tiling.tokens if dtype.itemsize == 1 else 0
    a_stage = (BAND * _GROUPS * tiling.bands + tiling.tokens) * ROW_BYTES + 4 * scales + 32
    once = 32 * (scales + 1)
    stages = min((MOST_SHARED_BYTES - once) // a_stage, tiling.most_stages)
    return stages, stages * a_stage + once


@cache
def program_for(is_down: bool, dtype: torch.dtype, tiling: ExpertTiling) -> Program:
    stages, shared_bytes = _stages_and_bytes(tiling, dtype)
    return Program.of(
        "expert_matmul",
        wgmma("product", TYPES[dtype], tiling.tokens),
        is_down=is_down,
        element=TYPES[dtype],
        tokens=tiling.tokens,
        groups=_GROUPS,
        bands=tiling.bands,
        stages=stages,
        shared_bytes=shared_bytes,
    )


def multiply_by_experts(
    device: CudaDevice,
    is_down: bool,
    tiling: ExpertTiling,
    x: Scaled,
    weights: Scaled,
    out: Scaled,
    routing: Routing,
) -> None:
    """The weights of all experts are one matrix."""
    width, dtype, matrix = out.values.shape[1], x.values.dtype, weights.values.view(torch.uint8)
    columns = BAND * _GROUPS * (tiling.bands if is_down else 1)
    pieces = (len(routing.runs) - 1) * ceil_div(width, columns)
    int32s(2 * pieces, len(matrix) + 2 * columns)
    run(
        *(device, program_for(is_down, dtype, tiling)),
        *((min(pieces, device.multiprocessors),), (_GROUPS + 1) * WARPGROUP),
        *(tensor_map(matrix, BAND, ROW_BYTES), x.values),
        *(scales_of(x.scales), scales_of(weights.scales), *out, routing.order, routing.runs),
        *int32s(width, matrix.shape[1], routing.top_k),
        shared_bytes=_stages_and_bytes(tiling, dtype)[1],
    )

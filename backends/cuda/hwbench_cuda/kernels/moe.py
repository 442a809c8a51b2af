"""moe. A few tokens take two mat-vec launches. More are sorted by expert, and go through wgmma.

An entry is one of a token's choices. Every grid follows from the shapes, so the host never learns
a count.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.expert_matmul import ExpertTiling, Routing, multiply_by_experts
from hwbench_cuda.kernels.hopper import TYPES, Scaled, int32s
from hwbench_cuda.launch import Program, ceil_div, run
from hwbench_portable.operands import aligned, decline_gradients
from hwbench_portable.product_operands import FP8_BLOCK, require_moe
from hwbench_portable.quant_formats import require_present
from hwbench_portable.serving_operands import FP8

SORT, SUM = Program("sort_entries"), Program("sum_entries")
# The sort has a thread for each expert.
_SORT_THREADS, _SUM_THREADS = 1024, 128
_FEW_TOKENS = 2
# The lengths of run that wgmma is built for. In FP8 the sums take twice the registers.
_RUNS, _LONGEST_FP8_RUN = (8, 16, 32, 64, 96, 160), 64


class MatvecTiling(NamedTuple):
    rows: int
    steps: int
    """Of 512 bytes a row, that are loaded at once."""
    warps: int
    blocks: int
    """That an SM holds."""


# By whether it is the second product, and whether it is in FP8.
MATVEC = {
    (False, False): MatvecTiling(2, 4, 8, 3),
    (False, True): MatvecTiling(2, 4, 8, 3),
    (True, False): MatvecTiling(8, 3, 8, 2),
    (True, True): MatvecTiling(8, 1, 8, 2),
}


def moe(
    device: CudaDevice,
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    weights: Tensor,
    ids: Tensor,
    x_scales: Tensor | None,
    gate_up_scales: Tensor | None,
    down_scales: Tensor | None,
) -> Tensor:
    require_moe(x, w_gate_up, w_down, weights, ids, x_scales, gate_up_scales, down_scales)
    decline_gradients(x, w_gate_up, w_down, weights, x_scales, gate_up_scales, down_scales)
    require_present(device, x)
    experts, hidden, ff = w_down.shape
    if hidden % 8 or ff % 8 or experts > _SORT_THREADS:
        raise NotImplementedError(
            f"needs hidden and ff in multiples of 8, and at most {_SORT_THREADS} experts"
        )
    int32s(2 * ids.numel(), experts * max(2 * ff, hidden))
    layer = _by_matvec if len(x) <= _FEW_TOKENS and ids.numel() < 2**16 else _by_sorting
    y = x.new_empty(x.shape, dtype=torch.bfloat16)
    operands = (x, x_scales), (w_gate_up, gate_up_scales), (w_down, down_scales)
    first, gate_up, down = (
        Scaled(_as_matrix(values), None if scales is None else _as_matrix(scales))
        for values, scales in operands
    )
    layer(device, first, gate_up, down, aligned(weights), aligned(ids), experts, y)
    return y


def _as_matrix(tensor: Tensor) -> Tensor:
    return aligned(tensor).flatten(0, -2)


@cache
def matvec_program(dtype: torch.dtype, is_down: bool, k: int, tiling: MatvecTiling) -> Program:
    sizes = {"k": k, **tiling._asdict()}
    return Program.of("expert_matvec", "", element=TYPES[dtype], is_down=is_down, **sizes)


def _by_matvec(
    device: CudaDevice,
    x: Scaled,
    gate_up: Scaled,
    down: Scaled,
    weights: Tensor,
    ids: Tensor,
    experts: int,
    y: Tensor,
) -> None:
    (tokens, top_k), hidden, ff, dtype = ids.shape, y.shape[1], down.values.shape[1], x.values.dtype
    sizes = int32s(experts, hidden, ff, top_k)
    middle = y.new_empty((ids.numel(), ff), dtype=torch.float32 if dtype == FP8 else y.dtype)
    tiling = MATVEC[False, dtype == FP8]
    run(
        *(device, matvec_program(dtype, False, hidden, tiling)),
        *((ceil_div(2 * ff, tiling.rows * tiling.warps), ids.numel()), 32 * tiling.warps),
        *(*x, *gate_up, ids, middle, *sizes),
    )
    tiling = MATVEC[True, dtype == FP8]
    run(
        *(device, matvec_program(dtype, True, ff, tiling)),
        *((hidden // tiling.rows, tokens), 32 * tiling.warps),
        *(middle, weights, *down, ids, y, *sizes),
    )


def tilings_for(mean_entries: float, is_fp8: bool) -> tuple[ExpertTiling, ExpertTiling]:
    """For the two products. A run holds the entries of nearly any expert, if routing is random."""
    widths = [width for width in _RUNS if width <= _LONGEST_FP8_RUN or not is_fp8]
    wanted = mean_entries + 2.8 * mean_entries**0.5
    tokens = next((width for width in widths if width >= wanted), widths[-1])
    first = ExpertTiling(tokens, 2, 4)
    return first, first if is_fp8 else ExpertTiling(tokens, 1, 8)


def _by_sorting(
    device: CudaDevice,
    x: Scaled,
    gate_up: Scaled,
    down: Scaled,
    weights: Tensor,
    ids: Tensor,
    experts: int,
    y: Tensor,
) -> None:
    (tokens, top_k), hidden, ff, dtype = ids.shape, y.shape[1], down.values.shape[1], x.values.dtype
    entries = ids.numel()
    first, second = tilings_for(entries / experts, dtype == FP8)
    most_runs = min(entries // first.tokens + experts, entries)
    routing = Routing(ids.new_empty(entries), ids.new_empty((1 + most_runs, 4)), top_k)
    sizes = int32s(entries, experts, first.tokens)
    run(
        device,
        SORT,
        (min(ceil_div(entries, _SORT_THREADS), 32),),
        _SORT_THREADS,
        ids,
        routing.order,
        routing.runs,
        *sizes,
    )

    scales = weights.new_empty((entries, ff // FP8_BLOCK)) if dtype == FP8 else None
    middle, parts = (
        Scaled(x.values.new_empty((entries, ff)), scales),
        y.new_empty((entries, hidden)),
    )
    multiply_by_experts(device, False, first, x, gate_up, middle, routing)
    multiply_by_experts(device, True, second, middle, down, Scaled(parts), routing)
    run(
        *(device, SUM, (tokens, ceil_div(hidden // 8, _SUM_THREADS)), _SUM_THREADS),
        *(parts, weights, ids, y),
        *int32s(hidden // 8, top_k, experts),
    )

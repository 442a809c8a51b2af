from functools import lru_cache

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.launch import LARGEST_CLUSTER, RowBuild, launch, threads_for
from hwbench_portable.operands import sum_lstm_operands, vector_width


def sum_lstm(
    device: CudaDevice,
    states: Tensor,
    z4: Tensor,
    prev_cell: Tensor,
    w_cell: Tensor | None,
    b_cell: Tensor | None,
    w_state: Tensor | None,
    b_state: Tensor | None,
    alpha: float,
    eps_cell: float,
    eps_state: float,
) -> tuple[Tensor, Tensor]:
    optional = (w_cell, b_cell, w_state, b_state)
    by_row, weights = sum_lstm_operands(device, states, z4, prev_cell, *optional)
    batch, dim = prev_cell.shape
    h, c = prev_cell.new_empty(batch, dim), prev_cell.new_empty(batch, dim)
    vector = vector_width(dim, [*by_row, *weights])
    spare = min(device.multiprocessors // batch, LARGEST_CLUSTER)
    build = choose_build(h.dtype, dim, vector, spare, has_clusters=device.capability >= (9, 0))
    strides = (tensor.stride(0) for tensor in by_row)
    scalars = map(float, (1 / dim, alpha, eps_cell, eps_state))
    launch(device, build, batch, *by_row, *weights, h, c, *strides, dim, *scalars)
    return h, c


@lru_cache(maxsize=1024)
def choose_build(
    dtype: torch.dtype, dim: int, vector: int, multiprocessors_a_row: int, has_clusters: bool
) -> RowBuild:
    threads, cluster = threads_for(dim, vector), 1
    # Split a row to keep blocks small, and further while the batch leaves SMs idle.
    while has_clusters and cluster < LARGEST_CLUSTER:
        if threads <= (128 if 2 * cluster <= multiprocessors_a_row else 256):
            break
        threads, cluster = threads // 2, cluster * 2
    if threads > 512:
        return RowBuild("sum_lstm", dtype, vector, 512, packs=0)
    return RowBuild("sum_lstm", dtype, vector, threads, 1, cluster)

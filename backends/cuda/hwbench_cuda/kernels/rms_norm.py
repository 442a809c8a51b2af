from functools import lru_cache

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.launch import RowBuild, launch, threads_for
from hwbench_portable.operands import (
    decline_gradients,
    dense_rows,
    matrix_shape,
    require,
    vector_width,
)


def rms_norm(device: CudaDevice, x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, cols = matrix_shape(x)
    require(device, (x, (rows, cols)), (weight, (cols,)))
    decline_gradients(x, weight)
    x, weight, y = dense_rows(x), dense_rows(weight), x.new_empty(x.shape)
    build = choose_build(x.dtype, cols, vector_width(cols, [x, weight]))
    launch(device, build, rows, x, weight, y, x.stride(0), cols, float(eps))
    return y


@lru_cache(maxsize=1024)
def choose_build(dtype: torch.dtype, cols: int, vector: int) -> RowBuild:
    for packs in (4, 8):
        threads = threads_for(cols, vector * packs)
        if threads <= 512:
            return RowBuild("rms_norm", dtype, vector, threads, packs)
    return RowBuild("rms_norm", dtype, vector, 1024, packs=0)

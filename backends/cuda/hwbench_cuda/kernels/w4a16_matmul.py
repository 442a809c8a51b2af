"""w4a16_matmul: int4 on wgmma where that gains, and the rest on mma.sync."""

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.few_rows import MOST_ROWS, multiply_few_rows
from hwbench_cuda.kernels.hopper import Scaled
from hwbench_cuda.kernels.some_rows import multiply_some_rows
from hwbench_portable.operands import aligned, decline_gradients
from hwbench_portable.product_operands import require_w4a16_matmul
from hwbench_portable.quant_formats import require_present

_FEW_ROWS = 8


def w4a16_matmul(
    device: CudaDevice, a: Tensor, codes: Tensor, scales: Tensor, format: str
) -> Tensor:
    require_w4a16_matmul(a, codes, scales, format)
    decline_gradients(a, scales)
    require_present(device, a, codes)
    c = a.new_empty((len(a), len(codes)))
    x, weights = Scaled(aligned(a)), Scaled(aligned(codes), scales.contiguous())
    if format == "int4" and len(a) > _FEW_ROWS and len(codes) % 4 == 0:
        multiply_some_rows(device, x, weights, c)
    elif len(a) <= MOST_ROWS and (format == "int4" or a.dtype == torch.bfloat16):
        multiply_few_rows(device, format, x.values, weights, c)
    else:
        raise NotImplementedError(
            f"needs bfloat16 for mxfp4, and past {MOST_ROWS} rows int4 with n in multiples of 4"
        )
    return c

"""scaled_matmul. With few rows of a, or few tiles of c, the weights are wgmma's left operand."""

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.fp8_matmul import multiply_many_rows
from hwbench_cuda.kernels.hopper import Scaled
from hwbench_cuda.kernels.some_rows import MOST_TOKENS, multiply_some_rows
from hwbench_cuda.launch import ceil_div
from hwbench_portable.operands import aligned, decline_gradients
from hwbench_portable.product_operands import FP8_BLOCK, require_scaled_matmul
from hwbench_portable.quant_formats import require_present


def scaled_matmul(
    device: CudaDevice, a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor
) -> Tensor:
    require_scaled_matmul(a, a_scales, b, b_scales)
    decline_gradients(a, a_scales, b, b_scales)
    require_present(device, a, b)
    (m, k), n = a.shape, len(b)
    if k % 16 or n % 8:
        raise NotImplementedError("needs k in multiples of 16, and n in multiples of 8")
    c = a.new_empty((m, n), dtype=torch.bfloat16)
    by_block = b_scales.shape not in ((n, 1), (1, 1))
    tiles = ceil_div(m, MOST_TOKENS) * ceil_div(n, FP8_BLOCK)
    is_small = m <= MOST_TOKENS or 4 * tiles <= device.multiprocessors
    multiply = multiply_some_rows if is_small else multiply_many_rows
    multiply(device, Scaled(aligned(a), a_scales), Scaled(aligned(b), b_scales), c, by_block)
    return c

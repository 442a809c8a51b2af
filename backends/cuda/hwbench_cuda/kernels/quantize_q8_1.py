import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.launch import Program, ceil_div, run
from hwbench_portable.operands import aligned
from hwbench_portable.quant_formats import Q8_1, quantised_shape, require_present

_THREADS = 256
PLAIN, GATED = (Program("quantize_q8_1", (("THREADS", _THREADS), ("GATED", n))) for n in (0, 1))


def quantize_q8_1(device: CudaDevice, x: Tensor) -> Tensor:
    rows = quantised_shape(x)[0]
    require_present(device, x)
    return quantised(device, PLAIN, aligned(x), rows, x.shape[1])


def quantised(device: CudaDevice, program: Program, x: Tensor, rows: int, k: int) -> Tensor:
    blocks, quads = x.new_empty((rows, Q8_1.row_bytes(k)), dtype=torch.uint8), rows * k // 4
    run(device, program, (ceil_div(quads, _THREADS),), _THREADS, x, blocks, quads, k // 4)
    return blocks

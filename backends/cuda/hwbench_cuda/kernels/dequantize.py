from functools import cache

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.formats import UNIT_VALUES, macros, on_multiples, tables
from hwbench_cuda.launch import Program, run
from hwbench_portable.quant_formats import decoded_shape, format_named, require_present

_THREADS = 64


def dequantize(device: CudaDevice, blocks: Tensor, format: str) -> Tensor:
    values = blocks.new_empty(decoded_shape(blocks, format_named(format)), dtype=torch.float32)
    require_present(device, blocks)
    grid = (-(-values.numel() // (_THREADS * UNIT_VALUES)),)
    operands = on_multiples(blocks.reshape(-1), 2), values, tables(format, device.torch_device)
    run(device, program_for(format), grid, _THREADS, *operands, values.numel() // 32)
    return values


@cache
def program_for(format: str) -> Program:
    return Program("dequantize", (*macros(format).items(), ("THREADS", _THREADS)))

from functools import cache

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.formats import UNIT_VALUES, block_alignment, macros, on_multiples, tables
from hwbench_cuda.launch import Program, ceil_div, run
from hwbench_portable.quant_formats import decoded_shape, format_named, require_present

_THREADS, _PACKED_THREADS = 64, 256


def dequantize(device: CudaDevice, blocks: Tensor, format: str) -> Tensor:
    layout = format_named(format)
    values = blocks.new_empty(decoded_shape(blocks, layout), dtype=torch.float32)
    require_present(device, blocks)
    operands = [on_multiples(blocks.reshape(-1), block_alignment(format)), values]
    if layout.packed:
        threads, values_a_thread = _PACKED_THREADS, 8
    else:
        threads, values_a_thread = _THREADS, UNIT_VALUES
        operands.append(tables(format, device.torch_device))
    grid = (ceil_div(values.numel(), threads * values_a_thread),)
    run(device, program_for(format), grid, threads, *operands, values.numel() // 32)
    return values


@cache
def program_for(format: str) -> Program:
    if format_named(format).packed:
        return Program("dequantize_packed", (*macros(format).items(), ("THREADS", _PACKED_THREADS)))
    return Program("dequantize", (*macros(format).items(), ("THREADS", _THREADS)))

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.formats import on_multiples, tables
from hwbench_cuda.kernels.product_plan import Product, alignment_of, plan
from hwbench_cuda.launch import Program, run
from hwbench_portable.quant_formats import Q8_1, format_named, matvec_shape, require_present

PROGRAM = Program("quant_matvec")
_MOST_PASSES = 65535
# Offsets within a tile have 32 bits.
_MOST_STRIDE = 2**27


def quant_matvec(
    device: CudaDevice, weights: Tensor, x: Tensor, format: str, *, per_column: bool = False
) -> Tensor:
    rows, k, cols = matvec_shape(weights, x, format_named(format))
    require_present(device, weights, x)
    weights, x = on_multiples(weights, 2), on_multiples(x, 4)
    # A read may run on into the next row, so that must lie after this one.
    if not weights.shape[1] <= weights.stride(0) < _MOST_STRIDE:
        weights = weights.clone(memory_format=torch.contiguous_format)
    alignment = alignment_of(format, weights.data_ptr(), weights.stride(0))
    product = Product(format, rows, k, cols, alignment)
    chosen = plan(PROGRAM, product, per_column, device.multiprocessors, device.shared_bytes)
    passes = -(-cols // chosen.columns)
    if passes > _MOST_PASSES:
        raise NotImplementedError("it has too many columns for one launch")
    y = x.new_empty((cols, rows), dtype=torch.float32)
    run(
        *(device, chosen.program, (chosen.blocks, passes), chosen.threads),
        *(weights, x, y, tables(format, device.torch_device), weights.stride(0), x.stride(0)),
        *(rows, k // Q8_1.block_values, cols, *chosen.sharing),
        shared_bytes=chosen.shared_bytes,
    )
    return y

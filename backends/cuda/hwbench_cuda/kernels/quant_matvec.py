"""quant_matvec, by the kernel that suits the format and the number of columns."""

import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels import streamed_plan
from hwbench_cuda.kernels.formats import block_alignment, on_multiples, tables, unit_alignment
from hwbench_cuda.kernels.product_plan import Product, alignment_of, plan
from hwbench_cuda.kernels.quant_matmul import multiply_prompt
from hwbench_cuda.launch import Program, ceil_div, run
from hwbench_portable.quant_formats import Q8_1, format_named, matvec_shape, require_present

PROGRAM, STREAMED = Program("quant_matvec"), Program("streamed_matvec")
# With more, a pass over the weights for every eight is slower than the kernel for prompts.
_MOST_IN_PASSES = 24
# Offsets within a tile have 32 bits.
_MOST_STRIDE = 2**27


def quant_matvec(
    device: CudaDevice, weights: Tensor, x: Tensor, format: str, *, per_column: bool = False
) -> Tensor:
    rows, _, cols = matvec_shape(weights, x, format_named(format))
    require_present(device, weights, x)
    if rows >= 2**24 or weights.shape[1] >= _MOST_STRIDE:
        raise NotImplementedError("needs fewer than 2^24 rows, of fewer than 2^27 bytes")
    weights, x = on_multiples(weights, block_alignment(format)), on_multiples(x, 4)
    # A read may run on into the next row, so that must lie after this one.
    if not weights.shape[1] <= weights.stride(0) < _MOST_STRIDE:
        weights = weights.clone(memory_format=torch.contiguous_format)
    y = x.new_empty((cols, rows), dtype=torch.float32)
    if cols > _MOST_IN_PASSES:
        multiply_prompt(device, weights, x, y, format, per_column)
    elif not _try_streaming(device, weights, x, y, format, per_column):
        _multiply_in_passes(device, weights, x, y, format, per_column)
    return y


def _try_streaming(
    device: CudaDevice, weights: Tensor, x: Tensor, y: Tensor, format: str, per_column: bool
) -> bool:
    (cols, rows), parts = y.shape, x.shape[1] // Q8_1.block_bytes
    if cols > streamed_plan.MOST_COLUMNS or not weights.is_contiguous():
        return False
    alignment = unit_alignment(format, weights.data_ptr(), weights.shape[1])

    def planned(columns: int) -> streamed_plan.StreamedPlan | None:
        product = Product(format, rows, parts * Q8_1.block_values, columns, alignment)
        chip = device.multiprocessors, device.shared_bytes
        return streamed_plan.plan_stream(STREAMED, product, *chip)

    # Both kernels have to take the same path, or they would sum in different orders.
    chosen = planned(cols)
    if chosen and per_column:
        chosen = planned(1)
    if chosen:
        run(
            *(device, chosen.program, (chosen.blocks, cols if per_column else 1), chosen.threads),
            *(weights, x, y, tables(format, device.torch_device), x.stride(0), chosen.streaming),
            shared_bytes=chosen.shared_bytes,
        )
    return chosen is not None


def _multiply_in_passes(
    device: CudaDevice, weights: Tensor, x: Tensor, y: Tensor, format: str, per_column: bool
) -> None:
    (cols, rows), parts = y.shape, x.shape[1] // Q8_1.block_bytes
    alignment = alignment_of(format, weights.data_ptr(), weights.stride(0))
    product = Product(format, rows, parts * Q8_1.block_values, cols, alignment, passes_at_once=True)
    chosen = plan(PROGRAM, product, per_column, device.multiprocessors, device.shared_bytes)
    run(
        *(device, chosen.program, (chosen.blocks, ceil_div(cols, chosen.columns)), chosen.threads),
        *(weights, x, y, tables(format, device.torch_device), weights.stride(0), x.stride(0)),
        *(rows, parts, cols, *chosen.sharing),
        shared_bytes=chosen.shared_bytes,
    )

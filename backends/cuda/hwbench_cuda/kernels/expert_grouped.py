"""expert_grouped in three launches: gate and up, silu and quantise, down. It reads no count."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.formats import on_multiples, tables
from hwbench_cuda.kernels.product_plan import MOST_COLUMNS, Product, alignment_of, plan
from hwbench_cuda.kernels.quantize_q8_1 import GATED, quantised
from hwbench_cuda.launch import Program, run
from hwbench_portable.quant_formats import (
    Q8_1,
    expert_indices,
    expert_shape,
    format_named,
    require_present,
)

# Their addresses are a launch's arguments, which may take 4 KB in all.
_MOST_GROUPS = 256
_ADDRESSES = np.dtype([("at", np.uint64, _MOST_GROUPS)])


@cache
def program_for(is_down: bool, mostly_one: bool) -> Program:
    macros = {"MOST_GROUPS": _MOST_GROUPS, "IS_DOWN": int(is_down), "MOSTLY_ONE": int(mostly_one)}
    return Program("expert_grouped", tuple(macros.items()))


def expert_grouped(
    device: CudaDevice,
    blobs: list[Tensor],
    starts: Tensor,
    n_groups: Tensor,
    tokens: Tensor,
    dest: Tensor,
    x: Tensor,
    out: Tensor,
    gate_format: str,
    down_format: str,
    *,
    per_column: bool = False,
) -> Tensor:
    gate = format_named(gate_format)
    hidden, ff = expert_shape(blobs, x, out, gate, format_named(down_format))
    require_present(device, *blobs, x, out)
    indices = expert_indices(device, starts, n_groups, tokens, dest)
    if any(tensor.dtype != torch.int32 for tensor in indices):
        raise NotImplementedError("needs int32 indices")
    blobs = [on_multiples(blob, 2) for blob in blobs[: len(starts) - 1]]
    if not blobs:
        return out
    entries, addresses = min(len(tokens), len(dest)), [blob.data_ptr() for blob in blobs]
    # No more groups than there are entries can have any.
    busy = min(len(blobs), entries, _MOST_GROUPS)
    # A group seldom has more entries than there are tokens, and takes further passes if it does.
    columns = min(len(x), MOST_COLUMNS)
    # A path for one entry is only built in where it is likely: from a cold cache, code that lay
    # past a kernel's first 64 KB ran at half speed.
    mostly_one = columns > 1 and entries < 2 * len(blobs) and not per_column

    def multiply(is_down: bool, format: str, offset: int, source: Tensor, y: Tensor) -> None:
        rows, parts = y.shape[1], source.shape[1] // Q8_1.block_bytes
        k = parts * Q8_1.block_values
        alignment = alignment_of(format, offset, format_named(format).row_bytes(k), *addresses)
        product = Product(format, rows, k, columns, alignment, busy)
        # In a packed format that path sums in another order, which would then depend on the group.
        program = program_for(is_down, mostly_one and not format_named(format).packed)
        chosen = plan(program, product, per_column, device.multiprocessors, device.shared_bytes)
        tensors = *indices, source, y, tables(format, device.torch_device)
        strides, counts = (source.stride(0), y.stride(0)), (len(x), len(out), entries)
        sizes = offset, *strides, *counts, rows, parts, *chosen.sharing
        for first in range(0, len(blobs), _MOST_GROUPS):
            batch, packed = addresses[first : first + _MOST_GROUPS], np.zeros(1, _ADDRESSES)
            packed["at"][0, : len(batch)] = batch
            launch = device, chosen.program, (chosen.blocks, len(batch)), chosen.threads
            run(*launch, *tensors, first, *sizes, packed, shared_bytes=chosen.shared_bytes)

    both, target = out.new_empty((entries, 2 * ff)), out if out.stride(1) == 1 else out.contiguous()
    multiply(False, gate_format, 0, on_multiples(x, 4), both)
    middle = quantised(device, GATED, both, entries, ff)
    multiply(True, down_format, 2 * ff * gate.row_bytes(hidden), middle, target)
    return out if target is out else out.copy_(target)

"""expert_grouped: one launch for gate and up, and one for down. It reads no count.

Unless one token is streamed, a launch between those two quantises silu(gate)·up.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hwbench_cuda.device import CudaDevice
from hwbench_cuda.kernels.formats import on_multiples, tables, unit_alignment
from hwbench_cuda.kernels.product_plan import MOST_COLUMNS, Plan, Product, alignment_of, plan
from hwbench_cuda.kernels.quantize_q8_1 import GATED, quantised
from hwbench_cuda.kernels.streamed_plan import StreamedPlan, plan_stream
from hwbench_cuda.launch import Program, run
from hwbench_portable.quant_formats import (
    FORMATS,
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


@cache
def streamed_program_for(is_down: bool, likely_live: bool) -> Program:
    return Program.of(
        "streamed_experts", most_groups=_MOST_GROUPS, is_down=is_down, likely_live=likely_live
    )


class _Matrix(NamedTuple):
    """Gate and up together, or down, as they lie in each blob."""

    is_down: bool
    format: str
    offset: int
    rows: int
    k: int


@dataclass(frozen=True)
class _Layer:
    device: CudaDevice
    addresses: list[int]
    indices: list[Tensor]
    entries: int
    matrices: tuple[_Matrix, _Matrix]

    @property
    def busy(self) -> int:
        """No more groups than there are entries can have any."""
        return min(len(self.addresses), self.entries, _MOST_GROUPS)

    def starts_of(self, matrix: _Matrix) -> tuple[int, ...]:
        return matrix.offset, FORMATS[matrix.format].row_bytes(matrix.k), *self.addresses

    def launch(
        self,
        chosen: Plan | StreamedPlan,
        matrix: _Matrix,
        source: Tensor,
        y: Tensor,
        *sizes: int | np.ndarray,
    ) -> None:
        tensors = *self.indices, source, y, tables(matrix.format, self.device.torch_device)
        for first in range(0, len(self.addresses), _MOST_GROUPS):
            batch, packed = self.addresses[first : first + _MOST_GROUPS], np.zeros(1, _ADDRESSES)
            packed["at"][0, : len(batch)] = batch
            run(
                *(self.device, chosen.program, (chosen.blocks, len(batch)), chosen.threads),
                *(*tensors, first, matrix.offset, *sizes, packed),
                shared_bytes=chosen.shared_bytes,
            )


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
    matrices = (
        _Matrix(False, gate_format, 0, 2 * ff, hidden),
        _Matrix(True, down_format, 2 * ff * gate.row_bytes(hidden), hidden, ff),
    )
    addresses, entries = [blob.data_ptr() for blob in blobs], min(len(tokens), len(dest))
    layer = _Layer(device, addresses, indices, entries, matrices)
    x, target = on_multiples(x, 4), out if out.stride(1) == 1 else out.contiguous()
    if len(x) > 1 or not _try_streaming(layer, x, target):
        _multiply_tiled(layer, x, target, per_column)
    return out if target is out else out.copy_(target)


def _try_streaming(layer: _Layer, x: Tensor, out: Tensor) -> bool:
    groups, chip = len(layer.addresses), (layer.device.multiprocessors, layer.device.shared_bytes)

    def planned(matrix: _Matrix) -> StreamedPlan | None:
        alignment = unit_alignment(matrix.format, *layer.starts_of(matrix))
        product = Product(matrix.format, matrix.rows, matrix.k, 1, alignment, layer.busy)
        program = streamed_program_for(matrix.is_down, likely_live=groups <= layer.entries)
        return plan_stream(program, product, *chip)

    gate_up, down = layer.matrices
    first, second = planned(gate_up), planned(down)
    if not first or not second:
        return False
    both = out.new_empty((groups, gate_up.rows))
    for chosen, matrix, source, y in ((first, gate_up, x, both), (second, down, both, out)):
        sizes = y.stride(0), len(out), layer.entries, chosen.streaming
        layer.launch(chosen, matrix, source, y, *sizes)
    return True


def _multiply_tiled(layer: _Layer, x: Tensor, out: Tensor, per_column: bool) -> None:
    device, entries = layer.device, layer.entries
    # A group seldom has more entries than there are tokens, and takes further passes if it does.
    columns = min(len(x), MOST_COLUMNS)
    # A path for one entry is only built in where it is likely: from a cold cache, code that lay
    # past a kernel's first 64 KB ran at half speed.
    mostly_one = columns > 1 and entries < 2 * len(layer.addresses) and not per_column

    def multiply(matrix: _Matrix, source: Tensor, y: Tensor) -> None:
        is_down, format, _, rows, k = matrix
        alignment = alignment_of(format, *layer.starts_of(matrix))
        product = Product(format, rows, k, columns, alignment, layer.busy)
        # A packed format's tensor-core path takes one column no faster than four.
        program = program_for(is_down, mostly_one and not FORMATS[format].packed)
        chosen = plan(program, product, per_column, device.multiprocessors, device.shared_bytes)
        strides, counts = (source.stride(0), y.stride(0)), (len(x), len(out), entries)
        layer.launch(chosen, matrix, source, y, *strides, *counts, rows, k // 32, *chosen.sharing)

    gate_up, down = layer.matrices
    both = out.new_empty((entries, gate_up.rows))
    multiply(gate_up, x, both)
    multiply(down, quantised(device, GATED, both, entries, down.k), out)

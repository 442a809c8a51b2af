"""argmax. A long row is cut into chunks, and a second launch picks among their winners."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.operands import dense_rows, require
from hwbench_portable.sampling import require_logits
from hwbench_portable.triton_kernels.launching import block_for, grid_of, warps_for
from hwbench_portable.triton_kernels.rows import row_of

_MOST_HELD = 4096


@triton.jit(do_not_specialize=["rows"])
def _argmax_kernel(
    values: tl.tensor,
    places: tl.tensor,
    best_values: tl.tensor,
    best_places: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`places` says which token each value belongs to. It is None for the logits themselves."""
    chunks = tl.cdiv(cols, BLOCK)
    for piece in range(tl.program_id(0), tl.cdiv(rows, ROWS) * chunks, tl.num_programs(0)):
        row, chunk = piece // chunks * ROWS + tl.arange(0, ROWS), piece % chunks
        columns = chunk * BLOCK + tl.arange(0, BLOCK)[None, :]
        inside = (row[:, None] < rows) & (columns < cols)
        at = row_of(values, row[:, None], stride) + columns
        x = tl.load(at, mask=inside, other=float("-inf")).to(tl.float32)
        tokens = columns
        if places is not None:
            tokens = tl.load(row_of(places, row[:, None], cols) + columns, mask=inside, other=0)
        highest = tl.max(x, 1)
        # Written so that a row with NaN in it still gives one of its tokens.
        beaten = (x < highest[:, None]) | (columns >= cols)
        token = tl.min(tl.where(beaten, 0x7FFFFFFF, tokens), 1)
        tl.store(row_of(best_places, row, chunks) + chunk, token, mask=row < rows)
        if best_values is not None:
            tl.store(row_of(best_values, row, chunks) + chunk, highest, mask=row < rows)


def argmax(device: Device, logits: Tensor) -> Tensor:
    require_logits(logits)
    require(device, (logits, logits.shape))
    return _winners(device, dense_rows(logits), None)


def _winners(device: Device, values: Tensor, places: Tensor | None) -> Tensor:
    rows, cols = values.shape
    held = min(device.limits["row_block"], _MOST_HELD)
    block = min(block_for(device, cols), held)
    chunks = triton.cdiv(cols, block)
    together = 1 if places is not None else min(held // block, triton.next_power_of_2(rows))
    best_values = values.new_empty((rows, chunks), dtype=torch.float32) if chunks > 1 else None
    shape, dtype = ((rows, chunks), torch.int32) if chunks > 1 else ((rows,), torch.int64)
    best_places = values.new_empty(shape, dtype=dtype)
    _argmax_kernel[grid_of(device, triton.cdiv(rows, together) * chunks)](
        *(values, places, best_values, best_places, values.stride(0), rows, cols),
        ROWS=together,
        BLOCK=block,
        num_warps=warps_for(device, together * block, per_thread=16),
    )
    return best_places if best_values is None else _winners(device, best_values, best_places)

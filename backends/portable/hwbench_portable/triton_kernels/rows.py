"""Loading and storing part of a row. Offsets are 64-bit, so a tensor may pass 2^31 elements."""

import triton
import triton.language as tl


@triton.jit
def row_of(base: tl.tensor, row: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return base + tl.cast(row, tl.int64) * stride


@triton.jit
def load(row: tl.tensor, columns: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, mask=columns < cols, other=0.0).to(tl.float32)


@triton.jit
def store(row: tl.tensor, columns: tl.tensor, cols: tl.tensor, values: tl.tensor) -> None:
    tl.store(row + columns, values.to(row.dtype.element_ty), mask=columns < cols)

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


@triton.jit
def load_tile(
    base: tl.tensor, rows: tl.tensor, stride: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """`rows` is a column vector, and `columns` a row vector."""
    return tl.load(row_of(base, rows, stride) + columns, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def store_tile(
    base: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    values: tl.tensor,
) -> None:
    tl.store(row_of(base, rows, stride) + columns, values.to(base.dtype.element_ty), mask=inside)


@triton.jit
def load_logits(row: tl.tensor, columns: tl.tensor, cols: tl.tensor) -> tl.tensor:
    return tl.load(row + columns, mask=columns < cols, other=float("-inf")).to(tl.float32)


@triton.jit
def exponential_sum(row: tl.tensor, cols: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The row's maximum and the sum of exp(x − maximum), in one pass."""
    # The lowest finite float32: from -inf, a first block of -inf would give inf - inf.
    highest = tl.full((), -3.4028234663852886e38, tl.float32)
    total = tl.full((), 0.0, tl.float32)
    for start in range(0, cols, BLOCK):
        logits = load_logits(row, start + tl.arange(0, BLOCK), cols)
        raised = tl.maximum(highest, tl.max(logits))
        total = total * tl.exp(highest - raised) + tl.sum(tl.exp(logits - raised))
        highest = raised
    return highest, total

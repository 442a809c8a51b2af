"""The top k of more values than a program can hold. It reads them once for each key bit."""

import triton
import triton.language as tl

from hwbench_portable.triton_kernels.rows import load_logits, row_of, store
from hwbench_portable.triton_kernels.sample.choosing import keys_of


@triton.jit
def _count_from(
    values: tl.tensor, cols: tl.tensor, key: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, cols, BLOCK):
        keys = keys_of(load_logits(values, start + tl.arange(0, BLOCK), cols))
        counts += (keys >= key).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["rows", "top_k", "key_bits"])
def first_k_kernel(
    values: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    top_k: tl.tensor,
    key_bits: tl.tensor,
    BLOCK: tl.constexpr,
    LISTED: tl.constexpr,
) -> None:
    """Lists their places in order, or else copies the row with -inf for all the others."""
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        source = row_of(values, row, stride)
        edge, above = tl.full((), -0x80000000, tl.int32), tl.full((), 0, tl.int32)
        for done in range(key_bits):
            trial = edge ^ (tl.full((), 1, tl.int32) << (31 - done))
            count = _count_from(source, cols, trial, BLOCK)
            edge = tl.where(count >= top_k, trial, edge)
            # The last trial that falls short is the key just above the cutoff.
            above = tl.where(count < top_k, count, above)
        listed = tl.full((), 0, tl.int32)
        for start in range(0, cols, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = load_logits(source, columns, cols)
            keys = keys_of(x)
            level = (keys == edge).to(tl.int32)
            kept = (keys > edge) | ((keys == edge) & (above + tl.cumsum(level, 0) <= top_k))
            above += tl.sum(level)
            if LISTED:
                slot = listed + tl.cumsum(kept.to(tl.int32), 0) - 1
                tl.store(row_of(out, row, top_k) + slot, columns, mask=kept & (slot < top_k))
                listed += tl.sum(kept.to(tl.int32))
            else:
                store(row_of(out, row, cols), columns, cols, tl.where(kept, x, float("-inf")))

"""A top_k too large for its groups to be held. One program reads the row once for each key bit."""

import triton
import triton.language as tl

from hwbench_portable.triton_kernels.rows import load_logits, row_of, store
from hwbench_portable.triton_kernels.sample.choosing import keys_of


@triton.jit
def _count_from(
    logits: tl.tensor, vocab: tl.tensor, key: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, vocab, BLOCK):
        keys = keys_of(load_logits(logits, start + tl.arange(0, BLOCK), vocab))
        counts += (keys >= key).to(tl.int32)
    return tl.sum(counts)


@triton.jit(do_not_specialize=["rows", "top_k", "key_bits"])
def mask_kernel(
    logits: tl.tensor,
    masked: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    top_k: tl.tensor,
    key_bits: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copies the logits, with -inf for all but the first `top_k`."""
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        source = row_of(logits, row, stride)
        edge, above = tl.full((), -0x80000000, tl.int32), tl.full((), 0, tl.int32)
        for done in range(key_bits):
            trial = edge ^ (1 << (31 - done))
            count = _count_from(source, vocab, trial, BLOCK)
            # The last trial that falls short is the key just above the edge.
            edge, above = (
                tl.where(count >= top_k, trial, edge),
                tl.where(count < top_k, count, above),
            )
        for start in range(0, vocab, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            x = load_logits(source, columns, vocab)
            keys = keys_of(x)
            level = (keys == edge).to(tl.int32)
            kept = (keys > edge) | ((keys == edge) & (above + tl.cumsum(level, 0) <= top_k))
            store(row_of(masked, row, vocab), columns, vocab, tl.where(kept, x, float("-inf")))
            above += tl.sum(level)

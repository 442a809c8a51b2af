"""Sampling from tokens that one program can hold: short rows, or the best groups of a long one.

A group is a run of neighbours. The top k tokens lie in the k groups with the highest maxima.
"""

import triton
import triton.language as tl

from hwbench_portable.triton_kernels.rows import load_logits, row_of
from hwbench_portable.triton_kernels.sample.choosing import drawn, first_k, keys_of, shortest_prefix


@triton.jit(do_not_specialize=["pieces"])
def maxima_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    stride: tl.tensor,
    pieces: tl.tensor,
    vocab: tl.tensor,
    GROUPS: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    chunks, groups = tl.cdiv(vocab, GROUPS * GROUP), tl.cdiv(vocab, GROUP)
    for piece in range(tl.program_id(0), pieces, tl.num_programs(0)):
        row, group = piece // chunks, piece % chunks * GROUPS + tl.arange(0, GROUPS)
        columns = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
        x = load_logits(row_of(logits, row, stride), columns, vocab)
        tl.store(row_of(maxima, row, groups) + group, tl.max(x, 1), mask=group < groups)


@triton.jit(do_not_specialize=["rows", "top_k", "key_bits"])
def best_groups_kernel(
    maxima: tl.tensor,
    best: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    top_k: tl.tensor,
    key_bits: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    group = tl.arange(0, BLOCK)[None, :]
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        keys = keys_of(load_logits(row_of(maxima, row, groups), group, groups))
        chosen = first_k(keys, top_k, key_bits)
        slot = tl.cumsum(chosen.to(tl.int32), 1) - 1
        # NaN can set more than `key_bits`, and then too many are chosen.
        tl.store(row_of(best, row, top_k) + slot, group, mask=chosen & (slot < top_k))


@triton.jit(do_not_specialize=["rows", "top_k", "key_bits"])
def held_kernel(
    logits: tl.tensor,
    best: tl.tensor,
    uniform: tl.tensor,
    tokens: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    vocab: tl.tensor,
    scale: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    key_bits: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """`best` lists each row's `top_k` groups, or is None where the whole row is held."""
    offsets = tl.arange(0, BLOCK)[None, :]
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tile * ROWS + tl.arange(0, ROWS)
        present = row < rows
        columns = offsets
        if best is not None:
            listed = row_of(best, row[:, None], top_k) + offsets // GROUP
            group = tl.load(listed, mask=offsets < top_k * GROUP, other=tl.cdiv(vocab, GROUP))
            columns = group * GROUP + offsets % GROUP
        at = row_of(logits, row[:, None], stride) + columns
        inside = present[:, None] & (columns < vocab)
        x = tl.load(at, mask=inside, other=float("-inf")).to(tl.float32)
        weights = tl.exp((x - tl.max(x, 1)[:, None]) * scale)
        if top_k > 0:
            weights = tl.where(first_k(keys_of(x), top_k, key_bits), weights, 0.0)
        if top_p < 1:
            needed = top_p * tl.sum(weights, 1)
            weights = tl.where(shortest_prefix(keys_of(x), weights, needed, key_bits), weights, 0.0)
        token = drawn(weights, columns, tl.load(uniform + row, mask=present, other=0.0))
        tl.store(tokens + row, token, mask=present)

"""The forward pass: a tile of queries meets one tile of keys after another, with an online softmax.

Scores are scaled by log2(e), so that exp2 can stand for exp. For the backward pass it stores each
query's log-sum-exp in that base: log2 Σ 2^score.
"""

import triton
import triton.language as tl

from hwbench_portable.triton_kernels.attention.tiles import (
    LOG2_E,
    key_span,
    load,
    products_in_slices,
    query_tile,
    statistics_at,
    store,
    visible,
)


@triton.jit(do_not_specialize=["batches", "seq", "heads", "kv_heads"])
def forward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    o: tl.tensor,
    log_totals: tl.tensor,
    batches: tl.tensor,
    seq: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    scale: tl.tensor,
    CAUSAL: tl.constexpr,
    USE_TMA: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
    TOGETHER: tl.constexpr,
    ONE_LOOP: tl.constexpr,
    ONE_TILE: tl.constexpr,
) -> None:
    to_log2 = scale * LOG2_E
    count = batches * heads * tl.cdiv(seq, QUERIES)
    # With ONE_TILE this loop folds away. What is hoisted out of it would hold many registers.
    for turn in range(1 if ONE_TILE else tl.cdiv(count - tl.program_id(0), tl.num_programs(0))):
        index = tl.program_id(0) + turn * tl.num_programs(0)
        batch, first, head = query_tile(index, batches, seq, heads, QUERIES, TOGETHER)
        query = first + tl.arange(0, QUERIES)
        kv_head = head // (heads // kv_heads)
        queries = load(q, batch, first, head, seq, heads, USE_TMA, DIM, WIDTH, QUERIES)
        highest = tl.full((QUERIES,), float("-inf"), tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, WIDTH), tl.float32)
        clear, end = key_span(first, seq, CAUSAL, QUERIES, KEYS)
        # Only the last few tiles pay for a mask: in a second copy of the loop, or under a branch.
        for masked in tl.static_range(1 if ONE_LOOP else 0, 2):
            begin = clear if masked and not ONE_LOOP else 0
            for start in range(begin, end if masked else clear, KEYS):
                keys = load(k, batch, start, kv_head, seq, kv_heads, USE_TMA, DIM, WIDTH, KEYS)
                if DEPTH < WIDTH:
                    scores = products_in_slices(
                        q,
                        k,
                        batch,
                        first,
                        start,
                        head,
                        kv_head,
                        seq,
                        heads,
                        kv_heads,
                        DIM,
                        DEPTH,
                        QUERIES,
                        KEYS,
                    )
                else:
                    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
                if (start >= clear) if ONE_LOOP else masked:
                    seen = visible(query[:, None], start + tl.arange(0, KEYS)[None, :], seq, CAUSAL)
                    scores = tl.where(seen, scores, float("-inf"))
                raised = tl.maximum(highest, tl.max(scores, 1) * to_log2)
                powers = tl.exp2(scores * to_log2 - raised[:, None])
                fade = tl.exp2(highest - raised)
                total, highest = total * fade + tl.sum(powers, 1), raised
                values = load(v, batch, start, kv_head, seq, kv_heads, USE_TMA, DIM, WIDTH, KEYS)
                mixed = tl.dot(
                    powers.to(values.dtype), values, mixed * fade[:, None], input_precision="ieee"
                )
        store(o, mixed * (1.0 / total)[:, None], batch, first, head, seq, heads, DIM)
        at = statistics_at(batch, head, seq, heads) + query
        tl.store(log_totals + at, highest + tl.log2(total), mask=query < seq)

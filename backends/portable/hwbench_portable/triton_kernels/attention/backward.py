"""The backward pass, in two kernels that each recompute the probabilities.

That costs two more matmuls than adding to dq with atomics, and gives the same bits every time.
With p the probabilities and mean = Σ do·o, the scores' gradient is ds = p·(do·vᵀ − mean).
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
def queries_kernel(
    q: tl.tensor,
    do: tl.tensor,
    o: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    dq: tl.tensor,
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
) -> None:
    """dq = ds·k. It also stores the means, for `keys_kernel`."""
    to_log2 = scale * LOG2_E
    count = batches * heads * tl.cdiv(seq, QUERIES)
    for index in range(tl.program_id(0), count, tl.num_programs(0)):
        batch, first, head = query_tile(index, batches, seq, heads, QUERIES)
        kv_head, query = head // (heads // kv_heads), first + tl.arange(0, QUERIES)
        queries = load(q, batch, first, head, seq, heads, USE_TMA, DIM, WIDTH, QUERIES)
        incoming = load(do, batch, first, head, seq, heads, USE_TMA, DIM, WIDTH, QUERIES)
        outputs = load(o, batch, first, head, seq, heads, USE_TMA, DIM, WIDTH, QUERIES)
        mean = tl.sum(incoming.to(tl.float32) * outputs.to(tl.float32), 1)
        at = statistics_at(batch, head, seq, heads) + query
        tl.store(means + at, mean, mask=query < seq)
        log_total = tl.load(log_totals + at, mask=query < seq, other=0.0)
        gradient = tl.zeros((QUERIES, WIDTH), tl.float32)
        clear, end = key_span(first, seq, CAUSAL, QUERIES, KEYS)
        for masked in tl.static_range(2):
            for start in range(clear if masked else 0, end if masked else clear, KEYS):
                keys = load(k, batch, start, kv_head, seq, kv_heads, USE_TMA, DIM, WIDTH, KEYS)
                values = load(v, batch, start, kv_head, seq, kv_heads, USE_TMA, DIM, WIDTH, KEYS)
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
                    dp = products_in_slices(
                        do,
                        v,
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
                    dp = tl.dot(incoming, tl.trans(values), input_precision="ieee")
                p = tl.exp2(scores * to_log2 - log_total[:, None])
                if masked:
                    seen = visible(query[:, None], start + tl.arange(0, KEYS)[None, :], seq, CAUSAL)
                    p = tl.where(seen, p, 0.0)
                ds = (p * (dp - mean[:, None])).to(keys.dtype)
                gradient = tl.dot(ds, keys, gradient, input_precision="ieee")
        store(dq, gradient * scale, batch, first, head, seq, heads, DIM)


@triton.jit(do_not_specialize=["batches", "heads", "kv_heads"])
def keys_kernel(
    q: tl.tensor,
    do: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    log_totals: tl.tensor,
    means: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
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
    FROM_ZERO: tl.constexpr,
    CORES: tl.constexpr,
) -> None:
    """dk = dsᵀ·q and dv = pᵀ·do, summed over the heads of a group. Scores are [keys, queries]."""
    to_log2, group, lines = scale * LOG2_E, heads // kv_heads, batches * kv_heads
    tiles = lines * tl.cdiv(seq, KEYS)
    for turn in range(tl.program_id(0), tiles, tl.num_programs(0)):
        # The first keys are seen by the most queries, so they go first. Where a core gets at most
        # two tiles, the longest meet the shortest.
        index = tl.where((turn >= CORES) & (tiles <= 2 * CORES), tiles - 1 - turn + CORES, turn)
        first, batch, kv_head = index // lines * KEYS, index % lines // kv_heads, index % kv_heads
        key = first + tl.arange(0, KEYS)
        keys = load(k, batch, first, kv_head, seq, kv_heads, USE_TMA, DIM, WIDTH, KEYS)
        values = load(v, batch, first, kv_head, seq, kv_heads, USE_TMA, DIM, WIDTH, KEYS)
        d_keys, d_values = tl.zeros((KEYS, WIDTH), tl.float32), tl.zeros((KEYS, WIDTH), tl.float32)
        begin = first // QUERIES if CAUSAL else 0
        end = tl.cdiv(seq, QUERIES)
        clear = tl.minimum(tl.cdiv(first + KEYS, QUERIES), end) if CAUSAL else 0
        for masked in tl.static_range(2 if CAUSAL else 1):
            # One loop over tiles and heads together, so that its loads are pipelined throughout.
            low, high = (begin if masked else clear) * group, (clear if masked else end) * group
            for count in range(0 if FROM_ZERO else low, high - low if FROM_ZERO else high):
                step = low + count if FROM_ZERO else count
                start, head = step // group * QUERIES, kv_head * group + step % group
                query = start + tl.arange(0, QUERIES)
                queries = load(q, batch, start, head, seq, heads, USE_TMA, DIM, WIDTH, QUERIES)
                incoming = load(do, batch, start, head, seq, heads, USE_TMA, DIM, WIDTH, QUERIES)
                # A query past the end adds nothing, since it and its `incoming` read as zero.
                at = statistics_at(batch, head, seq, heads) + query
                log_total = tl.load(log_totals + at, mask=query < seq, other=0.0)
                mean = tl.load(means + at, mask=query < seq, other=0.0)
                if DEPTH < WIDTH:
                    scores = products_in_slices(
                        k,
                        q,
                        batch,
                        first,
                        start,
                        kv_head,
                        head,
                        seq,
                        kv_heads,
                        heads,
                        DIM,
                        DEPTH,
                        KEYS,
                        QUERIES,
                    )
                    dp = products_in_slices(
                        v,
                        do,
                        batch,
                        first,
                        start,
                        kv_head,
                        head,
                        seq,
                        kv_heads,
                        heads,
                        DIM,
                        DEPTH,
                        KEYS,
                        QUERIES,
                    )
                else:
                    scores = tl.dot(keys, tl.trans(queries), input_precision="ieee")
                    dp = tl.dot(values, tl.trans(incoming), input_precision="ieee")
                p = tl.exp2(scores * to_log2 - log_total[None, :])
                if masked:
                    p = tl.where(key[:, None] <= query[None, :], p, 0.0)
                d_values = tl.dot(p.to(keys.dtype), incoming, d_values, input_precision="ieee")
                ds = (p * (dp - mean[None, :])).to(keys.dtype)
                d_keys = tl.dot(ds, queries, d_keys, input_precision="ieee")
        store(dk, d_keys * scale, batch, first, kv_head, seq, kv_heads, DIM)
        store(dv, d_values, batch, first, kv_head, seq, kv_heads, DIM)

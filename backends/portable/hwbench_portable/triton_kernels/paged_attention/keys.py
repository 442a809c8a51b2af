"""One tile of queries meets a run of keys through the page table, with an online softmax.

Scores are scaled by log2(e), so that exp2 can stand for exp.
"""

import triton
import triton.language as tl

# Where a running maximum starts. From −∞, a first tile of masked keys would give ∞ − ∞.
LOWEST = tl.constexpr(-3.0e38)
# A factor that takes numbers of about 1 to the top of float16's range.
_HEADROOM = tl.constexpr(2.0**14)


@triton.jit
def leaves_the_cache(
    table: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    pages: tl.tensor,
    PAGE: tl.constexpr,
    INDICES: tl.constexpr,
) -> tl.tensor:
    """Whether a key from `low` to `high` has no page. It keeps that check out of `mix`'s loop."""
    strays, end = 0, tl.where(low < high, tl.cdiv(high, PAGE), 0)
    for start in range(low // PAGE, end, INDICES):
        column = start + tl.arange(0, INDICES)
        page = tl.load(table + column, mask=column < end, other=0)
        strays += tl.sum(((page < 0) | (page >= pages)).to(tl.int32))
    return strays > 0


@triton.jit
def _unit_of(queries: tl.tensor) -> tl.tensor:
    """For each row, a power of two in units of which it fits float16 without being rounded."""
    largest = tl.maximum(tl.max(tl.abs(queries.to(tl.float32)), 1), 2.0**-100)[:, None]
    power = (largest.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return power * (1.0 / _HEADROOM)


@triton.jit
def _operand(queries: tl.tensor, unit: tl.tensor, AS_FLOAT16: tl.constexpr) -> tl.tensor:
    return (queries.to(tl.float32) * (1.0 / unit)).to(tl.float16) if AS_FLOAT16 else queries


@triton.jit
def _products_in_slices(
    q_rows: tl.tensor,
    k_rows: tl.tensor,
    exists: tl.tensor,
    unit: tl.tensor,
    dim: tl.tensor,
    AS_FLOAT16: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """With only DEPTH columns of each held. Were `dim` a constant, the loop would be unrolled."""
    products = tl.zeros((q_rows.shape[0], k_rows.shape[0]), tl.float32)
    for first in range(0, dim, DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        queries = tl.load(q_rows + columns, mask=columns < dim, other=0.0)
        queries = _operand(queries, unit, AS_FLOAT16)
        keys = tl.load(k_rows + columns, mask=exists & (columns < dim), other=0.0)
        products = tl.dot(
            queries, tl.trans(keys.to(queries.dtype)), products, input_precision="ieee"
        )
    return products


@triton.jit
def mix(
    q_rows: tl.tensor,
    position: tl.tensor,
    k_head: tl.tensor,
    v_head: tl.tensor,
    table: tl.tensor,
    page_stride: tl.tensor,
    slot_stride: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    clear_low: tl.tensor,
    clear_high: tl.tensor,
    window: tl.tensor,
    to_log2: tl.tensor,
    TWO_LOOPS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """The weighted values, the weights' sum and their shift, over the keys from `low` to `high`.

    Every query sees those from `clear_low` to `clear_high`. With TWO_LOOPS, whole tiles of those
    have a loop of their own with no mask. That saves arithmetic, but drains the pipeline once more.
    """
    columns, first_keys = tl.arange(0, WIDTH)[None, :], low + tl.arange(0, KEYS)
    queries = tl.load(q_rows + columns, mask=columns < DIM, other=0.0)
    # Hopper turns two FP8 values into float16 with one fast instruction, and into bfloat16 with
    # two slow ones more. So the queries are converted instead, once.
    AS_FLOAT16: tl.constexpr = k_head.dtype.element_ty.is_fp8() & queries.dtype.is_bf16()
    unit = _unit_of(queries) if AS_FLOAT16 else 1.0
    operand, factor = _operand(queries, unit, AS_FLOAT16), unit * to_log2
    highest = tl.full((queries.shape[0],), LOWEST, tl.float32)
    total = tl.zeros((queries.shape[0],), tl.float32)
    mixed = tl.zeros(queries.shape, tl.float32)
    steps = tl.cdiv(high - low, KEYS)
    first_clear = tl.minimum(tl.cdiv(tl.maximum(clear_low - low, 0), KEYS), steps)
    clear = tl.maximum((tl.minimum(clear_high, high) - low) // KEYS - first_clear, 0)
    for masked in tl.static_range(0 if TWO_LOOPS else 1, 2):
        for turn in range((steps - clear if masked else clear) if TWO_LOOPS else steps):
            if not TWO_LOOPS:
                step = turn
            elif masked:
                step = tl.where(turn < first_clear, turn, turn + clear)
            else:
                step = first_clear + turn
            key = first_keys + step * KEYS
            if KEYS % PAGE == 0:
                # The divisions then leave the loop.
                column, place = first_keys // PAGE + step * (KEYS // PAGE), first_keys % PAGE
            else:
                column, place = key // PAGE, key % PAGE
            # An unused slot may hold NaN, which a probability of 0 would not cancel.
            exists = key < high if masked else tl.full((KEYS,), True, tl.int1)
            page = tl.load(table + column, mask=exists, other=0)
            at = (page.to(tl.int64) * page_stride + place.to(tl.int64) * slot_stride)[:, None]
            inside = exists[:, None] & (columns < DIM)
            if DEPTH < WIDTH:
                dim = tl.minimum(high, 1) * DIM
                scores = _products_in_slices(
                    q_rows, k_head + at, exists[:, None], unit, dim, AS_FLOAT16, DEPTH
                )
            else:
                keys = tl.load(k_head + at + columns, mask=inside, other=0.0).to(operand.dtype)
                scores = tl.dot(operand, tl.trans(keys), input_precision="ieee")

            scores *= factor
            if masked:
                behind = position[:, None] - key[None, :]
                scores = tl.where((behind >= 0) & (behind < window), scores, float("-inf"))
            raised = tl.maximum(highest, tl.max(scores, 1))
            powers, fade = tl.exp2(scores - raised[:, None]), tl.exp2(highest - raised)
            total, highest = total * fade + tl.sum(powers, 1), raised
            values = tl.load(v_head + at + columns, mask=inside, other=0.0).to(operand.dtype)
            weights = (powers * _HEADROOM if AS_FLOAT16 else powers).to(operand.dtype)
            mixed = tl.dot(weights, values, mixed * fade[:, None], input_precision="ieee")
    return mixed * (1.0 / _HEADROOM) if AS_FLOAT16 else mixed, total, highest


@triton.jit
def finished(mixed: tl.tensor, total: tl.tensor, highest: tl.tensor) -> tl.tensor:
    """The output and log2 Σ 2^score. With no key, they are 0 and −∞."""
    return mixed * (1.0 / tl.where(total == 0, 1.0, total)), highest + tl.log2(total)

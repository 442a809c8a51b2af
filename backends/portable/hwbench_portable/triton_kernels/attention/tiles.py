"""Tiles of a contiguous [batch, seq, heads, DIM] tensor: ROWS positions of one head.

A tile is WIDTH wide, which is DIM padded to a power of two. What lies outside reads as zero.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _addressed(
    x: tl.tensor,
    batch: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    seq: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    # Only the tile's corner needs 64 bits.
    corner = x + ((tl.cast(batch, tl.int64) * seq + start) * heads + head) * DIM
    return corner + (rows * heads * DIM + columns), (rows < seq - start) & (columns < DIM)


@triton.jit
def load(
    x: tl.tensor,
    batch: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    seq: tl.tensor,
    heads: tl.tensor,
    USE_TMA: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """With USE_TMA, x is a tensor descriptor, and TMA loads the tile."""
    if USE_TMA:
        tile = tl.reshape(x.load([batch, start, head * DIM]), (ROWS, WIDTH))
    else:
        pointers, inside = _addressed(x, batch, start, head, seq, heads, DIM, WIDTH, ROWS)
        tile = tl.load(pointers, mask=inside, other=0.0)
    return tile


@triton.jit
def products_in_slices(
    a: tl.tensor,
    b: tl.tensor,
    batch: tl.tensor,
    a_start: tl.tensor,
    b_start: tl.tensor,
    a_head: tl.tensor,
    b_head: tl.tensor,
    seq: tl.tensor,
    a_heads: tl.tensor,
    b_heads: tl.tensor,
    DIM: tl.constexpr,
    DEPTH: tl.constexpr,
    A_ROWS: tl.constexpr,
    B_ROWS: tl.constexpr,
) -> tl.tensor:
    """A tile of a times the transpose of a tile of b, with only DEPTH columns of each held."""
    left, in_a = _addressed(a, batch, a_start, a_head, seq, a_heads, DIM, DEPTH, A_ROWS)
    right, in_b = _addressed(b, batch, b_start, b_head, seq, b_heads, DIM, DEPTH, B_ROWS)
    total = tl.zeros((A_ROWS, B_ROWS), tl.float32)
    # The bound is DIM. Were it a constant, the loop would be unrolled, and every slice held.
    for first in range(0, tl.minimum(a_heads * DIM, DIM), DEPTH):
        inside = tl.arange(0, DEPTH)[None, :] < DIM - first
        rows = tl.load(left + first, mask=in_a & inside, other=0.0)
        columns = tl.load(right + first, mask=in_b & inside, other=0.0)
        total = tl.dot(rows, tl.trans(columns), total, input_precision="ieee")
    return total


@triton.jit
def store(
    x: tl.tensor,
    tile: tl.tensor,
    batch: tl.tensor,
    start: tl.tensor,
    head: tl.tensor,
    seq: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    pointers, inside = _addressed(
        x, batch, start, head, seq, heads, DIM, tile.shape[1], tile.shape[0]
    )
    tl.store(pointers, tile.to(x.dtype.element_ty), mask=inside)


@triton.jit
def statistics_at(batch: tl.tensor, head: tl.tensor, seq: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """Where a head's row starts in a [batch, heads, seq] tensor."""
    return (tl.cast(batch, tl.int64) * heads + head) * seq


@triton.jit
def query_tile(
    index: tl.tensor,
    batches: tl.tensor,
    seq: tl.tensor,
    heads: tl.tensor,
    QUERIES: tl.constexpr,
    TOGETHER: tl.constexpr = 1,
) -> tl.tensor:
    """The batch, first position and head of a tile.

    The last tiles see the most keys, so they go first. Only TOGETHER sequences are under way at a
    time, and their heads go together, so that their keys stay in the cache.
    """
    tiles, turn = tl.cdiv(seq, QUERIES), index // heads
    batch, from_last = turn // (tiles * TOGETHER) * TOGETHER, turn % (tiles * TOGETHER)
    if TOGETHER > 1:
        sequences = tl.minimum(batches - batch, TOGETHER)
        batch, from_last = batch + from_last % sequences, from_last // sequences
    return batch, (tiles - 1 - from_last) * QUERIES, index % heads


@triton.jit
def key_span(
    first: tl.tensor,
    seq: tl.tensor,
    CAUSAL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Up to where a tile of queries sees whole tiles of keys, and where its last key ends."""
    if CAUSAL:
        clear, end = first // KEYS * KEYS, tl.minimum(first + QUERIES, seq)
    else:
        clear, end = seq // KEYS * KEYS, seq
    return clear, end


@triton.jit
def visible(query: tl.tensor, key: tl.tensor, seq: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    return (key <= query) if CAUSAL else (key < seq)

"""How the programs share the work out among themselves, from the lengths alone.

A *step* is one tile of queries meeting one tile of keys. Lay all steps in a line, tile after tile
and sequence after sequence, and cut it into equal *shares*. With three shares:

    steps of sequences 0, 1, 2, 3   0 0 0 0 0 0 0 1 1 2 2 2 2 3 3
    share                           a a a a a b b b b b c c c c c

Share b finishes sequence 1 alone, and has a *piece* each of 0 and 2. No share has more than two
pieces. Each kv head has its own program for each share, so that a page's heads are read at about
the same time. Without SPLIT a whole tile is one step, and there are no pieces.
"""

import triton
import triton.language as tl


@triton.jit
def clamped(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def work_of(
    sequence: tl.tensor,
    kv_lengths: tl.tensor,
    q_starts: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    least_rows: tl.tensor,
    most_rows: tl.tensor,
    SPLIT: tl.constexpr,
    STARTING_STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """The first token, tokens, length, tiles and steps a tile, of a sequence or a block of them.

    Whatever the tensors hold, the tokens lie within q, and the length at most one past the table.
    """
    exists = sequence < sequences
    begin = clamped(tl.load(q_starts + sequence, mask=exists, other=0), 0, tokens)
    count = clamped(tl.load(q_starts + 1 + sequence, mask=exists, other=0), begin, tokens) - begin
    length = clamped(tl.load(kv_lengths + sequence, mask=exists, other=0), 0, capacity + 1)
    rows = count * group
    tiles = tl.where((rows > least_rows) & (rows <= most_rows), tl.cdiv(rows, ROWS), 0)
    if SPLIT:
        steps = tl.cdiv(tl.minimum(length, window + count - 1), KEYS) + STARTING_STEPS
    else:
        steps = tl.full(tiles.shape, 1, tl.int32)
    return begin, count, length, tiles, steps


@triton.jit
def find_share(
    share: tl.tensor,
    shares: tl.tensor,
    kv_lengths: tl.tensor,
    q_starts: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    group: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    least_rows: tl.tensor,
    most_rows: tl.tensor,
    SPLIT: tl.constexpr,
    INDICES: tl.constexpr,
    LEAST_STEPS: tl.constexpr,
    STARTING_STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """A share's steps, the range of sequences that this one meets, and the steps before them."""
    size, first, end, before = 0, 0, 0, 0
    # The first pass adds up the steps, and the second finds the share among them.
    for searching in tl.static_range(2):
        total = 0
        for start in range(0, sequences, INDICES):
            sequence = start + tl.arange(0, INDICES)
            _begin, _count, _length, tiles, steps = work_of(
                sequence, kv_lengths, q_starts, sequences, tokens, group, capacity, window,
                least_rows, most_rows, SPLIT, STARTING_STEPS, ROWS, KEYS,
            )  # fmt: skip
            work = tiles * steps
            if searching:
                ends = total + tl.cumsum(work, 0)
                is_past = ends <= share * size
                has_begun = (ends - work < (share + 1) * size) & (work > 0)
                first += tl.sum(is_past.to(tl.int32))
                before += tl.sum(tl.where(is_past, work, 0))
                end = tl.maximum(end, tl.max(tl.where(has_begun, sequence + 1, 0)))
            total += tl.sum(work)
        size = tl.maximum(tl.cdiv(total, shares), LEAST_STEPS)
    return size, first, end, before

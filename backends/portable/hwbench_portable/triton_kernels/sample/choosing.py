"""Cutting and drawing within a tile, each of whose rows is in index order."""

import triton
import triton.language as tl


@triton.jit
def keys_of(x: tl.tensor) -> tl.tensor:
    """Integers in the order of these float32 values. 0 and -0 get the same."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def shortest_prefix(
    keys: tl.tensor, amounts: tl.tensor, needed: tl.tensor, key_bits: tl.tensor
) -> tl.tensor:
    """Marks the fewest tokens, highest keys first, whose amounts reach `needed` in each row.

    The last one's key is found bit by bit, from the sign down to the last of `key_bits`.
    """
    edge = tl.full((keys.shape[0],), -0x80000000, tl.int32)
    reached = tl.full((keys.shape[0],), float("inf"), tl.float32)
    unsettled = tl.full((), 1, tl.int32)
    # Not `while`, on which triton-ascend 3.2 crashes.
    for done in range(key_bits):
        if unsettled > 0:
            trial = edge ^ (tl.full((), 1, tl.int32) << (31 - done))
            amount = tl.sum(tl.where(keys >= trial[:, None], amounts, 0.0), 1)
            enough = amount >= needed
            edge, reached = tl.where(enough, trial, edge), tl.where(enough, amount, reached)
            # A count is often met exactly with half of the bits still to go.
            unsettled = tl.max((reached > needed).to(tl.int32), 0)
    above, level = keys > edge[:, None], keys == edge[:, None]
    missing = needed - tl.sum(tl.where(above, amounts, 0.0), 1)
    tied = tl.where(level, amounts, 0.0)
    return above | (level & (tl.cumsum(tied, 1) - tied < missing[:, None]))


@triton.jit
def first_k(keys: tl.tensor, top_k: tl.tensor, key_bits: tl.tensor) -> tl.tensor:
    needed = tl.full((keys.shape[0],), top_k, tl.float32)
    return shortest_prefix(keys, tl.full(keys.shape, 1.0, tl.float32), needed, key_bits)


@triton.jit
def drawn(weights: tl.tensor, labels: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """One of each row's rising labels, by weight: never one of weight 0, and 0 if all are."""
    before = tl.cumsum(weights, 1) - weights
    labels = tl.where(weights > 0, labels, -1)
    passed = before <= (uniform * tl.sum(weights, 1))[:, None]
    label = tl.max(tl.where(passed, labels, -1), 1)
    # Rounding may leave `before` above 0 at the first token that has a weight.
    return tl.maximum(tl.where(label < 0, tl.max(labels, 1), label), 0)

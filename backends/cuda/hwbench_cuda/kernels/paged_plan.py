"""Which kernels a paged batch gets, from its shapes alone.

It guesses that every sequence has a query, and that they have equally many if they can, as drafted
tokens do. A wrong guess costs only time.
"""

from typing import NamedTuple

from torch import Tensor

from hwbench_cuda.kernels.hopper import MOST_INT32
from hwbench_cuda.kernels.tiled_attention import LEAST_BOX, ROWS
from hwbench_cuda.launch import ceil_div
from hwbench_portable.serving_operands import FP8

# A sequence with more packed queries than this is prefilled.
_MOST_DECODE_ROWS = 32
# From this many keys, a prefill with too few tiles to fill the chip has its keys split.
_LONG_CONTEXT, _MOST_PARTS = 2048, 16
# Where it cannot be, the decoding kernel is faster for up to this many rows an SM.
_FEW_ROWS_AN_SM = 11
_MANY_HEADS = 256


class DecodeTiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    blocks: int
    """That an SM holds at once."""

    def most_steps(self, rows: int, keys: int) -> int:
        """Of one sequence, with the source's gap before each tile."""
        return ceil_div(rows, self.rows) * (ceil_div(keys, self.keys) + 3 * self.warps)


class PagedPlan(NamedTuple):
    decode: DecodeTiling | None
    most_decode_tokens: int
    prefill_tiles: int = 0
    """The most that there can be."""
    parts: int = 1
    """Into which a prefill's keys are split."""


def decode_tiling(rows: int, head_bytes: int, cache_heads: int) -> DecodeTiling:
    """`cache_heads` counts the kv heads of all sequences."""
    keys = 32 if head_bytes <= 128 else 16
    if rows > 8:
        return DecodeTiling(16, keys, warps=8, blocks=1)
    # One block an SM leaves the fewest pieces to join. Of several, one reads while another starts.
    return DecodeTiling(8, keys, *((4, 3) if cache_heads >= _MANY_HEADS else (8, 1)))


def plan_for(
    q: Tensor, k_cache: Tensor, sequences: int, most_keys: int, scale: float, multiprocessors: int
) -> PagedPlan:
    (tokens, heads, dim), (page_size, kv_heads) = q.shape, k_cache.shape[1:3]
    group = heads // kv_heads

    def decoding(usual_tokens: int) -> DecodeTiling:
        return decode_tiling(group * usual_tokens, dim * k_cache.itemsize, sequences * kv_heads)

    most_tokens, most_decode_tokens = tokens - sequences + 1, max(_MOST_DECODE_ROWS // group, 1)
    all_decoded = PagedPlan(decoding(round(tokens / sequences) or 1), MOST_INT32)
    if most_tokens <= most_decode_tokens:
        return all_decoded

    can_prefill = page_size % LEAST_BOX == 0 and k_cache.dtype != FP8 and scale > 2.0**-100
    tiles = (ceil_div(tokens, ROWS // group) + sequences - 1) * kv_heads
    if most_keys >= _LONG_CONTEXT:
        if can_prefill and 2 * tiles <= multiprocessors:
            parts = min(1 << (multiprocessors // tiles).bit_length() - 1, _MOST_PARTS)
            return PagedPlan(None, 0, tiles, parts)
        if most_tokens * heads <= _FEW_ROWS_AN_SM * multiprocessors:
            return all_decoded

    are_drafts = tokens % sequences == 0 and tokens // sequences <= most_decode_tokens
    if can_prefill:
        return PagedPlan(
            decoding(tokens // sequences if are_drafts else 1), most_decode_tokens, tiles
        )
    if are_drafts:
        return all_decoded
    raise NotImplementedError(
        f"a prefill needs a 16-bit cache, a positive scale, and pages in multiples of {LEAST_BOX}"
    )

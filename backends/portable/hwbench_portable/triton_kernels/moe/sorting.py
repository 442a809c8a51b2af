"""Sorts entries by expert, and cuts each expert's run into tiles, in one launch with no atomics.

A program has one expert. It counts the ids below its own, which gives `start`, where its run
begins. Its tiles go in the slots from start // ROWS + expert on. That leaves room for them whatever
the others' counts are, at the price of at most one empty slot an expert.
"""

import triton
import triton.language as tl
from torch import Tensor

from hwbench import Device
from hwbench_portable.triton_kernels.launching import grid_of, warps_for

# The ids that are looked through at once: in decoding, and otherwise.
_FEW, _MANY = 256, 2048
_SLOTS_AT_ONCE = tl.constexpr(64)


@triton.jit(do_not_specialize=["entries", "experts", "slots", "rows"])
def _kernel(
    ids: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    entries: tl.tensor,
    experts: tl.tensor,
    slots: tl.tensor,
    rows: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    for expert in range(tl.program_id(0), experts, tl.num_programs(0)):
        below = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, entries, BLOCK):
            entry = first + tl.arange(0, BLOCK)
            named = tl.load(ids + entry, mask=entry < entries, other=-1)
            below += ((named >= 0) & (named < expert)).to(tl.int32)
        start = tl.sum(below)

        end = start
        for first in range(0, entries, BLOCK):
            entry = first + tl.arange(0, BLOCK)
            is_own = tl.load(ids + entry, mask=entry < entries, other=-1) == expert
            tl.store(order + end + tl.cumsum(is_own.to(tl.int32), 0) - 1, entry, mask=is_own)
            end += tl.sum(is_own.to(tl.int32))

        first_slot = start // rows + expert
        count = tl.where(expert == experts - 1, slots, end // rows + expert + 1) - first_slot
        for done in range(0, count, _SLOTS_AT_ONCE):
            tile = done + tl.arange(0, _SLOTS_AT_ONCE)
            at, same = tiles + first_slot + tile, tl.zeros((_SLOTS_AT_ONCE,), tl.int32)
            tl.store(at, same + expert, mask=tile < count)
            tl.store(at + slots, start + tile * rows, mask=tile < count)
            tl.store(at + 2 * slots, same + end, mask=tile < count)


def sorted_into_tiles(
    device: Device, ids: Tensor, experts: int, rows: int
) -> tuple[Tensor, Tensor]:
    """The entries in order, and [3, slots]: each tile's expert, first place and expert's end.

    An id that is no expert's is left out.
    """
    entries = ids.numel()
    slots, block = entries // rows + experts, _FEW if entries <= _FEW else _MANY
    order, tiles = ids.new_empty(entries), ids.new_empty((3, slots))
    _kernel[grid_of(device, experts)](
        *(ids, order, tiles, entries, experts, slots, rows, block),
        num_warps=warps_for(device, block, per_thread=8),
    )
    return order, tiles

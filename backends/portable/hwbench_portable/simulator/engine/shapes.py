"""The steps that make a block, or move its lanes about."""

from collections.abc import Sequence
from typing import Any
from zlib import crc32

import numpy as np

from hwbench_portable.simulator.engine.arithmetic import Step
from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import Array, Block, Kind, either, merged
from hwbench_portable.simulator.engine.sites import spelt

# With fewer lanes in a batch, looking for a pattern in the offsets costs more than it saves.
MANY_LANES = 8192


def _range(kind: Kind, start: int, stop: int) -> Block:
    return Block(kind, np.arange(start, stop, dtype=np.int32)[None])


def splat(kind: Kind, value: Block, *_: Any) -> Block:
    shape = (-1, *kind.ones)
    return value.rearranged(kind, lambda array: array.reshape(shape))


def _broadcast(kind: Kind, block: Block, *_: Any) -> Block:
    return Block(kind, block.data, block.undefined, block.origin, block.inner)


def _expand_dims(kind: Kind, block: Block, axis: int) -> Block:
    index = (slice(None),) * (axis + 1) + (None,)
    return block.rearranged(kind, lambda array: array[index])


def reshape(kind: Kind, block: Block, *_: Any) -> Block:
    return block.rearranged(kind, lambda array: block.spread(array).reshape(-1, *kind.shape))


def _reshape(kind: Kind, block: Block, shape: Any, can_reorder: bool) -> Block:
    result = reshape(kind, block)
    return _reordered(result, "reshape") if can_reorder and kind is not block.kind else result


def _reordered(block: Block, what: str) -> Block:
    """The compiler may leave each lane in whichever thread has it. So the runner makes the call
    once more, and there every lane moves, by a shuffle that differs from line to line."""
    batch = running.batch
    if not batch.launch.monitor.chip.has_threads or block.numel == 1:
        return block
    line = spelt(batch.site())
    if not batch.launch.is_second_way(f"the {what} at {line} reordered, as can_reorder allows"):
        return block
    ring = np.random.default_rng(crc32(f"{line}{block}".encode())).permutation(block.numel)
    order = np.empty_like(ring)
    order[ring] = np.roll(ring, 1)

    def shuffled(array: Array) -> Array:
        return block.spread(array).reshape(len(array), -1)[:, order].reshape(-1, *block.shape)

    return block.rearranged(block.kind, shuffled)


def _transpose(kind: Kind, block: Block, order: Sequence[int]) -> Block:
    axes = (0, *(int(axis) + 1 for axis in order))
    return block.rearranged(kind, lambda array: array.transpose(axes))


def _join(kind: Kind, a: Block, b: Block) -> Block:
    return merged(kind, a, b, lambda x, y: np.stack(np.broadcast_arrays(x, y), -1))


def _concatenate(kind: Kind, a: Block, b: Block) -> Block:
    def mix(x: Array, y: Array) -> Array:
        programs = max(len(x), len(y))
        parts = np.broadcast_to(x, (programs, *a.shape)), np.broadcast_to(y, (programs, *b.shape))
        return np.concatenate(parts, 1)

    return _reordered(merged(kind, a, b, mix), "cat")


def _half(kind: Kind, block: Block, which: int) -> Block:
    return block.rearranged(kind, lambda array: array[..., -which])


def _gather(kind: Kind, source: Block, index: Block, axis: int) -> Block:
    places = index.spread(index.data)
    outside = (places < 0) | (places >= source.shape[axis])
    places = np.where(outside, 0, places)
    result = source.rearranged(
        kind, lambda array: np.take_along_axis(source.spread(array), places, axis + 1)
    )
    result.undefined = either(result.undefined, index.undefined)
    if outside.any():
        cause = running.batch.cause("an index out of range in the gather at {}")
        result.undefined = either(result.undefined, outside * cause)
    return result


def _histogram(kind: Kind, block: Block, bins: int, mask: Block | None = None) -> Block:
    counted, undefined = (block.data >= 0) & (block.data < bins), block.undefined
    if mask is not None:
        counted = counted & mask.data
        undefined = either(None if undefined is None else undefined * mask.data, mask.undefined)
    counted = block.spread(counted)
    places = block.data + bins * np.arange(len(counted))[:, None]
    totals = np.bincount(block.spread(places)[counted], minlength=len(counted) * bins)
    undefined = None if undefined is None else undefined.max(1, keepdims=True)
    return Block(kind, totals.astype(np.int32).reshape(-1, bins), undefined)


def _add_to_pointer(kind: Kind, pointer: Block, offset: Block) -> Block:
    data, inner, steps = pointer.data, pointer.inner, offset.data
    along: Array | None = None
    if not kind.shape or steps.shape[-1] == 1:
        across: Array | None = steps
    elif steps.size > steps.shape[-1] and kind.numel * running.batch.size >= MANY_LANES:
        across, along = _rows_and_columns(steps)
    else:
        across, along = None, steps
    if across is not None:
        data = data + across.astype(np.int64) * kind.pointee.storage.itemsize
    if along is not None:
        along = along.astype(np.int64, copy=False)
        inner = along if inner is None else inner + along
    return Block(kind, data, either(pointer.undefined, offset.undefined), pointer.origin, inner)


def _rows_and_columns(offsets: Array) -> tuple[Array | None, Array]:
    """Where each row starts and what every row adds to that, if the rows are all alike."""
    if offsets.dtype.kind == "i":
        starts = offsets[..., :1]
        columns = offsets[(slice(1),) * (offsets.ndim - 1)].astype(np.int64) - int(offsets.flat[0])
        limits = np.iinfo(offsets.dtype)
        # Rows that are alike only modulo 2³² have wrapped, and must stay as they are.
        low, high = int(starts.min()) + int(columns.min()), int(starts.max()) + int(columns.max())
        fits = limits.min <= low and high <= limits.max
        if fits and not np.count_nonzero(starts + columns.astype(offsets.dtype) != offsets):
            return starts, columns
    return None, offsets


STEPS: dict[str, Step] = {
    "make_range": _range,
    "splat": splat,
    "unsplat": reshape,
    "broadcast": _broadcast,
    "expand_dims": _expand_dims,
    "reshape": _reshape,
    "trans": _transpose,
    "join": _join,
    "cat": _concatenate,
    "half": _half,
    "gather": _gather,
    "histogram": _histogram,
    "addptr": _add_to_pointer,
}

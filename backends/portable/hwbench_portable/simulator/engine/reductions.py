"""Reductions, scans, and other builtins that take a function of scalars."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import triton.language as tl

from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import (
    Array,
    Block,
    Diverged,
    chosen,
    kind_of,
    merged,
    plain,
)
from hwbench_portable.simulator.engine.floats import numbers, scalar
from hwbench_portable.simulator.engine.shapes import reshape

# Triton's own combining functions that NumPy has an equal of.
_UFUNCS: dict[str, np.ufunc] = {
    "_sum_combine": np.add,
    "_prod_combine": np.multiply,
    "_xor_combine": np.bitwise_xor,
    "_or_combine": np.bitwise_or,
    "_elementwise_max": np.fmax,
    "_elementwise_min": np.fmin,
}
_ARGUMENTS: dict[str, Callable[..., Array]] = {
    f"_{name}_combine_tie_break_{ties}": function
    for name, function in (("argmax", np.argmax), ("argmin", np.argmin))
    for ties in ("left", "fast")
}


@dataclass(frozen=True)
class Combiner:
    function: Callable[..., Any]
    name: str
    """Empty unless it is Triton's own."""

    def ufunc(self, blocks: Sequence[Block]) -> np.ufunc | None:
        """None for narrow floats, which a device rounds at each level of a tree."""
        kind = blocks[0].kind
        return None if kind.is_narrow or kind.name == "int1" else _UFUNCS.get(self.name)


def lane_by_lane(function: Callable[..., Any], blocks: Sequence[Block]) -> list[Block]:
    """Each lane stands in for a program, so that the function may branch on its scalars."""
    arrays = [array for block in blocks for array in (block.data, block.inner, block.undefined)]
    programs = max(len(array) for array in arrays if array is not None)
    shape = (programs, *np.broadcast_shapes(*(block.shape for block in blocks)))

    def flat(array: Array) -> Array:
        array = array.reshape(len(array), *[1] * (len(shape) - array.ndim), *array.shape[1:])
        return np.broadcast_to(array, shape).reshape(-1)

    lanes = [block.rearranged(kind_of(block.dtype), flat) for block in blocks]
    return [
        result.rearranged(
            kind_of(result.dtype, shape[1:]),
            lambda array: np.broadcast_to(array, lanes[0].data.shape).reshape(shape),
        )
        for result in _on_scalars(function, lanes)
    ]


def _on_scalars(function: Callable[..., Any], lanes: Sequence[Block]) -> list[Block]:
    try:
        results = function(*lanes)
    except Diverged as ways:
        first_way = ways.labels == ways.labels[0]
    else:
        results = results if isinstance(results, tuple) else (results,)
        return [result if isinstance(result, Block) else scalar(result) for result in results]

    def mix(first: Array, second: Array) -> Array:
        whole = np.empty(len(first_way), first.dtype)
        whole[first_way], whole[~first_way] = first, second
        return whole

    firsts, seconds = (
        _on_scalars(
            function, [lane.rearranged(lane.kind, partial(np.compress, side)) for lane in lanes]
        )
        for side in (first_way, ~first_way)
    )
    return [merged(a.kind, a, b, mix) for a, b in zip(firsts, seconds, strict=True)]


def _part(block: Block, axis: int, part: slice) -> Block:
    index = (slice(None),) * (axis + 1) + (part,)
    shape = list(block.shape)
    shape[axis] = len(range(shape[axis])[part])
    return block.rearranged(kind_of(block.dtype, tuple(shape)), lambda a: block.spread(a)[index])


def _axis(block: Block, axis: int) -> int:
    if not -len(block.shape) <= axis < len(block.shape):
        raise ValueError(f"a block of shape {list(block.shape)} has no axis {axis}")
    return axis % len(block.shape)


def flipped(x: Block, dim: Any = None) -> Block:
    """Triton's own goes through XORs, which would let one undefined lane spoil the others."""
    running.batch.unordered.loads.clear()
    return _part(x, _axis(x, -1 if plain(dim) is None else plain(dim)), slice(None, None, -1))


def reduced(
    blocks: Sequence[Block], axis: int | None, combiner: Combiner, keep_dims: bool
) -> list[Block]:
    shape = blocks[0].shape
    if axis is None:
        blocks = [reshape(kind_of(block.dtype, (block.numel,)), block) for block in blocks]
        along, left = 0, (1,) * len(shape) * keep_dims
    else:
        along = _axis(blocks[0], axis)
        left = (*shape[:along], *[1] * keep_dims, *shape[along + 1 :])
    if ufunc := combiner.ufunc(blocks):
        (block,) = blocks
        data = ufunc.reduce(block.spread(block.data), along + 1, block.kind.storage)
        return [
            Block(kind_of(block.dtype, left), data.reshape(-1, *left), _any(block, along, left))
        ]
    while blocks[0].shape[along] > 1:
        pairs = [_part(block, along, slice(at, None, 2)) for at in (0, 1) for block in blocks]
        blocks = lane_by_lane(combiner.function, pairs)
    return [reshape(kind_of(block.dtype, left), block) for block in blocks]


def _any(block: Block, axis: int, shape: tuple[int, ...]) -> Array | None:
    if block.undefined is None:
        return None
    return block.spread(block.undefined).max(axis + 1).reshape(-1, *shape)


def reduced_with_indices(
    block: Block, axis: int, combiner: Combiner, keep_dims: bool
) -> list[Block]:
    axis, shape = _axis(block, axis), block.shape
    values = block.spread(numbers(block))
    # With a NaN among them, the answer depends on the function and on the order.
    if combiner.name in _ARGUMENTS and not np.count_nonzero(values != values):
        left = (*shape[:axis], *[1] * keep_dims, *shape[axis + 1 :])
        places = _ARGUMENTS[combiner.name](values, axis + 1, keepdims=True)
        best = np.take_along_axis(block.spread(block.data), places, axis + 1)
        undefined = _any(block, axis, left)
        return [
            Block(kind_of(dtype, left), data.reshape(-1, *left), undefined)
            for dtype, data in ((block.dtype, best), (tl.int32, places.astype(np.int32)))
        ]
    sides = [side if at == axis else 1 for at, side in enumerate(shape)]
    index = Block(
        kind_of(tl.int32, shape), np.arange(shape[axis], dtype=np.int32).reshape(1, *sides)
    )
    return reduced([block, index], axis, combiner, keep_dims)


def scanned(blocks: Sequence[Block], axis: int, combiner: Combiner, reverse: bool) -> list[Block]:
    axis = _axis(blocks[0], axis)
    if reverse:
        results = scanned([flipped(block, axis) for block in blocks], axis, combiner, False)
        return [flipped(block, axis) for block in results]
    if ufunc := combiner.ufunc(blocks):
        (block,) = blocks
        data = ufunc.accumulate(block.spread(block.data), axis + 1, block.kind.storage)
        if (undefined := block.undefined) is not None:
            undefined = np.maximum.accumulate(undefined, axis + 1)
        return [Block(block.kind, data, undefined)]
    # Each round joins every lane to the one `distance` before it.
    length, distance = blocks[0].shape[axis], 1
    while distance < length:
        index = (slice(None),) * (axis + 1) + (np.maximum(np.arange(length) - distance, 0),)
        earlier = [b.rearranged(b.kind, lambda a, b=b, at=index: b.spread(a)[at]) for b in blocks]  # type: ignore[misc]
        is_late = (np.arange(length) >= distance).reshape(-1, *blocks[0].kind.ones[axis + 1 :])
        joined = lane_by_lane(combiner.function, [*earlier, *blocks])
        blocks = [
            chosen(old.kind, is_late, new, old) for new, old in zip(joined, blocks, strict=True)
        ]
        distance *= 2
    return list(blocks)

"""`tl.multiple_of`, `tl.max_constancy` and `tl.max_contiguous`, which the compiler takes on trust.

The last is often false on purpose, as in `tl.max_contiguous(offsets % M, BLOCK)`, and all that the
compiler does with it is to merge neighbouring lanes of an access into a vector. So beside a block
whose hint is false goes the one that the compiler believes in, until both reach an access.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hwbench_portable.simulator.engine.batch import running
from hwbench_portable.simulator.engine.blocks import Array, Block, either, plain
from hwbench_portable.simulator.engine.sites import spelt

_VECTOR_BYTES = 16


def multiple_of(input: Any, values: Any) -> Any:
    """The hint is about the first lane of each run of neighbours, and in bytes for a pointer."""
    if not isinstance(input, Block):
        return input
    factors, data = _for_each_axis("multiple_of", input, values), input.whole()
    broken = data % np.int64(min(factors)) != 0
    for axis, factor in enumerate(factors[: len(input.shape)], 1):
        follows = np.diff(data, axis=axis, prepend=data.take([0], axis)) == _unit(input)
        if follows.any():
            broken = (data % np.int64(factor) != 0) & ~follows
    if input.undefined is not None:
        broken = broken & (input.undefined == 0)
    if np.count_nonzero(broken):
        batch = running.batch
        batch.fail(f"has a tl.multiple_of that does not hold in {batch.first_of(broken)}")
    return input


def max_constancy(input: Any, values: Any) -> Any:
    """The compiler may work out one lane of each run, and use that for the others."""
    if not isinstance(input, Block):
        return input
    data = input.spread(input.whole())
    broken = data != _in_runs(data, _for_each_axis("max_constancy", input, values), 0)
    if not np.count_nonzero(broken):
        return input
    cause = running.batch.cause("a lane for which the tl.max_constancy at {} does not hold")
    undefined = either(input.undefined, broken * cause)
    return Block(input.kind, input.data, undefined, input.origin, input.inner)


def max_contiguous(input: Any, values: Any) -> Any:
    if not isinstance(input, Block):
        return input
    batch, data = running.batch, input.spread(input.whole())
    believed = _in_runs(data, _for_each_axis("max_contiguous", input, values), _unit(input))
    if np.count_nonzero(data != believed):
        if batch.believed is None:
            batch.believed = WeakKeyDictionary()
        batch.believed[input] = Block(input.kind, believed, None, input.origin), batch.site()
    return input


def believing(name: str, is_pure: bool, step: Callable[..., Any], operands: Sequence[Any]) -> Any:
    """Takes a step in a batch that has met a false `tl.max_contiguous`."""
    believed = running.batch.believed
    assert believed is not None
    found = [believed.get(operand) if type(operand) is Block else None for operand in operands]
    result = step(*operands)
    if not any(found):
        return result
    site = next(filter(None, found))[1]
    twins = [pair[0] if pair else operand for pair, operand in zip(found, operands, strict=True)]
    if is_pure:
        if not result.dtype.is_floating():
            believed[result] = step(*twins), site
        return result
    pairs = [pair for pair in zip(operands, twins, strict=True) if type(pair[0]) is Block]
    if not (pairs[0][0].kind.is_pointer and pairs[0][0].shape):
        return result
    mask = next((pair for pair in pairs if pair[0].kind.name == "int1"), None)
    hint = f"the tl.max_contiguous at {spelt(site)}"
    if not np.count_nonzero(astray := _astray(pairs[0], mask, hint)):
        return result
    batch = running.batch
    if not name.endswith("load"):
        where = batch.first_of(astray)
        batch.fail(f"may store to another element in {where}, since {hint} does not hold")
    cause = batch.cause(f"a lane that the load at {{}} may misplace, since {hint} does not hold")
    return Block(result.kind, result.data, either(result.undefined, astray * cause))


def _astray(pointers: tuple[Block, Block], masks: tuple[Block, Block] | None, hint: str) -> Array:
    """The lanes that go wrong in a vector, which has the address and the mask of its first lane.
    Each pair holds the block as it is, and as the compiler believes it to be."""
    pointer, size = pointers[0], _unit(pointers[0])
    arrays = [block.whole() for block in pointers] + [m.data for m in masks or ()]
    arrays += [np.ones(1, bool)] * (0 if masks else 2)
    addresses, believed, active, believed_active = np.broadcast_arrays(
        *map(pointer.spread, arrays[:2]), *arrays[2:]
    )
    astray = np.zeros(addresses.shape, bool)
    for lengths in _vectors(pointer.shape, size):
        # The compiler merges only lanes that it takes to be adjacent, aligned and masked alike.
        width = max(lengths) * size
        if (
            np.count_nonzero(believed != _in_runs(believed, lengths, size))
            or np.count_nonzero(_in_runs(believed, lengths, 0) % width)
            or np.count_nonzero(believed_active != _in_runs(believed_active, lengths, 0))
        ):
            continue
        if np.count_nonzero(odd := active & (_in_runs(addresses, lengths, 0) % width != 0)):
            running.batch.fail(
                f"may access {width} bytes at a misaligned address in "
                f"{running.batch.first_of(odd)}, since {hint} does not hold"
            )
        astray |= active & (addresses != _in_runs(addresses, lengths, size))
        astray |= active != _in_runs(active, lengths, 0)
    return astray


def _vectors(shape: tuple[int, ...], size: int) -> Iterator[list[int]]:
    """The shape of each that the compiler has to choose from."""
    for axis, side in enumerate(shape):
        for power in range(1, min(side, _VECTOR_BYTES // size).bit_length()):
            yield [1 << power if other == axis else 1 for other in range(len(shape))]


def _in_runs(data: Array, lengths: Sequence[int], step: int) -> Array:
    """As it would be if, along each axis, each run of lanes went on from its first by `step`."""
    for axis, length in enumerate(lengths[: data.ndim - 1], 1):
        if length > 1:
            places = np.arange(data.shape[axis])
            data = data.take(places - places % length, axis)
            if step:
                steps = (places % length * step).astype(data.dtype)
                data = data + steps.reshape(-1, *[1] * (data.ndim - 1 - axis))
    return data


def _for_each_axis(name: str, block: Block, values: Any) -> tuple[int, ...]:
    given = plain(values)
    given = given if isinstance(given, tuple) else (given,)
    if len(given) != max(len(block.shape), 1) or not all(isinstance(v, int) for v in given):
        raise ValueError(f"tl.{name} takes a constant integer for each axis of {block}")
    return given


def _unit(block: Block) -> int:
    return block.kind.pointee.storage.itemsize if block.kind.is_pointer else 1

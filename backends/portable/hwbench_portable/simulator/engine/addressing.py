"""Turns a pointer and a mask into accesses, and refuses those that leave their tensor."""

import math
from typing import NoReturn

import numpy as np

from hwbench_portable.simulator.engine.accesses import Access, Role
from hwbench_portable.simulator.engine.batch import Batch, running
from hwbench_portable.simulator.engine.blocks import Array, Block, Diverged, Kind
from hwbench_portable.simulator.engine.extents import TensorExtent
from hwbench_portable.simulator.engine.shapes import MANY_LANES


def pointer_from_integer(kind: Kind, address: Block) -> Block:
    """It belongs to the tensor that it points into now, whatever is added to it later."""
    data = address.data.astype(np.int64)
    found = running.batch.launch.extents.adopt(data)
    if not np.count_nonzero(found != found.flat[0]):
        return Block(kind, data, address.undefined, int(found.flat[0]))
    if not kind.shape:
        raise Diverged(found)
    return Block(kind, data, address.undefined, found)


def located(pointer: Block, mask: Block | None, role: Role) -> list[tuple[Access, Array | None]]:
    """An access for each tensor that the active lanes reach, with its `index` if that is known."""
    batch, kind = running.batch, pointer.kind
    size, lanes = kind.pointee.storage.itemsize, batch.size * kind.numel
    batch.launch.monitor.spend(lanes)
    active, used = None, lanes
    if mask is not None:
        batch.require_defined(mask.undefined, "as a mask")
        if (count := int(np.count_nonzero(mask.data))) < mask.data.size:
            active, used = mask.data, count * (lanes // mask.data.size)
    batch.lanes += lanes
    batch.idle_lanes += lanes - used
    batch.accesses += batch.size
    if not used:
        return []
    if (undefined := pointer.undefined) is not None:
        batch.require_defined(undefined if active is None else undefined * active, "as an address")
    batch.bytes_loaded += used * size * (role is not Role.WRITE)
    batch.bytes_stored += used * size * (role >= Role.WRITE)

    words, inner = pointer.data >> (size.bit_length() - 1), pointer.inner
    if kind.numel > 1:
        batch.uncoalesced_accesses += _uncoalesced(words, inner, active, batch.size)
    found = []
    for extent, part in _by_tensor(batch, pointer, active, role):
        outer = words - extent.first(size)
        access = Access(
            role, batch.site(), batch.programs, kind.shape, extent, size, outer, inner, part
        )
        found.append((access, _checked_index(batch, access, pointer)))
    return found


def _verb(role: Role) -> str:
    return "stores" if role >= Role.WRITE else "loads"


def _by_tensor(
    batch: Batch, pointer: Block, active: Array | None, role: Role
) -> list[tuple[TensorExtent, Array | None]]:
    extents, origin = batch.launch.extents, pointer.origin
    if isinstance(origin, int) and origin >= 0:
        return [(extents[origin], active)]
    addresses = pointer.whole()
    origins = np.where(np.less(origin, 0), extents.holding(addresses), origin)
    if active is not None:
        origins = np.where(active, origins, -2)
    numbers = np.unique(origins).tolist()
    if -1 in numbers:
        row = int(np.argwhere(origins == -1)[0, 0])
        batch.fail(
            f"{_verb(role)} out of bounds in {batch.program_at(row)}: "
            "its pointer was made from an integer that is no tensor's address"
        )
    return [(extents[number], origins == number) for number in numbers if number >= 0]


def _checked_index(batch: Batch, access: Access, pointer: Block) -> Array | None:
    extent, size, outer, inner = access.extent, access.size, access.outer, access.inner
    count = len(extent.words(size))
    odd = pointer.data & (size - 1)
    if np.count_nonzero(odd) and access.active(odd).any():
        program, address = _first(access, pointer.whole(), odd != 0)
        batch.fail(
            f"{_verb(access.role)} {size} bytes at a misaligned address in "
            f"{batch.launch.program(program)}: byte {address - extent.start} of {extent.name}"
        )
    is_whole = access.mask is None and not extent.has_gaps
    if inner is not None and is_whole and math.prod(access.shape) >= MANY_LANES:
        low, high = outer.min() + inner.min(), outer.max() + inner.max()
        if low >= 0 and high < count:
            return None
    index = access.index()
    # As unsigned numbers, those below zero are too large as well.
    if np.count_nonzero(outside := index.view(np.uint64) >= count):
        _out_of_bounds(batch, access, pointer, outside)
    if extent.has_gaps:
        start = (index + extent.first(size)) * size - extent.start
        outside = extent.in_gaps(start // extent.itemsize)
        if size > extent.itemsize:
            outside |= extent.in_gaps((start + size - 1) // extent.itemsize)
        if (outside if access.mask is None else outside & access.mask).any():
            _out_of_bounds(batch, access, pointer, outside)
    return index


def _first(access: Access, values: Array, chosen: Array) -> tuple[int, int]:
    """The program and the value of the first active lane that is `chosen`."""
    at = access.active(chosen).argmax()
    return int(access.owners()[at]), int(access.active(values)[at])


def _out_of_bounds(batch: Batch, access: Access, pointer: Block, outside: Array) -> NoReturn:
    extent, extents = access.extent, batch.launch.extents
    program, address = _first(access, pointer.whole(), outside)
    offset = (address - extent.start) // extent.itemsize
    span = (extent.end - extent.start) // extent.itemsize
    other = int(extents.holding(np.array([address]))[0])
    text = f"offset {offset} from {extent.name}, "
    if extent.has_gaps and 0 <= offset < span:
        text += f"which lies between its elements (its strides are {list(extent.tensor.stride())})"
    else:
        text += f"whose offsets run from 0 to {span - 1}" if span else "which is empty"
    if not 0 <= offset < span and (unwrapped := offset % 2**32) < span:
        text += f". It has wrapped in 32 bits from {unwrapped}: compute it as tl.int64"
    elif other >= 0 and not extents[other].start <= extent.start < extents[other].end:
        text += f". It lands in {extents[other].name}"
    batch.fail(f"{_verb(access.role)} out of bounds in {batch.launch.program(program)}: {text}")


def _uncoalesced(outer: Array, inner: Array | None, active: Array | None, programs: int) -> int:
    """In how many programs the block has no axis along which most neighbouring lanes, of those
    that differ, are neighbours in memory. The compiler lays its threads along such an axis."""
    runs = jumps = np.zeros(1, bool)
    for axis in range(outer.ndim - 1, 0, -1):
        parts = [part for part in (outer, inner) if part is not None and part.shape[axis] > 1]
        if not parts:
            continue
        words, before = parts[0] + parts[1] if parts[1:] else parts[0], (slice(None),) * axis
        later, earlier = (*before, slice(1, None)), (*before, slice(-1))
        steps = words[later] - words[earlier]
        if not np.count_nonzero(steps != 1):
            return 0
        if active is not None:
            steps = steps * (active[later] & active[earlier] if active.shape[axis] > 1 else active)
        steps = np.abs(steps).reshape(len(steps), -1)
        near, far = (steps == 1).sum(1), (steps > 1).sum(1)
        runs, jumps = runs | ((near > 0) & (near >= far)), jumps | (far > 0)
    scattered = jumps & ~runs
    return int(scattered.sum()) * (programs // len(scattered))
